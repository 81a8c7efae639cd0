"""Describe what is sent to S3 before a job starts, each channel under a hash of its contents."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.contract.layout import SOURCE_CHANNEL, SOURCE_FILE
from orchestrator.job.request.build import ROOT_PREFIX
from orchestrator.job.request.bundle import write_bundle
from orchestrator.job.request.submission import Upload

_KEPT_IN_MEMORY = 4_000_000  # bytes


def make_upload(channel: str, files: Mapping[str, Path | bytes], bucket: str) -> Upload:
    return Upload(channel, f"s3://{bucket}/{ROOT_PREFIX}/staged/{channel}/{content_hash(files)}/", dict(files))


def source_upload(files: Mapping[str, Path | bytes], bucket: str) -> Upload:
    """Pack the source bundle as an Upload. A big one is a temporary file, which lasts as long as the Upload does."""
    descriptor, name = tempfile.mkstemp(prefix="orchestrator-source-", suffix=".tar.gz")
    path = Path(name)
    upload = None
    try:
        with open(descriptor, "wb") as output:
            write_bundle(files, output)
        if path.stat().st_size <= _KEPT_IN_MEMORY:
            return make_upload(SOURCE_CHANNEL, {SOURCE_FILE: path.read_bytes()}, bucket)
        upload = make_upload(SOURCE_CHANNEL, {SOURCE_FILE: path}, bucket)
        weakref.finalize(upload, path.unlink, missing_ok=True)
        return upload
    finally:
        if upload is None:
            path.unlink()


def content_hash(files: Mapping[str, Path | bytes]) -> str:
    """Hash the files' names and contents only, so that a copy or a fresh checkout has the same hash."""
    names = sorted(files)
    total = hashlib.sha256()
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(names), 1024):  # in batches, or a million files would be a million futures
            batch = names[start : start + 1024]
            for name, digest in zip(batch, pool.map(_digest, [files[name] for name in batch]), strict=True):
                total.update(os.fsencode(name) + b"\0" + digest)
    return total.hexdigest()[:32]


def _digest(content: Path | bytes) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    digest = hashlib.sha256()
    with content.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.digest()
