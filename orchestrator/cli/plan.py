"""What a SageMaker run will use and cost, shown before it is confirmed."""

from collections.abc import Mapping

from orchestrator.contract.durations import format_duration
from orchestrator.contract.layout import OWN_CHANNELS
from orchestrator.contract.relaunch import MAX_JOBS
from orchestrator.job.request.fleets import describe_instances
from orchestrator.job.request.submission import Choice, RunPolicy
from orchestrator.runs.launch import Launch
from orchestrator.runs.relaunch.spending import dearest_price, max_runtime, runtime_is_per_job


def plan_rows(launch: Launch, dollars_per_hour: float | None) -> dict[str, str | None]:
    request, policy = launch.submission.request, launch.submission.policy
    seconds = request["StoppingCondition"]["MaxRuntimeInSeconds"]
    inputs = {
        f"input {channel['ChannelName']}": channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "file system")
        for channel in request["InputDataConfig"]
        if channel["ChannelName"] not in OWN_CHANNELS
    }
    price, most = "not known", launch.most_dollars() if dollars_per_hour is not None else None
    if dollars_per_hour is not None:
        price = f"${dollars_per_hour:,.2f} an hour on demand, ${dollars_per_hour * seconds / 3600:,.2f} at the limit"
        price += "; spot costs less" if request.get("EnableManagedSpotTraining") else ""
    return {
        "run": request["TrainingJobName"],
        "nodes": describe_instances(request),
        "training plan": request["ResourceConfig"].get("TrainingPlanArn"),
        "image": request["AlgorithmSpecification"].get("TrainingImage", ""),
        "role": request["RoleArn"],
        **inputs,
        "results": request["OutputDataConfig"]["S3OutputPath"],
        **(_policy_rows(policy, launch.prices) if policy else {}),
        "time limit": format_duration(seconds) + (_time_limit_note(policy, seconds) if policy else ""),
        "price": price,
        "at most": _most(most, policy),
    }


def _policy_rows(policy: RunPolicy, prices: Mapping[str, float]) -> dict[str, str]:
    if not policy.times:
        return {"notify": ", ".join(policy.notify)}
    reasons = ", ".join(policy.when) or "nothing"
    return {
        "relaunch": f"after {reasons}; up to {policy.times} in a row without a new checkpoint",
        "fallback": "; then ".join(_fallback(choice, prices) for choice in policy.choices[1:]),
        "notify": ", ".join(policy.notify),
    }


def _fallback(choice: Choice, prices: Mapping[str, float]) -> str:
    text, price = describe_instances(choice.request), dearest_price(choice, prices)
    if "TrainingPlanArn" in choice.request["ResourceConfig"]:
        return f"{text}, under the training plan"
    if choice.request.get("EnableManagedSpotTraining"):
        return text + (f", under ${price:,.2f} an hour" if price else "")
    return f"{text}, on demand" + (f" at ${price:,.2f} an hour" if price else "")


def _time_limit_note(policy: RunPolicy, seconds: int) -> str:
    if seconds < max_runtime(policy.choices[0]):
        return ", which is what the budget buys"
    if runtime_is_per_job(policy):
        return " for each job"
    return " for all jobs together" if policy.times else ""


def _most(dollars: float | None, policy: RunPolicy | None) -> str:
    if dollars is None:
        return "not known"
    text = f"${dollars:,.2f} for the whole run's instance time; storage, logs and traffic come on top"
    if policy and runtime_is_per_job(policy) and not policy.budget:
        return f"{text}. That is {MAX_JOBS} jobs; `budget` sets a lower limit"
    return text
