"""What CreateTrainingJob refuses. Kept apart from the product's own checks, so that each tests the other."""

import re
from functools import cache

import botocore.session

from tests.support.aws.server import Refusal

ECR_IMAGE = r"([0-9]{12})\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.com/([^:@]+)"


def check_request(request, region):
    _check_shape(request, _request_shape(), "request")
    resources, stopping = request["ResourceConfig"], request.get("StoppingCondition", {})
    spot = request.get("EnableManagedSpotTraining", False)
    ways = [key for key in ("InstanceType", "InstanceGroups", "InstancePreferences") if key in resources]
    _require(len(request["TrainingJobName"]) <= 63, "TrainingJobName is too long")
    _require(len(ways) == 1, "Give one of InstanceType, InstanceGroups and InstancePreferences")
    _require("InstanceGroups" not in ways or "InstanceCount" not in resources, "InstanceCount with InstanceGroups")
    _require(not spot or "InstancePreferences" not in ways, "InstancePreferences with spot")
    _require(not spot or not resources.get("KeepAlivePeriodInSeconds"), "A warm pool with spot")
    runtime = stopping.get("MaxRuntimeInSeconds", 86400)
    _require(not spot or stopping.get("MaxWaitTimeInSeconds", 0) >= runtime, "Spot needs MaxWaitTimeInSeconds")
    _require(spot or "MaxWaitTimeInSeconds" not in stopping, "MaxWaitTimeInSeconds without spot")
    _require(runtime <= 28 * 86400, "MaxRuntimeInSeconds is too long")
    names = [channel["ChannelName"] for channel in request.get("InputDataConfig", [])]
    _require(len(names) == len(set(names)), "Channel names repeat")
    algorithm = request["AlgorithmSpecification"]
    if algorithm.get("TrainingImageConfig", {}).get("TrainingRepositoryAccessMode") != "Vpc":
        image = re.match(ECR_IMAGE, algorithm["TrainingImage"])
        _require(image, "An image outside ECR needs a TrainingImageConfig in Vpc mode")
        _require(image[2] == region, "The image must be in the job's region")


def invalid(message):
    return Refusal("ValidationException", message)


def _require(condition, message):
    if not condition:
        raise invalid(message)


@cache
def _request_shape():
    return botocore.session.get_session().get_service_model("sagemaker").shape_for("CreateTrainingJobRequest")


def _check_shape(value, shape, where):
    """The maximums, patterns and enums that botocore leaves to the service."""
    limits = shape.metadata
    size = len(value) if isinstance(value, str | list | dict) else value
    fits = limits.get("min", size) <= size <= limits.get("max", size)
    if shape.type_name == "string":
        pattern = limits.get("pattern", "").replace(r"\p{L}", r"\w").replace(r"\p{Z}", r"\s").replace(r"\p{N}", r"\d")
        fits = fits and (not pattern or re.fullmatch(pattern, value)) and value in limits.get("enum", [value])
    _require(fits, f"Value at '{where}' failed to satisfy constraint")
    if shape.type_name == "structure":
        for name, member in value.items():
            _check_shape(member, shape.members[name], f"{where}.{name}")
    elif shape.type_name == "list":
        for member in value:
            _check_shape(member, shape.member, where)
    elif shape.type_name == "map":
        for name, member in value.items():
            _check_shape(name, shape.key, where)
            _check_shape(member, shape.value, f"{where}.{name}")
