"""A run's manifest in S3, the list of those that are open, and the calls that a decider makes to AWS."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.aws import messages, s3
from orchestrator.aws.clients import Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.logs import JobLog
from orchestrator.backends.base import Description
from orchestrator.backends.sagemaker.pools import release_pool
from orchestrator.contract.events import Event
from orchestrator.contract.relaunch import MANIFEST_PREFIX, manifest_uri, run_of

_SEARCH_SECONDS = 15


class SageMakerControl:
    """The `RunControl` of a run on SageMaker.

    While a run needs decisions, it has an empty object below `open/`, so that the timer need not read every manifest.
    """

    def __init__(self, aws: Aws, location: str) -> None:
        self._aws = aws
        self._location = location
        self._open_marker = _open_prefix(s3.split_uri(location)[0]) + run_of(location)
        self.region: str | None = aws.region

    def read(self) -> tuple[bytes, str] | None:
        return s3.read_versioned(self._aws, self._location)

    def write(self, contents: bytes, version: str | None) -> bool:
        if version is None:  # first, so that no manifest is ever missing from the list
            s3.write_object(self._aws, self._open_marker, b"")
        return s3.write_if_unchanged(self._aws, self._location, contents, version)

    def remove(self) -> None:
        s3.delete_object(self._aws, self._location)
        self.mark_done()

    def mark_done(self) -> None:
        s3.delete_object(self._aws, self._open_marker)

    def create_job(self, request: dict[str, Any]) -> None:
        self._aws.client("sagemaker").once("create_training_job", **request)

    def stop_waiting_job(self, job: str) -> None:
        self._aws.client("sagemaker").once("stop_training_job", TrainingJobName=job)

    def release_pool(self, job: str) -> None:
        if problem := release_pool(self._aws, job):
            raise AwsError(f"the warm pool of {job} must be released first: {problem}", "other")

    def events(self, job: Description, kinds: Sequence[str], start: float, end: float) -> list[Event]:
        found: list[Event | None] = []
        deadline = time.monotonic() + _SEARCH_SECONDS
        with suppress(AwsError):  # no decision waits for the log
            for page in JobLog(self._aws, job.name, containing=kinds).pages(int(start * 1000), int(end * 1000)):
                found += [Event.from_line(line.message.rstrip()) for line in page.events]
                if time.monotonic() > deadline:
                    break
        return [event for event in found if event and event.kind in kinds]

    def secret(self, name: str, reference: str) -> str:
        try:
            return messages.read_secret(self._aws, reference)
        except AwsError as error:
            if error.transient or name not in os.environ:
                raise
        return os.environ[name]  # a person may well not be allowed to read what the job's role can

    def publish(self, topic: str, subject: str, text: str) -> None:
        messages.publish(self._aws, topic, subject, text)


def open_runs(aws: Aws, bucket: str) -> Iterator[tuple[str, float]]:
    """Yield the location of each manifest that needs more decisions, and when it was made."""
    for marker in s3.list_objects(aws, _open_prefix(bucket)):
        yield manifest_uri(bucket, marker.name), marker.modified


def heartbeat_uri(bucket: str) -> str:
    """Return the object that the supervisor function writes each time its timer has fired."""
    return f"s3://{bucket}/{MANIFEST_PREFIX}/heartbeat"


def _open_prefix(bucket: str) -> str:
    return f"s3://{bucket}/{MANIFEST_PREFIX}/open/"
