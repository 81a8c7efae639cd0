"""boto3 clients that retry, page, keep to AWS's rates, and fail with an AwsError.

botocore's own retries are off. They draw on a quota for each client, which 16 parallel uploads use up in under a second
of server errors, and which an outage can leave empty for the call that stops a job. Its paginators would then not
retry, and they fail on a page token that comes twice.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import tenacity

from orchestrator.aws.errors import AwsError, explain
from orchestrator.contract.errors import UsageError

PARALLEL_CALLS = 16
# The lowest account-wide quotas of any region.
LOG_CALLS_PER_SECOND = {"filter_log_events": 5, "get_log_events": 10, "describe_log_streams": 25}
TRAINING_CALLS_PER_SECOND = {"create_training_job": 1, "stop_training_job": 1, "delete_training_job": 1}
TRAINING_CALLS_PER_SECOND |= {"describe_training_job": 5}

_ATTEMPTS = {"throttled": 12, "unavailable": 6, "unreachable": 3}
_NEXT_PAGE = {"NextToken": "NextToken", "nextToken": "nextToken", "NextContinuationToken": "ContinuationToken"}


class Aws:
    """Makes and caches clients with the caller's credentials, in the region given or else the profile's."""

    def __init__(self, region: str | None = None) -> None:
        self._region = region or os.environ.get("AWS_REGION") or None
        self._clients: dict[tuple[str, str], Client] = {}
        self._lock = threading.Lock()  # a boto3 session must not make two clients at once

    @cached_property
    def session(self) -> Any:
        import boto3  # slow to import, and a dry run does not need it

        with explained("reading the AWS profile"):
            return boto3.Session(region_name=self._region)

    @property
    def region(self) -> str:
        if region := self._region or self.session.region_name:
            return str(region)
        raise UsageError("no AWS region is set; set AWS_REGION, run `aws configure`, or put `region` in the job file")

    def client(self, service: str, region: str | None = None) -> "Client":
        from botocore.config import Config  # slow to import

        key = (service, region or self.region)
        with self._lock, explained(f"connecting to {service}"):
            if key not in self._clients:
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": 1},
                    connect_timeout=10,
                    read_timeout=30,
                    max_pool_connections=2 * PARALLEL_CALLS,
                )
                self._clients[key] = Client(self.session.client(service, region_name=key[1], config=config))
            return self._clients[key]


class Client:
    """A boto3 client whose methods, such as `describe_training_job(...)`, retry and raise AwsError."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.meta = client.meta

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def items(self, method: str, key: str, **parameters: Any) -> Iterator[Any]:
        """Yield the entries under `key` of every page."""
        for page in self.pages(method, **parameters):
            yield from page.get(key, [])

    def pages(self, method: str, **parameters: Any) -> Iterator[Any]:
        """Yield every page. A short or empty one is not the end."""
        while True:
            yield (page := self._call(method, **parameters))
            token = {sent: page[given] for given, sent in _NEXT_PAGE.items() if page.get(given)}
            if not token or token.items() <= parameters.items():
                return
            parameters |= token

    def once(self, method: str, **parameters: Any) -> Any:
        """Call without retries, for a caller that is itself inside `retrying`."""
        service = self.meta.service_model.signing_name
        action = f"{service}:{self.meta.method_to_api_mapping[method]}"
        limiter = _LOG_LIMITERS.get(method) or _TRAINING_LIMITERS.get(method)
        with limiter.turn() if limiter else nullcontext(), explained(action):
            return getattr(self._client, method)(**parameters)

    def _call(self, method: str, **parameters: Any) -> Any:
        for attempt in retrying():
            with attempt:
                if attempt.retry_state.attempt_number > 1 and hasattr(parameters.get("Body"), "seek"):
                    parameters["Body"].seek(0)
                response = self.once(method, **parameters)
        return response


def retrying() -> tenacity.Retrying:
    """Return a loop that retries, with backoff and full jitter, while an AwsError is transient."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, AwsError) and error.transient),
        stop=_out_of_attempts,
        wait=tenacity.wait_random_exponential(multiplier=0.25, max=8),
        reraise=True,
    )


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn botocore's exceptions into an AwsError that names `action`."""
    try:
        yield
    except Exception as error:
        if explanation := explain(error, action):
            raise explanation from error
        raise


def _out_of_attempts(state: tenacity.RetryCallState) -> bool:
    error = state.outcome.exception() if state.outcome else None
    return not isinstance(error, AwsError) or state.attempt_number >= _ATTEMPTS[error.kind]


class _RateLimiter:
    """Delays calls so that no second holds too many, however long each takes to arrive."""

    def __init__(self, per_second: int, *, evenly: bool) -> None:
        self._gap = 1 / per_second if evenly else 0
        self._started = float("-inf")
        self._ended = deque([self._started] * per_second, maxlen=per_second)
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            time.sleep(max(0, max(self._started + self._gap, self._ended[0] + 1) - time.monotonic()))
            self._started = time.monotonic()
            try:
                yield
            finally:
                self._ended.append(time.monotonic())


# Shared by all clients of this process, as the quotas are the account's.
_LOG_LIMITERS = {method: _RateLimiter(rate, evenly=True) for method, rate in LOG_CALLS_PER_SECOND.items()}
_TRAINING_LIMITERS = {method: _RateLimiter(rate, evenly=False) for method, rate in TRAINING_CALLS_PER_SECOND.items()}
