"""Runs that run nothing, and whose checkpoint store the test writes as a node would."""

import json
import os
import tempfile
import time
import zlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from orchestrator import attach, load_job
from orchestrator.backends.base import Description
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.checkpoints import STATE_KEY, UPLOAD_FOLDER, Manifest, SavedFile, fingerprint
from orchestrator.contract.progress import no_progress
from orchestrator.job.request.submission import checkpoint_prefix
from orchestrator.runs.launch import Launch
from tests.support.command import write_job


def saved_file(contents, **fields):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(contents)
        return SavedFile(len(contents), fingerprint(Path(file.name)), **fields)


class StoredRun:
    def __init__(self, runs, launch):
        self._runs, self._submission = runs, launch.submission
        self.name, self.sync = launch.submission.name, launch.submission.plan.checkpoint_sync
        self.state = {"version": 2, "run": self.name, "attempt": 0, "trained": None}
        self.commits = []

    @property
    def run(self):
        return attach(self.name)

    def put(self, key, contents):
        self._runs.put(self._submission, key, contents)

    def delete(self, key):
        self._runs.delete(self._submission, key)

    def objects(self):
        return self._runs.objects(self._submission)

    def commit(self, name, files, **beside):
        """`files` has bytes, or a link's target as text. `beside` has files' other fields, by the field's name."""
        number, saved = len(self.commits) + 1, {}
        for file, contents in files.items():
            fields = {"save": number} | {field: values[file] for field, values in beside.items() if file in values}
            if isinstance(contents, str):
                saved[file] = SavedFile(0, 0, link=contents, **fields)
                continue
            if self.sync == "agent":
                fields |= {"key": f"{UPLOAD_FOLDER}/{number}/{file}", "checksum": zlib.crc32(contents)}
            saved[file] = saved_file(contents, **fields)
            self.put(saved[file].key or file, contents)
        self.commits.append(manifest := Manifest(number, name, number, time.time(), saved))
        if self.sync == "agent":
            self.put(manifest.key, json.dumps(manifest.to_dict()).encode())
        self.save_state()
        return manifest

    def save_state(self):
        commits = {} if self.sync == "agent" else {"commits": [commit.to_dict() for commit in self.commits]}
        self.put(STATE_KEY, json.dumps(self.state | commits).encode())


class _Runs:
    def job(self, sync, **keys):
        return write_job(self.folder, "", checkpoints={"sync": sync}, **self.keys | keys)

    def launch(self, sync, from_run=None, **keys):
        return Launch.of(load_job(self.job(sync, **keys)), self.on, from_run=from_run)

    def make(self, sync, state="failed"):
        launch = self.launch(sync)
        launch.stage(no_progress)
        self.start(launch, state)
        return StoredRun(self, launch)

    def staged(self, launch, progress=no_progress):
        launch.stage(progress)
        return StoredRun(self, launch)


class LocalRuns(_Runs, ExitStack):
    on = "local"

    def __init__(self, folder):
        super().__init__()
        self.folder, self.keys = folder, {}

    def start(self, launch, state):
        folder, request = RunFolder.named(launch.submission.name), launch.submission.request
        lock = folder.claim()
        description = Description(folder.name, state, time.time(), nodes=1, request=request)
        folder.create("local", description, launch.submission.plan)
        if state == "running":
            self.callback(os.close, lock)
        else:
            folder.write(replace(description, ended=time.time()))
            os.close(lock)

    def put(self, submission, key, contents):
        path = RunFolder.named(submission.name).checkpoints / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)

    def delete(self, submission, key):
        (RunFolder.named(submission.name).checkpoints / key).unlink()

    def objects(self, submission):
        return files_in(RunFolder.named(submission.name).checkpoints)


class SageMakerRuns(_Runs):
    on = "sagemaker"

    def __init__(self, folder, account):
        account.runs_jobs = False
        self.folder, self.account = folder, account
        self.keys = {key: getattr(account, key) for key in ("region", "role", "bucket", "image")}
        self.keys["instance"] = "ml.m5.large"

    def start(self, launch, state):
        launch.start(detach=True)
        self.account.jobs[launch.submission.name].enter("Training" if state == "running" else state.capitalize())

    def put(self, submission, key, contents):
        self.account.s3.put_object(Bucket=self.account.bucket, Key=_prefix(submission) + key, Body=contents)

    def delete(self, submission, key):
        self.account.s3.delete_object(Bucket=self.account.bucket, Key=_prefix(submission) + key)

    def objects(self, submission):
        s3, bucket, prefix = self.account.s3, self.account.bucket, _prefix(submission)
        keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ())]
        return {key.removeprefix(prefix): s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _prefix(submission):
    return checkpoint_prefix(submission.request).split("/", 3)[3]
