"""The outcome of a check: its result, and a detail for the user."""

from collections.abc import Iterable
from typing import Literal

# `observed` answers a question on which nothing depends, so that no answer is wrong.
CheckResult = Literal["held", "differed", "observed", "not checked"]
CheckOutcome = tuple[CheckResult, str]

NOT_REACHED: CheckOutcome = ("not checked", "no word of it came from the job")


def held_unless(differences: Iterable[str], detail: str) -> CheckOutcome:
    """Return `differed` with the differences, or `held` with `detail` if there are none."""
    found = "; ".join(dict.fromkeys(differences))
    return ("differed", found) if found else ("held", detail)
