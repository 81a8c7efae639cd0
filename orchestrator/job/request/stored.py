"""The format of `job.json`: the resolved job, staged beside the plan so that a run resumes without its files."""

import json
from dataclasses import asdict, fields

from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import JOB_FILE
from orchestrator.job.request.git import Commit
from orchestrator.job.request.submission import Target
from orchestrator.job.spec.document import Quoted
from orchestrator.job.spec.model import Job, as_tree
from orchestrator.job.spec.overrides import Tree

STORED_VERSION = 1


def store_job(job: Job, target: Target, commit: Commit | None) -> bytes:
    record = {
        "version": STORED_VERSION,
        "job": {key: value for key, value in as_tree(job).items() if key != "local"},
        "quoted": [name for name, value in job.hyperparameters.items() if isinstance(value, Quoted)],
        "target": asdict(target),
        "commit": commit and asdict(commit),
    }
    return json.dumps(record, indent=1, default=str).encode() + b"\n"


def read_stored_job(data: bytes) -> tuple[Tree, Target, Commit | None]:
    try:
        record = json.loads(data)
        if record["version"] > STORED_VERSION:
            raise OrchestratorError("this run was submitted by a newer release; upgrade orchestrator to resume it")
        tree = {key: value for key, value in record["job"].items() if key in Job.model_fields}
        for name in record["quoted"]:
            tree["hyperparameters"][name] = Quoted(tree["hyperparameters"][name])
        known = {field.name for field in fields(Target)}
        target = Target(**{name: value for name, value in record["target"].items() if name in known})
        commit = record.get("commit")
        return tree, target, commit and Commit(commit["hash"], commit["is_dirty"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OrchestratorError(f"the run's {JOB_FILE} is damaged ({error}); submit its job file again") from error
