"""The opt-in fallback: groups that ask for NCCL get Gloo."""

import functools
from typing import Any

from .hooks import patch_c10d


def install() -> None:
    for name in ("init_process_group", "new_group"):
        patch_c10d(name, _with_gloo)


def _with_gloo(make_group: Any) -> Any:
    import inspect

    @functools.wraps(make_group)
    def make_gloo_group(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(make_group).bind(*args, **kwargs).arguments
        for only_for_nccl in ("pg_options", "device_id"):
            arguments.pop(only_for_nccl, None)
        return make_group(**{**arguments, "backend": "gloo"})

    return make_gloo_group
