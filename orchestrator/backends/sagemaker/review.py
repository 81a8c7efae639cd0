"""The checks that come before any money is spent. One that cannot be made warns, and does not block."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.aws import quotas
from orchestrator.aws.clients import PARALLEL_CALLS, Aws
from orchestrator.aws.ecr import ANY_REGISTRY, REGISTRY, image_exists
from orchestrator.aws.errors import AwsError
from orchestrator.aws.prices import hourly_price
from orchestrator.aws.s3 import bucket_region, list_objects, siblings_of, split_uri
from orchestrator.aws.training import describe_plan
from orchestrator.backends import notes
from orchestrator.backends.base import Review, ReviewCode
from orchestrator.backends.sagemaker.supervision import review_supervision
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.names import name_some
from orchestrator.job.request.fleets import Fleet, describe_instances, fleet_choices, fleet_of
from orchestrator.job.request.submission import RunPolicy, Submission

_QUOTAS = "the quotas"


class ReviewNote(NamedTuple):
    """A problem that a check found. It stops the submission if it `blocks`, and is otherwise a warning."""

    text: str
    blocks: bool = True
    code: ReviewCode | None = None


def review(aws: Aws, submission: Submission) -> Review:
    request, policy = submission.request, submission.policy
    fallbacks = [choice.request for choice in policy.choices[1:]] if policy else []
    output_bucket = split_uri(request["OutputDataConfig"]["S3OutputPath"])[0]
    checks: dict[str, Callable[[], Iterator[ReviewNote]]] = {
        f"the bucket {output_bucket}": partial(check_bucket, aws, output_bucket, "the job's bucket"),
        "the image": partial(check_image, aws, request["AlgorithmSpecification"].get("TrainingImage", ""), request),
        _QUOTAS: partial(check_quotas, aws, request, policy),
    }
    for one in (request, *fallbacks):
        if plan := one["ResourceConfig"].get("TrainingPlanArn"):
            checks.setdefault(f"the training plan {plan}", partial(check_training_plan, aws, one))
    to_upload = {upload.channel for upload in submission.uploads}
    for channel in request.get("InputDataConfig", []):
        name, source = channel["ChannelName"], channel["DataSource"].get("S3DataSource")
        if source and name not in to_upload:
            checks[f"the input {name}"] = partial(check_input, aws, name, source["S3Uri"])

    with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
        price = pool.submit(price_of, aws, fleet_of(request["ResourceConfig"]))
        findings = [finding for found in pool.map(_run, checks.items()) for finding in found]
    if problems := [finding.text for finding in findings if finding.blocks]:
        raise OrchestratorError("\n".join(problems))
    dollars_per_hour = None
    try:
        dollars_per_hour = price.result()
    except AwsError as error:
        findings.append(ReviewNote(f"the price is not known: {error.brief}", blocks=False, code="price-unread"))
    by_code = {finding.code: finding.text for finding in reversed(findings) if finding.code}
    unwatched, warnings = review_supervision(aws, policy) if policy else (None, [])
    return Review([*(finding.text for finding in findings), *warnings], dollars_per_hour, by_code, unwatched)


def price_of(aws: Aws, fleet: Fleet) -> float | None:
    """Return the fleet's on-demand dollars per hour, or None if a price is not known."""
    total = 0.0
    for instance, count in fleet.items():
        price = notes.cached_price(aws.region, instance, partial(hourly_price, aws, instance))
        if price is None:
            return None
        total += price * count
    return total or None


def check_bucket(aws: Aws, bucket: str, use: str) -> Iterator[ReviewNote]:
    region = bucket_region(aws, bucket)
    if region is None:
        yield ReviewNote(f"{use}: there is no bucket named {bucket}; check its spelling, or create it")
    elif region != aws.region:
        yield ReviewNote(
            f"{use}: {bucket} is in {region} and the job in {aws.region}; "
            f"set `region: {region}`, or use a bucket in {aws.region}"
        )


