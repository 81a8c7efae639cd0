"""The instances that a request asks for, or that a job got."""

import re
from collections import Counter
from typing import Any

Fleet = dict[str, int]  # instances by type


def fleet_of(resources: dict[str, Any]) -> Fleet:
    """Return the instances that the job runs on, or else its first choice."""
    if selected := resources.get("SelectedInstanceType"):
        return {selected: resources.get("SelectedInstanceCount") or resources.get("InstanceCount", 0)}
    return fleet_choices(resources)[0]


def describe_instances(request: dict[str, Any]) -> str:
    """Return what a request asks for in words, as in `2 x ml.g5.xlarge, spot`."""
    fleets = [
        " and ".join(f"{count} x {instance}" for instance, count in fleet.items())
        for fleet in fleet_choices(request["ResourceConfig"])
    ]
    return ", else ".join(fleets) + (", spot" if request.get("EnableManagedSpotTraining") else "")


def fleet_choices(resources: dict[str, Any]) -> list[Fleet]:
    """Return the sets of instances that the job may run on, in order of preference."""
    count = resources.get("InstanceCount", 0)
    if preferences := resources.get("InstancePreferences"):
        return [{one["InstanceType"]: one.get("InstanceCount") or count} for one in preferences]
    fleet: Counter[str] = Counter()
    for group in resources.get("InstanceGroups") or [resources]:
        if "InstanceType" in group:
            fleet[group["InstanceType"]] += group.get("InstanceCount", 1)
    return [dict(fleet)]


def is_pending_limit_kept(request: dict[str, Any]) -> bool:
    """Return whether SageMaker itself ends the job's wait for capacity, which it does only for accelerators."""
    types = (name for fleet in fleet_choices(request.get("ResourceConfig", {})) for name in fleet)
    has_limit = "MaxPendingTimeInSeconds" in request.get("StoppingCondition", {})
    return has_limit and any(re.match(r"ml\.(p|g|trn)", name) for name in types)
