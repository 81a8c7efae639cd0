"""Reading from S3: listings, a bucket's region, and downloads that resume after a broken connection."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.aws.clients import Aws, explained, retrying
from orchestrator.aws.errors import AwsError

OnBytes = Callable[[int, int], None]  # the bytes done, and the bytes in all


@dataclass(frozen=True)
class S3Object:
    """One entry of a listing."""

    name: str  # below the prefix that was listed
    size: int
    etag: str
    modified: float  # seconds since the epoch


def split_uri(uri: str) -> tuple[str, str]:
    """Split an S3 URI into its bucket and key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def as_folder(uri: str) -> str:
    return uri.rstrip("/") + "/"


def list_objects(aws: Aws, uri: str, page_size: int = 1000) -> Iterator[S3Object]:
    bucket, prefix = split_uri(uri)
    for entry in aws.client("s3").items("list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix, MaxKeys=page_size):
        name, etag = entry["Key"][len(prefix) :], entry.get("ETag", "").strip('"')
        yield S3Object(name, entry["Size"], etag, entry["LastModified"].timestamp())


def siblings_of(aws: Aws, uri: str) -> list[str]:
    """For a folder's URI without its final slash, return the other keys and folders that this prefix matches."""
    bucket, prefix = split_uri(uri)
    if not prefix or prefix.endswith("/"):
        return []
    response = aws.client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/")
    names = {entry["Prefix"] for entry in response.get("CommonPrefixes", ())}
    names |= {entry["Key"] for entry in response.get("Contents", ())}
    return sorted(names - {f"{prefix}/"}) if f"{prefix}/" in names else []


def bucket_region(aws: Aws, bucket: str) -> str | None:
    """Return the bucket's region, or None if there is no such bucket."""
    s3 = aws.client("s3")
    try:
        region = s3.head_bucket(Bucket=bucket).get("BucketRegion")
    except AwsError as error:
        if error.code in ("404", "NoSuchBucket"):
            return None
        if error.transient:
            raise
        region = None  # the response to a HEAD gives no reason, and the next call's does
    region = region or s3.get_bucket_location(Bucket=bucket).get("LocationConstraint") or "us-east-1"
    return "eu-west-1" if region == "EU" else str(region)


def open_object(aws: Aws, uri: str, on_read: OnBytes = lambda done, size: None) -> io.BufferedReader | None:
    """Open an object as a stream that survives broken connections, or return None if there is no such object."""
    try:
        return io.BufferedReader(_ResumingReader(aws, uri, on_read), 1 << 20)
    except AwsError as error:
        if error.code == "NoSuchKey":
            return None
        raise


def read_range(aws: Aws, uri: str, offset: int, length: int) -> bytes:
    bucket, key = split_uri(uri)
    for attempt in retrying():
        with attempt, explained("s3:GetObject"):
            wanted = f"bytes={offset}-{offset + length - 1}"
            data: bytes = aws.client("s3").once("get_object", Bucket=bucket, Key=key, Range=wanted)["Body"].read()
    return data


def read_versioned(aws: Aws, uri: str) -> tuple[bytes, str] | None:
    """Return a small object's contents and ETag, or None if there is no such object."""
    bucket, key = split_uri(uri)
    try:
        for attempt in retrying():
            with attempt, explained("s3:GetObject"):
                response = aws.client("s3").once("get_object", Bucket=bucket, Key=key)
                found = response["Body"].read(), response["ETag"]
    except AwsError as error:
        if error.code in ("NoSuchKey", "NoSuchBucket"):
            return None
        raise
    return found


def write_if_unchanged(aws: Aws, uri: str, contents: bytes, etag: str | None) -> bool:
    """Write an object if it still has this ETag, or with None if it does not exist. Return whether it was written."""
    bucket, key = split_uri(uri)
    condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
    try:
        aws.client("s3").put_object(Bucket=bucket, Key=key, Body=contents, **condition)
    except AwsError as error:
        if error.code not in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
            raise
        found = read_versioned(aws, uri)  # a retry may have lost to its own first try
        return found is not None and found[0] == contents
    return True


def write_object(aws: Aws, uri: str, contents: bytes) -> None:
    bucket, key = split_uri(uri)
    aws.client("s3").put_object(Bucket=bucket, Key=key, Body=contents)


def delete_object(aws: Aws, uri: str) -> None:
    bucket, key = split_uri(uri)
    aws.client("s3").delete_object(Bucket=bucket, Key=key)


class _ResumingReader(io.RawIOBase):
    """Reads an object, and after a broken connection asks for the rest of the same version."""

    _body: Any = None

    def __init__(self, aws: Aws, uri: str, on_read: OnBytes) -> None:
        self._s3 = aws.client("s3")
        self._where = dict(zip(("Bucket", "Key"), split_uri(uri), strict=True))
        self._on_read = on_read
        response = self._s3.get_object(**self._where)
        self._body, self._size, self._etag = response["Body"], response["ContentLength"], response["ETag"]
        self._done = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._done == self._size:
            return 0
        for attempt in retrying():
            with attempt, explained("s3:GetObject"):
                if attempt.retry_state.attempt_number > 1:
                    self._body.close()
                    rest = {"Range": f"bytes={self._done}-", "IfMatch": self._etag}
                    self._body = self._s3.once("get_object", **self._where, **rest)["Body"]
                data = self._body.read(len(buffer))
        buffer[: len(data)] = data
        self._done += len(data)
        self._on_read(self._done, self._size)
        return len(data)

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
        super().close()
