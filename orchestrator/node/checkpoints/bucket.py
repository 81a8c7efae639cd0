"""Moves checkpoints to and from S3 or a folder, under `sync: agent`. It runs as a process of its own.

A checkpoint is in the store only once its manifest is, and older ones are removed only after that.
"""

import contextlib
import importlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from orchestrator.contract.checkpoints import (
    MANIFEST_FOLDER,
    RESULTS_FOLDER,
    STATE_KEY,
    UPLOAD_FOLDER,
    Manifest,
    checksum,
    fingerprint,
    manifest_keys,
)
from orchestrator.contract.layout import MARKER_SUFFIXES
from orchestrator.node.checkpoints.integrity import stat_of
from orchestrator.node.checkpoints.state import CheckpointState, write_atomically

_FILES_AT_ONCE = 4


class Bucket(Protocol):
    """The checkpoint store, as files under keys."""

    def keys(self, prefix: str) -> list[str]: ...

    def put(self, source: Path, key: str) -> None: ...

    def get(self, key: str, target: Path) -> None: ...

    def delete(self, key: str) -> None: ...


class FolderBucket:
    """A store in a folder, for the local backends."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def keys(self, prefix: str) -> list[str]:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # another node's delete removes the folders that it empties
                raise error

        walk = os.walk(self._root / prefix, onerror=unless_gone)
        paths = (Path(parent, name) for parent, _, names in walk for name in names)
        return [path.relative_to(self._root).as_posix() for path in paths if path.is_file()]

    def put(self, source: Path, key: str) -> None:
        write_atomically(self._root / key, lambda partial: shutil.copyfile(source, partial))

    def get(self, key: str, target: Path) -> None:
        shutil.copyfile(self._root / key, target)

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()


class S3Bucket:
    """A store below an S3 prefix. Only this class needs boto3, so it imports that when it is created."""

    def __init__(self, uri: str) -> None:
        self._name, _, self._prefix = f"{uri.removeprefix('s3://').rstrip('/')}/".partition("/")
        boto3, config = map(importlib.import_module, ("boto3", "botocore.config"))
        settings = config.Config(retries={"mode": "standard"}, max_pool_connections=10 * _FILES_AT_ONCE)
        self._client = boto3.client("s3", region_name=os.environ.get("AWS_REGION"), config=settings)

    def keys(self, prefix: str) -> list[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._prefix + prefix)
        keys = (entry["Key"].removeprefix(self._prefix) for page in pages for entry in page.get("Contents", ()))
        return [key for key in keys if key and not key.endswith("/")]

    def put(self, source: Path, key: str) -> None:
        self._client.upload_file(str(source), self._name, self._prefix + key)

    def get(self, key: str, target: Path) -> None:
        self._client.download_file(self._name, self._prefix + key, str(target))

    def delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=self._prefix + key)


def upload(bucket: Bucket, files: list[dict[str, Any]]) -> dict[str, list[int]]:
    """Upload files, and return the size, fingerprint and checksum of each key. Omits files that changed meanwhile."""

    def send(file: dict[str, Any]) -> tuple[str, list[int]] | None:
        path = Path(file["path"])
        with tempfile.TemporaryDirectory() as folder:
            try:
                path = Path(shutil.copy(path, f"{folder}/log")) if file["is_log"] else path
                stat = stat_of(path)
                facts = [path.stat().st_size, fingerprint(path), checksum(path)]
                if file["is_log"] or facts[:2] == file["version"]:
                    bucket.put(path, file["key"])
                    return (file["key"], facts) if stat_of(path) == stat else None
            except FileNotFoundError:
                if path.exists():
                    raise
            except Exception:  # boto3 raises many kinds of error when a file shrinks under it
                if stat_of(path) == stat:
                    raise
        return None

    return dict(filter(None, _map_in_threads(send, files)))


def publish(bucket: Bucket, folder: str, manifest: dict[str, Any] | None, keep: int) -> None:
    """Store the new manifest, if any, and the leader's state. Then delete what no kept checkpoint needs."""
    if manifest:
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(manifest, file)
            file.flush()
            bucket.put(Path(file.name), Manifest.from_dict(manifest).key)
    is_trained = CheckpointState.load(Path(folder)).trained
    results = set(FolderBucket(Path(folder)).keys(RESULTS_FOLDER) if is_trained else ())
    stored = set(bucket.keys(RESULTS_FOLDER))
    _map_in_threads(lambda key: bucket.put(Path(folder, key), key), results - stored)
    if Path(folder, STATE_KEY).exists():
        bucket.put(Path(folder, STATE_KEY), STATE_KEY)
    _map_in_threads(bucket.delete, stored - results)
    if manifest:
        # Keep the newest manifest of each of the last `keep` saves.
        kept: dict[int, Manifest] = {}
        for key in manifest_keys(bucket.keys(MANIFEST_FOLDER)):
            found = _read_manifest(bucket, key) if len(kept) < keep else None
            if not found or kept.setdefault(found.save, found) is not found:
                bucket.delete(key)
        needed = {file.key for kept_manifest in kept.values() for file in kept_manifest.files.values()}
        _map_in_threads(bucket.delete, set(bucket.keys(UPLOAD_FOLDER)) - needed)


