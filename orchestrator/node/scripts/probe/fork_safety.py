"""libfabric's fork support, without which a process that uses EFA is aborted when it forks, as a DataLoader does.

libfabric also aborts a process that has both fork support and huge pages, so our default gives way to those.
"""

import os
from collections.abc import Mapping

from . import user_launcher

FORK_SAFE = "FI_EFA_FORK_SAFE"


def wants_huge_pages(variables: Mapping[str, str]) -> bool:
    is_on = variables.get("FI_EFA_USE_HUGE_PAGE", "0").lower() not in ("0", "false", "no", "off")
    return is_on or "RDMAV_HUGEPAGES_SAFE" in variables


def unset_for_huge_pages() -> None:
    """Drop our default if the script has asked for huge pages, after the agent set it and before NCCL starts."""
    if wants_huge_pages(os.environ) and not user_launcher.settings()["user_set_fork_safe"]:
        os.environ.pop(FORK_SAFE, None)