def check_input(aws: Aws, name: str, uri: str) -> Iterator[ReviewNote]:
    # A role that may list only one prefix cannot ask for the region, so the listing comes first.
    try:
        first = list(islice(list_objects(aws, uri, page_size=2), 2))
    except AwsError as error:
        if error.code != "NoSuchBucket":
            raise
    else:
        if not first:
            yield ReviewNote(f"input {name}: there is nothing at {uri}; check its spelling with `aws s3 ls`")
            return
        if len(first) == 1 and (uri + first[0].name).endswith("/"):
            yield ReviewNote(f"input {name}: {uri} is an empty folder", blocks=False)
        if siblings := siblings_of(aws, uri):
            text = f"input {name}: SageMaker also downloads {name_some(siblings)}; write {uri}/ for the folder alone"
            yield ReviewNote(text, blocks=False)
    yield from check_bucket(aws, split_uri(uri)[0], f"input {name} ({uri})")


def check_image(aws: Aws, image: str, request: dict[str, Any]) -> Iterator[ReviewNote]:
    from orchestrator.job.request.images import default_image  # only a submit needs it

    access = request["AlgorithmSpecification"].get("TrainingImageConfig", {}).get("TrainingRepositoryAccessMode")
    if not image or access == "Vpc":
        return
    if not ANY_REGISTRY.match(image):
        yield ReviewNote(
            f"the image {image} is not in a private ECR repository, which SageMaker needs; copy it there with "
            "`orchestrator push --image`, or for a registry in your VPC set "
            "sagemaker.AlgorithmSpecification.TrainingImageConfig"
        )
        return
    if (registry := REGISTRY.match(image)) and registry["region"] != aws.region:
        yield ReviewNote(
            f"the image is in {registry['region']} and the job in {aws.region}, which SageMaker refuses; "
            f"set `region: {registry['region']}`, or use an image in {aws.region}"
        )
        return
    # AWS's own image is known to exist, and the caller may have no right to ask its account.
    if image.partition("/")[2] in {default_image("us-east-1", gpu=gpu).partition("/")[2] for gpu in (True, False)}:
        return
    if image_exists(aws, image) is False:
        yield ReviewNote(f"the image {image} does not exist; check its tag, or push it with `orchestrator push`")


def check_training_plan(aws: Aws, request: dict[str, Any]) -> Iterator[ReviewNote]:
    arn = request["ResourceConfig"]["TrainingPlanArn"]
    name = arn.rpartition("/")[2]
    if not (plan := describe_plan(aws, name)):
        yield ReviewNote(f"there is no training plan {name} in {aws.region}; see `aws sagemaker list-training-plans`")
        return
    if plan["TrainingPlanArn"] != arn:
        yield ReviewNote(f"the training plan {name} has another ARN; set `training_plan: {plan['TrainingPlanArn']}`")
    if (status := plan["Status"]) not in ("Active", "Scheduled"):
        yield ReviewNote(f"the training plan {name} is {status}, and only an Active or Scheduled one takes jobs")
    elif status == "Scheduled" and (start := plan.get("StartTime")):
        yield ReviewNote(f"the job will wait for the training plan {name}, which starts {start:%F %R %Z}", blocks=False)
    if "training-job" not in plan.get("TargetResources", ["training-job"]):
        yield ReviewNote(f"the training plan {name} was not bought for training jobs", blocks=False)
    reserved: Counter[str] = Counter()
    for capacity in plan.get("ReservedCapacitySummaries", ()):
        reserved[capacity["InstanceType"]] += capacity["TotalInstanceCount"]
    if reserved and not any(Counter(fleet) <= reserved for fleet in fleet_choices(request["ResourceConfig"])):
        has = " and ".join(f"{count} x {instance}" for instance, count in reserved.items())
        yield ReviewNote(f"the training plan {name} has {has}, and the job asks for {describe_instances(request)}")


