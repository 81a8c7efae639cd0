"""Studio's role and bucket, from the optional `sagemaker` package. Its import takes seconds, so it is a last resort."""

import sys
from contextlib import redirect_stdout
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from orchestrator.aws.clients import Aws, explained


def is_installed() -> bool:
    return find_spec("sagemaker") is not None and find_spec("sagemaker.core") is not None


class StudioDefaults:
    """Finds the role and bucket that the SageMaker SDK would use."""

    def __init__(self, aws: Aws) -> None:
        self._aws = aws

    def role(self) -> str | None:
        """Return the role that the caller runs as, or None for a person's identity, which SageMaker cannot assume."""
        caller = self._aws.client("sts").get_caller_identity()["Arn"]
        if ":assumed-role/" not in caller or "/AWSReservedSSO_" in caller:
            return None
        with explained("finding Studio's role"):
            return str(self._session.get_caller_identity_arn())

    def bucket(self, *, create: bool) -> str:
        with explained("finding Studio's bucket"):
            if create:
                return str(self._session.default_bucket())
            configured = self._session._default_bucket_name_override  # the SDK has no public way that creates nothing
            return str(configured or self._session.generate_default_sagemaker_bucket_name(self._session.boto_session))

    @cached_property
    def _session(self) -> Any:
        return sdk_session(self._aws.region)


def sdk_session(region: str) -> Any:
    """Make an SDK session that uses the configured endpoints. The SDK would name STS's public address itself."""
    import boto3  # slow to import

    session = boto3.Session(region_name=region)
    make_client = session.client
    session.client = lambda *arguments, endpoint_url=None, **options: make_client(*arguments, **options)
    with redirect_stdout(sys.stderr):  # the SDK logs to stdout, which is kept for results
        from sagemaker.core.helper.session_helper import Session

        return Session(boto_session=session)
