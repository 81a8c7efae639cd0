"""boto3 clients that use botocore's standard retries, limit the rate of log calls, and fail with an AwsError."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import tenacity

from orchestrator.aws.errors import explain
from orchestrator.contract.errors import UsageError

PARALLEL_CALLS = 16
MAX_ATTEMPTS = 8  # with botocore's backoff, about 35 s of throttling or 3 s of server errors
MAX_ATTEMPTS_TO_CONNECT = 5
MAX_OWN_ATTEMPTS = 6  # for what botocore does not retry
# The lowest account-wide quotas of any region.
LOG_CALLS_PER_SECOND = {"FilterLogEvents": 5, "GetLogEvents": 10, "DescribeLogStreams": 25}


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
            session = boto3.Session(region_name=self._region)
        for operation, limiter in _LOG_LIMITERS.items():
            session.events.register(f"before-send.cloudwatch-logs.{operation}", limiter.before_send)
            session.events.register(f"response-received.cloudwatch-logs.{operation}", limiter.response_received)
        return session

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
                    retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
                    connect_timeout=6,  # for each attempt, so a network that drops packets costs 30 s a call
                    read_timeout=30,
                    max_pool_connections=2 * PARALLEL_CALLS,
                )
                client = self.session.client(service, region_name=key[1], config=config)
                event = f"needs-retry.{client.meta.service_model.service_id.hyphenize()}"
                client.meta.events.register_first(event, _give_up_when_offline)
                self._clients[key] = Client(client)
            return self._clients[key]


class Client:
    """A boto3 client whose methods, such as `describe_training_job(...)`, raise AwsError."""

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
        with explained(self._iam_action(method)):
            yield from self._client.get_paginator(method).paginate(**parameters)

    def _call(self, method: str, **parameters: Any) -> Any:
        with explained(self._iam_action(method)):
            return getattr(self._client, method)(**parameters)

    def _iam_action(self, method: str) -> str:
        return f"{self.meta.service_model.signing_name}:{self.meta.method_to_api_mapping[method]}"


def retrying(should_retry: Callable[[BaseException], bool]) -> tenacity.Retrying:
    """Retry, with backoff and full jitter, an error that botocore does not retry itself."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        stop=tenacity.stop_after_attempt(MAX_OWN_ATTEMPTS),
        wait=tenacity.wait_random_exponential(multiplier=0.25),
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


def _give_up_when_offline(attempts: int, caught_exception: Exception | None, **_: object) -> bool | None:
    """Return False, which ends botocore's retries, so that a machine without a network hears of it at once."""
    from botocore.exceptions import ConnectionError as NotConnectedError  # slow to import

    return False if isinstance(caught_exception, NotConnectedError) and attempts >= MAX_ATTEMPTS_TO_CONNECT else None


class _RateLimiter:
    """Spaces one operation's requests evenly. botocore calls its hooks for every attempt, so retries count too.

    A request may reach AWS at any time before its response, so the limit per second is counted from the responses.
    """

    def __init__(self, per_second: int) -> None:
        self._gap = 1 / per_second
        self._sent = float("-inf")
        self._received = deque([self._sent] * per_second, maxlen=per_second)
        self._lock = threading.Lock()

    def before_send(self, **_: object) -> None:
        with self._lock:
            time.sleep(max(0, max(self._sent + self._gap, self._received[0] + 1) - time.monotonic()))
            self._sent = time.monotonic()

    def response_received(self, **_: object) -> None:
        self._received.append(time.monotonic())


# Shared by all clients of this process, as the quotas are the account's.
_LOG_LIMITERS = {operation: _RateLimiter(rate) for operation, rate in LOG_CALLS_PER_SECOND.items()}
