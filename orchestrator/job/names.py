"""Run names, which are SageMaker training job names on every backend."""

import re
import secrets
import time
import unicodedata

from orchestrator.contract.errors import UsageError

NAME_LIMIT = 63


def run_name(job_name: str, given: str | None = None, limit: int = NAME_LIMIT) -> str:
    """Return the given name, or without one a new name such as `parts-20261225-054201-9f3a`, in UTC.

    Raises UsageError if the given name is not valid.
    """
    if given is None:
        suffix = f"-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        return _slug(job_name, limit - len(suffix)) + suffix
    if len(given) > limit or not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?", given):
        raise UsageError(
            f"--name must be up to {limit} letters, digits and hyphens, with no hyphen at either end; "
            f"try {_slug(given, limit)}"
        )
    return given


def _slug(text: str, limit: int) -> str:
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[A-Za-z0-9]+", unaccented))[:limit].rstrip("-") or "job"
