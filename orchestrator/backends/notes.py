"""A cache of each SageMaker job's region, of the buckets that hold manifests, and of prices.

Losing it costs only a call to AWS, or a --region.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from orchestrator.backends.home import home, write_json

_VERSION = 1
_PRICE_SECONDS = 7 * 86400


def remember_region(name: str, region: str) -> None:
    _write(_path("regions", name), region)


def forget_region(name: str) -> None:
    with suppress(OSError):
        _path("regions", name).unlink()


def region_of(name: str) -> str | None:
    region = _read(_path("regions", name))
    return region if isinstance(region, str) else None


def remember_bucket(region: str, bucket: str) -> None:
    """Note that a run with a manifest was submitted to this bucket."""
    _write(_path("buckets", region), sorted({*buckets_in(region), bucket}))


def buckets_in(region: str) -> list[str]:
    buckets = _read(_path("buckets", region))
    return list(map(str, buckets)) if isinstance(buckets, list) else []


def cached_price(region: str, instance: str, look_up: Callable[[], float | None]) -> float | None:
    path = _path("prices", f"{region}-{instance}")
    if isinstance(cached := _read(path, _PRICE_SECONDS), float):
        return cached
    if (price := look_up()) is not None:
        _write(path, price)
    return price


def _path(kind: str, key: str) -> Path:
    return home() / "sagemaker" / kind / f"{quote(key, safe='', errors='replace')}.json"


def _read(path: Path, longest_age: float = float("inf")) -> Any:
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads(path.read_text())
        if note["version"] == _VERSION and time.time() - note["time"] < longest_age:
            return note["value"]
    return None


def _write(path: Path, value: object) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"version": _VERSION, "time": time.time(), "value": value})
