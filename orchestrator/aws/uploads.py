"""Writing to S3: many files in parallel, without sending what is already there."""

import hashlib
import io
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.aws.clients import PARALLEL_CALLS, Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.s3 import OnBytes, S3Object, list_objects, open_object, split_uri
from orchestrator.contract.errors import OrchestratorError

_PART_BYTES = 16 << 20
_LATEST = "latest.v1"  # beside a channel's hashed folders; holds the name of the one that was filled last


@dataclass(frozen=True)
class Transfer:
    """One object to write to S3."""

    source: Path | bytes | str  # text is an S3 URI, which is copied without passing through this machine
    uri: str
    size: int


def upload_folder(aws: Aws, uri: str, files: Mapping[str, Path | bytes], on_bytes: OnBytes) -> None:
    """Upload the files that the folder lacks. It is named by its contents' hash, so a file that is there is right.

    A file that is unchanged since the data set's previous version is copied within S3.
    """
    present = _listing(aws, uri)
    missing = {name: source for name, source in files.items() if name not in present}
    if not missing:
        return
    parent, _, version = uri.rstrip("/").rpartition("/")
    is_data_set = sum(isinstance(source, Path) for source in files.values()) > 1
    earlier_uri = _latest_folder(aws, parent) if is_data_set else None
    earlier = _listing(aws, earlier_uri) if earlier_uri else {}
    try:
        transfers = []
        for name, source in missing.items():
            size = len(source) if isinstance(source, bytes) else source.stat().st_size
            unchanged = isinstance(source, Path) and name in earlier and _is_same(source, size, earlier[name])
            transfers.append(Transfer(f"{earlier_uri}{name}" if unchanged else source, uri + name, size))
        transfer(aws, transfers, on_bytes)
    except OSError as error:
        raise OrchestratorError(f"a file could not be uploaded ({error}); fix that and submit again") from error
    if is_data_set:
        bucket, key = split_uri(f"{parent}/{_LATEST}")
        aws.client("s3").put_object(Bucket=bucket, Key=key, Body=version.encode())


def transfer(aws: Aws, transfers: list[Transfer], on_bytes: OnBytes) -> None:
    """Run the transfers in parallel, and stop at the first failure."""
    from s3transfer.manager import TransferConfig, TransferManager  # slow to import

    counter = _ProgressTotal(sum(one.size for one in transfers), on_bytes)
    config = TransferConfig(
        multipart_threshold=_PART_BYTES, multipart_chunksize=_PART_BYTES, max_request_concurrency=PARALLEL_CALLS
    )
    with TransferManager(aws.client("s3"), config) as manager:
        running: deque[Any] = deque()
        for one in transfers:
            running.append(_begin(manager, one, [counter]))
            if len(running) > 8 * PARALLEL_CALLS:
                running.popleft().result()
        for future in running:
            future.result()


def _begin(manager: Any, one: Transfer, subscribers: Iterable[object]) -> Any:
    bucket, key = split_uri(one.uri)
    if isinstance(one.source, str):
        original = dict(zip(("Bucket", "Key"), split_uri(one.source), strict=True))
        return manager.copy(original, bucket, key, subscribers=subscribers)
    body = io.BytesIO(one.source) if isinstance(one.source, bytes) else str(one.source)
    return manager.upload(body, bucket, key, subscribers=subscribers)


def _listing(aws: Aws, uri: str) -> dict[str, S3Object]:
    """Return the folder's objects by name, or nothing for a caller who may write but not list."""
    try:
        return {stored.name: stored for stored in list_objects(aws, uri)}
    except AwsError as error:
        if error.kind != "denied":
            raise
        return {}


def _latest_folder(aws: Aws, parent: str) -> str | None:
    with suppress(AwsError):
        if pointer := open_object(aws, f"{parent}/{_LATEST}"):
            with pointer:
                return f"{parent}/{pointer.read(200).decode(errors='replace')}/"
    return None


def _is_same(path: Path, size: int, stored: S3Object) -> bool:
    """Compare a file with an object's ETag, an MD5 of its parts' MD5s. Under KMS it is no MD5, so the file is sent."""
    if size != stored.size:
        return False
    with path.open("rb") as file:
        parts = [hashlib.md5(part, usedforsecurity=False) for part in iter(lambda: file.read(_PART_BYTES), b"")]
    combined = hashlib.md5(b"".join(part.digest() for part in parts), usedforsecurity=False)
    return stored.etag == (parts[0].hexdigest() if 0 < size < _PART_BYTES else f"{combined.hexdigest()}-{len(parts)}")


class _ProgressTotal:
    """Adds up the progress that s3transfer reports from its threads."""

    def __init__(self, total: int, on_bytes: OnBytes) -> None:
        self._done, self._total, self._on_bytes = 0, total, on_bytes
        self._lock = threading.Lock()
        on_bytes(0, total)

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        with self._lock:
            self._done += bytes_transferred
            self._on_bytes(self._done, self._total)