def download(bucket: Bucket, folder: str, is_leader: bool, before_save: int = 0) -> dict[str, Any]:
    """Download the newest intact checkpoint, or with `before_save` the newest one before that save.

    A store without manifests has its files under their own names, and all of them are downloaded.
    """
    keys = [key for key in bucket.keys("") if not key.endswith(MARKER_SUFFIXES) and ".." not in key.split("/")]
    manifests = manifest_keys(keys)
    plain = [key for key in keys if not key.startswith((UPLOAD_FOLDER, "/"))]
    if manifests:
        plain = [key for key in keys if is_leader and key.startswith((STATE_KEY, RESULTS_FOLDER))]
    _map_in_threads(lambda key: write_atomically(Path(folder, key), lambda partial: bucket.get(key, partial)), plain)
    if is_leader:  # so that a role which may not write fails before training
        bucket.put(Path(os.devnull), f"{UPLOAD_FOLDER}/test")
        bucket.delete(f"{UPLOAD_FOLDER}/test")
    damaged: list[str] = []
    for key in manifests:
        manifest = _read_manifest(bucket, key)
        if manifest and before_save and manifest.save >= before_save:
            continue
        if manifest and _fetch(bucket, manifest, Path(folder), set(keys)):
            return {"manifest": manifest.to_dict(), "damaged": damaged, "last": int(Path(manifests[0]).stem)}
        damaged.append(manifest.name if manifest else key)
    return {"manifest": None, "damaged": damaged, "last": 0}


def main() -> None:
    """Run one request. The arguments are the store and a JSON file with the request, which the result overwrites."""
    store, path = sys.argv[1], Path(sys.argv[2])
    request = json.loads(path.read_bytes())
    bucket = S3Bucket(store) if store.startswith("s3://") else FolderBucket(Path(store))
    verbs: dict[str, Callable[..., object]] = {"upload": upload, "publish": publish, "download": download}
    path.write_text(json.dumps(verbs[request.pop("verb")](bucket, **request)))


def _fetch(bucket: Bucket, manifest: Manifest, folder: Path, stored: set[str]) -> bool:
    """Download a manifest's files. Returns False, and leaves none of them, if one is missing or corrupt."""

    def fetch(name: str) -> bool:
        file = manifest.files[name]
        write_atomically(folder / name, lambda partial: bucket.get(file.key, partial))
        if file.written:
            os.utime(folder / name, ns=(file.written, file.written))
        return checksum(folder / name) == file.checksum

    names = [name for name, file in manifest.files.items() if not file.link]
    if any(manifest.files[name].key not in stored for name in names):
        return False
    if not (is_intact := all(_map_in_threads(fetch, names))):
        _map_in_threads(FolderBucket(folder).delete, names)
    return is_intact


def _read_manifest(bucket: Bucket, key: str) -> Manifest | None:
    """Return the stored manifest, or None if it is damaged."""
    with tempfile.TemporaryDirectory() as folder:
        bucket.get(key, path := Path(folder, "manifest"))
        try:
            return Manifest.from_dict(json.loads(path.read_bytes()))
        except (KeyError, TypeError, ValueError):
            return None


def _map_in_threads(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(work, items))
