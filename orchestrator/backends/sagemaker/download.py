"""A training job's model and output, from S3."""

import gzip
import tarfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.aws.clients import Aws
from orchestrator.aws.s3 import OnBytes, as_folder, list_objects, open_object
from orchestrator.backends.archives import Unpacked, unpacking
from orchestrator.backends.base import FINAL_STATES
from orchestrator.backends.sagemaker.description import summarise
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.loglines import plain_text
from orchestrator.contract.names import name_some
from orchestrator.contract.progress import Progress
from orchestrator.job.request.submission import checkpoint_prefix


def download(aws: Aws, job: dict[str, Any], folder: Path, progress: Progress) -> list[str]:
    name, state = job["TrainingJobName"], summarise(job).state
    if state not in FINAL_STATES:
        raise OrchestratorError(
            f"{name} is still {state}, and SageMaker uploads its model only when it ends; "
            f"wait with `orchestrator logs {name} -f`, or fetch its newest checkpoint with --checkpoint"
        )
    notes = []
    for part, uri in _locations(job).items():
        try:
            with unpacking(folder / part) as unpacked:
                fetch = _fetch_archive if uri.endswith(".tar.gz") else _fetch_files
                fetch(aws, uri, unpacked, partial(progress, f"Downloading {part}"))
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
            raise OrchestratorError(
                f"{uri} is damaged ({plain_text(str(error))}), so nothing of it was kept; "
                "fetch it with `aws s3 cp` to save what can be saved"
            ) from error
        except OSError as error:
            raise OrchestratorError(f"{folder / part} cannot be written ({error}); choose another folder") from error
        if unpacked.skipped:
            names = name_some(repr(skipped[:80]) for skipped in unpacked.skipped)
            notes.append(f"left out of {part}/, for leading outside it, clashing or not being a file: {names}")
        if part == "model" and not unpacked.files:
            notes.append(_why_no_model(job, state, uri))
    return notes


def _locations(job: dict[str, Any]) -> dict[str, str]:
    config = job.get("OutputDataConfig", {})
    suffix = "" if config.get("CompressionType") == "NONE" else ".tar.gz"
    usual = f"{as_folder(config.get('S3OutputPath', ''))}{job['TrainingJobName']}/output/model{suffix}"
    model = job.get("ModelArtifacts", {}).get("S3ModelArtifacts") or usual
    beside = model.rstrip("/").rpartition("/")[0]
    locations = {"model": model, "output": f"{beside}/output{'.tar.gz' if model.endswith('.tar.gz') else ''}"}
    # A raw field may name a prefix that many runs share.
    tensorboard = job.get("TensorBoardOutputConfig", {}).get("S3OutputPath", "")
    is_own = tensorboard.startswith(as_folder(config.get("S3OutputPath", ""))) and tensorboard.endswith("/tensorboard")
    return locations | ({"tensorboard": tensorboard} if is_own else {})


def _fetch_archive(aws: Aws, uri: str, unpacked: Unpacked, on_bytes: OnBytes) -> None:
    if stream := open_object(aws, uri, on_bytes):
        with stream:
            unpacked.add_archive(stream)


def _fetch_files(aws: Aws, uri: str, unpacked: Unpacked, on_bytes: OnBytes) -> None:
    files = [stored for stored in list_objects(aws, as_folder(uri)) if stored.name and not stored.name.endswith("/")]
    total, before = sum(stored.size for stored in files), 0

    def on_read(done: int, size: int) -> None:
        on_bytes(before + done, total)

    for stored in files:
        if stream := open_object(aws, as_folder(uri) + stored.name, on_read):
            with stream:
                unpacked.add_file(stored.name, stream)
        before += stored.size


def _why_no_model(job: dict[str, Any], state: str, uri: str) -> str:
    why = {
        "completed": "the job saved nothing in SM_MODEL_DIR (/opt/ml/model) or it was deleted since; "
        "save it there, or list it under `artifacts`",
        "failed": f"the job failed before it saved one; see `orchestrator status {job['TrainingJobName']}`",
        "stopped": "the job was stopped before it saved one",
    }[state]
    checkpoints = checkpoint_prefix(job)
    command = f"orchestrator download {job['TrainingJobName']} DIR --checkpoint"
    hint = f". Any checkpoints are at {checkpoints}, and `{command}` fetches the newest" if checkpoints else ""
    return f"there is no model at {uri}: {why}{hint}"
