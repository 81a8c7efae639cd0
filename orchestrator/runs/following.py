"""The loop that follows a run until it ends. `wait`, `submit`, the live report, drill and doctor share it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from orchestrator.backends.base import FINAL_STATES, OUTAGE_SECONDS, Description, LogLine
from orchestrator.contract.errors import OrchestratorError
from orchestrator.runs.jobs import RunJobs


def follow_run(
    jobs: RunJobs,
    description: Description | None = None,
    *,
    read_log: bool = True,
    containing: Sequence[str] = (),
    poll_seconds: float | None = None,
    outage_seconds: float | None = None,
    deadline: float = math.inf,
) -> Iterator[Description | LogLine | None]:
    """Yield the run's description first, every `poll_seconds`, and last, once the run has ended.

    With `read_log`, its lines come in between, and None whenever they have caught up. A caller that has a fresh
    `description` saves a request by passing it. Transient errors are retried for `outage_seconds`. Without the log,
    TimeoutError is raised at `deadline`, a time on the monotonic clock.
    """
    interval = jobs.poll_seconds if poll_seconds is None else poll_seconds
    outage = OUTAGE_SECONDS if outage_seconds is None else outage_seconds

    def describe_with_retries() -> Description:
        began = time.monotonic()
        while True:
            try:
                return jobs.describe()
            except OrchestratorError as error:
                if not error.transient or time.monotonic() - began > outage:
                    raise
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"the state of {jobs.run_name} is not known: {error}") from error
            time.sleep(interval)

    yield (description := description or describe_with_retries())
    if read_log:
        poll_at = time.monotonic() + interval
        for line in jobs.logs(follow=True, containing=containing):  # it ends with the run
            if time.monotonic() >= poll_at:
                poll_at = time.monotonic() + interval
                with suppress(OrchestratorError):  # an error that lasts ends the log as well
                    yield jobs.describe()
            yield line
        yield describe_with_retries()
        return
    while description.state not in FINAL_STATES:
        jobs.supervise()
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{jobs.run_name} is still {description.state}")
        time.sleep(interval)
        yield (description := describe_with_retries())
    if description.jobs is not None:
        jobs.supervise(has_ended=True)
        yield describe_with_retries()  # with what came of its last notification
