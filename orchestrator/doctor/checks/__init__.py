"""Turns the facts of the doctor's job into its table; start at `_CHECKS`. No I/O and no clock.

A check says `differed` only on evidence of its own, so that one difference marks one row.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.doctor.checks import checkpoints, job, logs, nodes
from orchestrator.doctor.checks.outcome import CheckOutcome, CheckResult
from orchestrator.doctor.facts import Facts
from orchestrator.doctor.privacy import hide_shapes

_CHECKS: dict[str, Callable[[Facts], CheckOutcome]] = {
    "job": job.completes,
    "price": job.price,
    "quota": job.quota,
    "image": nodes.image,
    "contract files": nodes.contract_files,
    "variables": nodes.variables,
    "host": nodes.host,
    "disks": nodes.disks,
    "peer link": nodes.peer_link,
    "all-reduce": nodes.all_reduce,
    "hang watch": nodes.hang_watch,
    "logs": logs.complete,
    "log order": logs.order,
    "long lines": logs.long_lines,
    "log delay": logs.delay,
    "metrics": logs.metrics,
    "restart": checkpoints.restart,
    "checkpoint in S3": checkpoints.in_s3,
    "sync uploads": checkpoints.sync_uploads,
    "sync markers": checkpoints.sync_markers,
    "sync deletes": checkpoints.sync_deletes,
    "sync ignores": checkpoints.sync_ignores,
    "sync of links": checkpoints.sync_links,
    "model archive": job.model,
    "artifacts": job.artifacts,
    "output archive": job.output,
    "GPUs": nodes.gpus,
    "NCCL": nodes.nccl,
    "EFA": nodes.efa,
}


@dataclass(frozen=True)
class CheckupRow:
    """The result of one check."""

    subject: str
    result: CheckResult
    detail: str


@dataclass(frozen=True)
class Checkup:
    """What the doctor's job showed. It holds no detail of the account."""

    name: str
    region: str
    instance: str
    rows: list[CheckupRow]

    @property
    def passed(self) -> bool:
        return all(row.result != "differed" for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}


def judge(facts: Facts) -> Checkup:
    outcomes = {subject: check(facts) for subject, check in _CHECKS.items()}
    rows = [CheckupRow(subject, result, hide_shapes(detail)) for subject, (result, detail) in outcomes.items()]
    return Checkup(facts.request["TrainingJobName"], facts.region, facts.instance, rows)
