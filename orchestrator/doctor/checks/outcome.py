"""What a check gives."""

from collections.abc import Iterable
from typing import Literal

# `observed` answers a question on which nothing depends, so that no answer is wrong.
Result = Literal["held", "differed", "observed", "not checked"]
Outcome = tuple[Result, str]

NOT_REACHED: Outcome = ("not checked", "no word of it came from the job")


def held_unless(differences: Iterable[str], all_well: str) -> Outcome:
    found = "; ".join(dict.fromkeys(differences))
    return ("differed", found) if found else ("held", all_well)
