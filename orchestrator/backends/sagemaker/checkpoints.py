"""A run's checkpoint prefix in S3."""

import errno
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO

from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.s3 import S3Object, delete_object, list_objects, open_object, read_range
from orchestrator.aws.uploads import Transfer, transfer
from orchestrator.backends.base import CheckpointStore
from orchestrator.contract.checkpoints import fingerprint_slices
from orchestrator.contract.layout import MARKER_SUFFIXES

_GONE_OR_REPLACED = ("404", "NoSuchKey", "412", "PreconditionFailed", "InvalidRange")


class S3Checkpoints:
    """The `CheckpointStore` of a SageMaker job."""

    def __init__(self, aws: Aws, prefix: str) -> None:
        self._aws = aws
        self.location = prefix

    def objects(self) -> list[S3Object]:
        listed = list_objects(self._aws, self.location)
        return [stored for stored in listed if stored.name and not stored.name.endswith(("/", *MARKER_SUFFIXES))]

    def sizes(self) -> dict[str, int]:
        return {stored.name: stored.size for stored in self.objects()}

    def open(self, key: str, on_read: Callable[[int], None] = lambda done: None) -> IO[bytes]:
        if stream := open_object(self._aws, self.location + key, lambda done, size: on_read(done)):
            return stream
        raise FileNotFoundError(errno.ENOENT, "it is gone", self.location + key)

    def fingerprint(self, key: str, size: int) -> int:
        with _as_missing_file():
            slices = (read_range(self._aws, self.location + key, *part) for part in fingerprint_slices(size) if size)
            return zlib.crc32(b"".join(slices))

    def copy(self, source: CheckpointStore, keys: Mapping[str, str], on_bytes: Callable[[int], None]) -> None:
        copies = [Transfer(source.location + source_key, self.location + key, 0) for key, source_key in keys.items()]
        with _as_missing_file():
            transfer(self._aws, copies, lambda done, total: on_bytes(done))

    def write(self, key: str, contents: bytes) -> None:
        transfer(self._aws, [Transfer(contents, self.location + key, len(contents))], lambda done, total: None)

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            delete_object(self._aws, self.location + key)


@contextmanager
def _as_missing_file() -> Iterator[None]:
    """Raise FileNotFoundError for an object that was deleted or replaced while it was read."""
    from s3transfer.exceptions import S3CopyFailedError  # slow to import

    try:
        yield
    except (AwsError, S3CopyFailedError) as error:
        if isinstance(error, AwsError) and error.code not in _GONE_OR_REPLACED:
            raise
        raise FileNotFoundError(errno.ENOENT, str(error)) from error
