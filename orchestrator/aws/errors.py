"""Translation of botocore's exceptions into one line with the cause and the fix."""

import re
from typing import Literal

from botocore import exceptions

from orchestrator.contract.errors import OrchestratorError, RefusalKind
from orchestrator.contract.loglines import plain_text
from orchestrator.contract.verdict import shorten

AwsErrorKind = Literal["credentials", "denied", "throttled", "unavailable", "unreachable", "quota", "capacity", "other"]

QUOTA_FIX = (
    "ask for more in the console under Service Quotas > Amazon SageMaker "
    "(or with `aws service-quotas request-service-quota-increase`)"
)
CAPACITY_FIX = "try again later, list more types under `instance`, or use another region"

_KINDS: dict[AwsErrorKind, str] = {
    "credentials": "ExpiredToken.*|TokenRefreshRequired|RequestExpired|InvalidToken|InvalidClientTokenId"
    "|UnrecognizedClient.*|InvalidAccessKeyId|InvalidSignature.*|SignatureDoesNotMatch|AuthFailure",
    "denied": "AccessDenied.*|Unauthorized.*|AllAccessDisabled|Forbidden|403",
    "throttled": "Throttl.*|TooManyRequests.*|RequestLimitExceeded|RequestThrottled.*|SlowDown|429",
    "quota": "ResourceLimitExceeded.*",
    "capacity": "(Insufficient(Instance)?)?Capacity.*",
    "unavailable": "RequestTimeout.*|PriorRequestNotComplete",
}
_FIXES: dict[AwsErrorKind, str] = {
    "credentials": "sign in again (`aws login`, `aws sso login` or `aws configure`), "
    "and check AWS_PROFILE and this machine's clock",
    "denied": "ask your administrator to allow that action, or choose another profile with AWS_PROFILE",
    "throttled": "other callers in this account use up the rate, so try again in a minute",
    "unavailable": "the fault is on AWS's side or on the way there, so try again",
    "unreachable": "check the network, any proxy, and the spelling of the region",
    "quota": QUOTA_FIX + ", or use fewer nodes or another instance type",
    "capacity": CAPACITY_FIX,
}
_SIGN_IN_ERRORS = (
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
    exceptions.LoginError,
)
_BROKEN_CONNECTIONS = (exceptions.HTTPClientError, exceptions.IncompleteReadError, exceptions.ResponseStreamingError)


class AwsError(OrchestratorError):
    """A failed call to AWS. `code` and `detail` are AWS's own, and are empty if there was no response."""

    def __init__(self, message: str, kind: AwsErrorKind, code: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.code = code
        self.detail = detail
        self.transient = kind in ("throttled", "unavailable", "unreachable")
        self.refusal = _refusal(kind, code, detail)

    @property
    def brief(self) -> str:
        """The message for a warning about something optional, in which a denial names only its action."""
        return str(self).partition(" (")[0] if self.kind == "denied" else str(self)


def explain(error: Exception, action: str) -> AwsError | None:
    """Translate an exception of botocore's, and return None for any other.

    `action` names the call as IAM does, such as `sagemaker:CreateTrainingJob`.
    """
    from botocore.parsers import ResponseParserError  # slow to import

    if isinstance(error, exceptions.ClientError):
        return _explain_response(error, action)
    if isinstance(error, exceptions.NoCredentialsError):
        fix = "run `aws configure` or `aws sso login`, or set AWS_PROFILE"
        return AwsError(f"no AWS credentials were found; {fix}", "credentials")
    if isinstance(error, exceptions.ProfileNotFound):
        return AwsError(f"{_one_line(error)}; set AWS_PROFILE to one of `aws configure list-profiles`", "credentials")
    if isinstance(error, exceptions.MissingDependencyException):  # as for a profile from `aws login`
        return AwsError(
            "your AWS profile needs a library that is missing; run `pip install 'boto3[crt]'`", "credentials"
        )
    if isinstance(error, _SIGN_IN_ERRORS):
        return _error("your AWS credentials are incomplete or have expired", error, "credentials")
    if isinstance(error, exceptions.ConnectionError):
        return _error(f"AWS could not be reached for {action}", error, "unreachable")
    if isinstance(error, _BROKEN_CONNECTIONS):
        return _error(f"the connection broke during {action}", error, "unavailable")
    if isinstance(error, ResponseParserError):
        return _error(f"the answer to {action} was not AWS's", "a proxy may have sent it", "unavailable")
    if isinstance(error, RuntimeError) and "still expired" in str(error):  # botocore has no class for this one
        return _error("your AWS credentials have expired", error, "credentials")
    if isinstance(error, exceptions.BotoCoreError):
        return AwsError(f"{action} failed: {_one_line(error)}", "other")
    return None


def _refusal(kind: AwsErrorKind, code: str, detail: str) -> RefusalKind | None:
    if kind == "quota":
        numbers = re.search(r"' is (\d+) Instances.* request delta of (\d+) Instances", detail)
        is_too_low = int(numbers[1]) < int(numbers[2]) if numbers else "run time" in detail.lower()
        return "quota-too-low" if is_too_low else "quota-in-use"
    if kind in ("unavailable", "unreachable") or code == "ResourceInUse":
        return None
    # Without a code, botocore itself refused the request, which a newer one may take.
    return "capacity" if kind == "capacity" else "never" if kind == "other" and code else "later"


def _explain_response(error: exceptions.ClientError, action: str) -> AwsError:
    response = error.response.get("Error", {})
    code, detail = str(response.get("Code") or ""), _one_line(response.get("Message") or "")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    kind: AwsErrorKind = "unavailable" if status >= 500 else "other"
    kind = next((known for known, codes in _KINDS.items() if re.fullmatch(codes, code)), kind)
    if kind == "other":
        return AwsError(f"AWS refused {action} ({code}): {detail}", kind, code, detail)
    cause = {
        "credentials": "your AWS credentials have expired or are not valid",
        "denied": f"access denied for {action}",
        "throttled": f"AWS kept throttling {action}",
        "quota": "a quota of this account does not allow the job",
        "capacity": "AWS has no capacity for the job now",
    }.get(kind, f"{action} failed")
    return AwsError(f"{cause} ({detail or code}); {_FIXES[kind]}", kind, code, detail)


def _error(cause: str, detail: object, kind: AwsErrorKind) -> AwsError:
    return AwsError(f"{cause} ({_one_line(detail)}); {_FIXES[kind]}", kind)


def _one_line(text: object) -> str:
    return plain_text(shorten(str(text), 700)).rstrip(".")