def check_quotas(aws: Aws, request: dict[str, Any], policy: RunPolicy | None = None) -> Iterator[ReviewNote]:
    """Check the job's quotas. A miss is only a warning if it is a fallback's, or if a fallback has no miss."""
    fallbacks = [choice.request for choice in policy.choices[1:]] if policy else []
    # Reserved capacity has quotas of its own.
    requests = {n: one for n, one in enumerate([request, *fallbacks]) if "TrainingPlanArn" not in one["ResourceConfig"]}
    names = {name for one in requests.values() for needs in _quota_needs(one) for name in needs}
    limits = quotas.read_quotas(aws, names) if names else {}
    found = {number: list(_quota_notes(aws, one, limits)) for number, one in requests.items()}
    has_way_out = any(not any(note.blocks for note in found.get(n, ())) for n in range(1, len(fallbacks) + 1))
    falls_back = has_way_out and policy and policy.waits_after("quota-too-low")
    for number, listed in found.items():
        for note in listed:
            if number:
                yield ReviewNote(f"fallback {number}: {note.text}", blocks=False)
            else:
                yield ReviewNote(f"the run will fall back: {note.text}", False) if note.blocks and falls_back else note


def _quota_needs(request: dict[str, Any]) -> list[dict[str, int]]:
    """Return what the job needs of each quota: for each set of instances that it may get, its run time, and a pool."""
    resources, spot = request["ResourceConfig"], request.get("EnableManagedSpotTraining", False)
    fleets = fleet_choices(resources)
    needs_by_choice = [
        {quotas.instance_quota_name(instance, spot): count for instance, count in fleet.items()}
        | dict.fromkeys(quotas.node_count_quota_names(spot), sum(fleet.values()))
        for fleet in fleets
    ]
    run_time = {quotas.RUN_TIME_QUOTA: request.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", 0)}
    pools = {}
    if resources.get("KeepAlivePeriodInSeconds"):
        pools = {quotas.warm_pool_quota_name(instance): count for fleet in fleets for instance, count in fleet.items()}
    return [*needs_by_choice, run_time, pools]


def _quota_notes(aws: Aws, request: dict[str, Any], limits: Mapping[str, quotas.Quota]) -> Iterator[ReviewNote]:
    fleets, spot = fleet_choices(request["ResourceConfig"]), request.get("EnableManagedSpotTraining", False)
    *needs_by_choice, run_time, pools = _quota_needs(request)

    def shortfalls(needs: dict[str, int]) -> list[str]:
        return [
            f'the quota "{name}" is {limits[name].value:.0f} in {aws.region} and the job needs {needed}; '
            + limits[name].how_to_raise(needed, aws.region)
            for name, needed in needs.items()
            if name in limits and limits[name].value < needed
        ]

    by_choice = [shortfalls(needs) for needs in needs_by_choice]
    # SageMaker refuses a whole list for any one type, so each is named, if another would remain without it.
    fixes = [f", or drop {name_some(fleet)} from `instance`" if not all(by_choice) else "" for fleet in fleets]
    yield from map(
        ReviewNote, dict.fromkeys(text + fix for texts, fix in zip(by_choice, fixes, strict=True) for text in texts)
    )
    for name in (quotas.instance_quota_name(instance, spot) for fleet in fleets for instance in fleet):
        if name not in limits:
            text = f'the quota "{name}" was not found, so it could not be checked'
            yield ReviewNote(text, blocks=False, code="quota-missing")
    for text in shortfalls(run_time):
        yield ReviewNote(f"{text}, or shorten `max_runtime`")
    for text in shortfalls(pools):
        yield ReviewNote(f"the warm pool {'may' if fleets[1:] else 'will'} not be kept: {text}", blocks=False)


def _run(check: tuple[str, Callable[[], Iterator[ReviewNote]]]) -> list[ReviewNote]:
    subject, findings = check
    try:
        return list(findings())
    except AwsError as error:
        if error.kind == "credentials":
            raise
        text = f"{subject} could not be checked: {error.brief}"
        return [ReviewNote(text, blocks=False, code="quota-unread" if subject == _QUOTAS else None)]
