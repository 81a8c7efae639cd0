"""What a check gives."""

from collections.abc import Iterable
from typing import Literal

# `observed` answers a question on which nothing depends, so that no answer is wrong.
CheckResult = Literal["held", "differed", "observed", "not checked"]
CheckOutcome = tuple[CheckResult, str]

NOT_REACHED: CheckOutcome = ("not checked", "no word of it came from the job")


def held_unless(differences: Iterable[str], detail: str) -> CheckOutcome:
    found = "; ".join(dict.fromkeys(differences))
    return ("differed", found) if found else ("held", detail)
