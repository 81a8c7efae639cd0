"""Checks of the restart, and of what takes checkpoints to S3."""

from collections.abc import Callable
from functools import wraps

from orchestrator.doctor.checks.outcome import NOT_REACHED, CheckOutcome, held_unless
from orchestrator.doctor.facts import Facts, ScriptRecord
from orchestrator.doctor.source import script

_NOTHING_UPLOADED: CheckOutcome = ("not checked", "the sync had uploaded nothing by then")


def restart(facts: Facts) -> CheckOutcome:
    if not (killed := next(iter(facts.records("killed")), None)):
        return NOT_REACHED
    began = [record for record in facts.records("began") if record["attempt"] == killed["attempt"] + 1]
    if not began:
        return ("differed", "no attempt followed the kill of a rank") if facts.verdict else NOT_REACHED
    saved = {str(one["rank"]): one["token"] for one in facts.records("saved") if one["attempt"] == killed["attempt"]}
    differences = (
        f"{record['node']} {'did not get the complete checkpoint' if record['tokens'] else 'began from nothing'}"
        for record in began
        if not saved.items() <= record["tokens"].items()
    )
    seconds = max(record["time"] for record in began) - killed["time"]
    return held_unless(differences, f"{seconds:.0f} s after a rank was killed, each had read the shards of all")


def in_s3(facts: Facts) -> CheckOutcome:
    saved = facts.records("saved")
    if not facts.completed or not saved:
        return NOT_REACHED
    if error := facts.errors.get("checkpoint"):
        return "differed", f"`download --checkpoint` failed: {facts.quote(error)}"
    differences = (
        f"the last shard of {one['node']} is not what was downloaded"
        for one in saved
        if one["attempt"] == saved[-1]["attempt"]
        and facts.files.get(f"checkpoint/step-{one['step']}/rank-{one['rank']}.pkl") != script.shard_of(one["token"])
    )
    sync = "sagemaker" if facts.sagemaker_syncs else "agent"
    return held_unless(differences, f"the last one came back complete, from both nodes, under `sync: {sync}`")


def _of_sagemakers_sync(check: Callable[[Facts, ScriptRecord], CheckOutcome]) -> Callable[[Facts], CheckOutcome]:
    """Run the check only if the job tried SageMaker's sync, and pass it the script's record of that."""

    @wraps(check)
    def guarded(facts: Facts) -> CheckOutcome:
        if not facts.sagemaker_syncs:
            return "not checked", "`sync: agent` does not use SageMaker's sync"
        if not facts.collected or not (records := facts.records("synced")):
            return NOT_REACHED
        if error := facts.errors.get("store"):
            return "not checked", f"S3 could not be read: {facts.quote(error)}"
        return check(facts, records[-1])

    return guarded


@_of_sagemakers_sync
def sync_uploads(facts: Facts, synced: ScriptRecord) -> CheckOutcome:
    if script.KEPT not in facts.stored:
        return "differed", "a new file never reached S3"
    if not _uploaded_in_time(facts, synced):
        return "differed", f"a new file took {facts.stored_at[script.KEPT] - synced['written']:.0f} s to reach S3"
    if facts.stored.get(script.REWRITTEN) != script.SECOND_TEXT.encode():
        return "differed", "S3 lacks the new contents of a file that was overwritten"
    seconds = max(0, facts.stored_at[script.KEPT] - synced["written"])
    return "held", f"a small file was in S3 after {seconds:.0f} s, and an overwritten one was uploaded again"


@_of_sagemakers_sync
def sync_markers(facts: Facts, synced: ScriptRecord) -> CheckOutcome:
    if not _uploaded_in_time(facts, synced):
        return _NOTHING_UPLOADED
    if synced["marked_after"] is None:
        return "differed", f"no `.sagemaker-uploaded` came within {script.SYNC_TIMEOUT} s"
    if synced["renewed_after"] is None:
        return "differed", f"that of an overwritten file was not renewed within {script.SYNC_TIMEOUT} s"
    return "held", (
        f"came after {synced['marked_after']} s, and {synced['renewed_after']} s after an overwrite; "
        f"that of a deleted file {'stays' if synced['marker_stays'] else 'goes'}"
    )


@_of_sagemakers_sync
def sync_deletes(facts: Facts, synced: ScriptRecord) -> CheckOutcome:
    if not _uploaded_in_time(facts, synced):
        return _NOTHING_UPLOADED
    if script.DELETED in facts.stored:
        return "differed", "a file that was deleted on the node is still in S3; the role may lack s3:DeleteObject"
    return "held", "a file that was deleted on the node is gone from S3"


@_of_sagemakers_sync
def sync_ignores(facts: Facts, synced: ScriptRecord) -> CheckOutcome:
    if script.IGNORED in facts.stored:
        return "differed", "a file named `*.sagemaker-ignore` was uploaded"
    return ("held", "`*.sagemaker-ignore` is skipped") if script.KEPT in facts.stored else _NOTHING_UPLOADED


@_of_sagemakers_sync
def sync_links(facts: Facts, synced: ScriptRecord) -> CheckOutcome:
    if script.KEPT not in facts.stored:
        return _NOTHING_UPLOADED
    if script.LINK not in facts.stored:
        return "observed", "a link is left out"
    is_copy = facts.stored[script.LINK] == facts.stored[script.KEPT]
    return (
        "observed",
        f"a link is uploaded {'as a copy of its file' if is_copy else 'without the contents of its file'}",
    )


def _uploaded_in_time(facts: Facts, synced: ScriptRecord) -> bool:
    """Return True if the untouched file was in S3 when the others were changed, so that they were there too."""
    return script.KEPT in facts.stored and facts.stored_at[script.KEPT] <= synced["changed"] + 1
