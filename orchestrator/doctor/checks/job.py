"""Checks of the job as a whole: what AWS says before it, how it ends, and what it leaves."""

from itertools import pairwise

from orchestrator.contract.durations import format_duration
from orchestrator.doctor.checks.outcome import NOT_REACHED, CheckOutcome, held_unless
from orchestrator.doctor.facts import NODES, Facts
from orchestrator.doctor.source import script


def completes(facts: Facts) -> CheckOutcome:
    job, error = facts.description, facts.errors.get("job")
    if not job:
        return "differed", facts.quote(error or "it did not start")
    phases = ", ".join(f"{one.name} {format_duration(then.start - one.start)}" for one, then in pairwise(job.phases))
    if job.state == "completed":
        return "held", f"completed; {phases}"
    if verdict := facts.verdict:
        reason = f"failed: [{verdict.cause}] {facts.quote(verdict.summary)}"
    elif error:
        last = f" (last seen {job.phases[-1].name}: {facts.quote(job.phases[-1].message)})" if job.phases else ""
        reason = facts.quote(error) + last.replace(": )", ")")
    else:
        reason = f"stopped by {'its time limit' if job.stop_reason == 'max_runtime' else 'someone else'}"
    return "differed", "; ".join(filter(None, [reason, phases]))


def price(facts: Facts) -> CheckOutcome:
    if not facts.review:
        return "not checked", "the checks before the job refused it"
    if facts.review.dollars_per_hour is not None:
        return "held", f"the Pricing API gives ${facts.review.dollars_per_hour:,.2f} an hour for both nodes"
    if warning := facts.review.by_code.get("price-unread"):
        return "not checked", facts.quote(warning)
    if facts.region.startswith(("us-gov-", "cn-")):
        return "not checked", "no price in dollars can be had for this region"
    return "differed", f"no training price for {facts.instance} was found in the Pricing API's answer"


def quota(facts: Facts) -> CheckOutcome:
    if not facts.review:
        return "not checked", "the checks before the job refused it"
    if warning := facts.review.by_code.get("quota-missing"):
        return "differed", facts.quote(warning)
    if warning := facts.review.by_code.get("quota-unread"):
        return "not checked", facts.quote(warning)
    return "held", f"Service Quotas lists {facts.instance} under the expected name"


def model(facts: Facts) -> CheckOutcome:
    if not facts.completed:
        return NOT_REACHED
    if error := facts.errors.get("download"):
        return "differed", f"it could not be downloaded: {facts.quote(error)}"
    differences = (fault for node in NODES if (fault := _fault_in_model(facts, f"{node}.bin")))
    return held_unless(differences, "has the files of both nodes, intact")


def artifacts(facts: Facts) -> CheckOutcome:
    if (verdict := facts.verdict) and verdict.cause == "artifact-missing":
        return "differed", facts.quote(verdict.summary)
    if not facts.completed or not any(name.startswith("model/") for name in facts.files):
        return "not checked", "there is no model to look in"
    fault = _fault_in_model(facts, script.ARTIFACT)
    return held_unless(filter(None, [fault]), "what `finalize` made is in the model")


def output(facts: Facts) -> CheckOutcome:
    if not facts.completed:
        return NOT_REACHED
    if "download" in facts.errors:
        return "not checked", "the download failed"
    missing = (node for node in NODES if f"output/{node}/{script.RECORD_FILE}" not in facts.files)
    return held_unless((f"the files of {node} are missing" for node in missing), "has a folder for each node")


def _fault_in_model(facts: Facts, name: str) -> str | None:
    contents = facts.files.get(f"model/{name}")
    if contents is None:
        return f"{name} is missing"
    return None if contents == script.contents_of(name) else f"{name} is not what was written"
