"""TensorBoard, W&B and MLflow, offline, each keep one run through a restart."""

import re

import pytest

from orchestrator import load_job, submit
from tests.support.command import write_job
from tests.support.hosts import wait_for

pytestmark = pytest.mark.heavy

SCRIPT = """
    import os, pathlib, time
    import mlflow, wandb
    from torch.utils.tensorboard import SummaryWriter

    progress = pathlib.Path(os.environ["ORCHESTRATOR_CHECKPOINT_DIR"], "step")
    start = int(progress.read_text()) if progress.exists() else 0
    writer = SummaryWriter(os.environ["TENSORBOARD_DIR"], purge_step=start)
    wandb.init(project="test")
    name = os.environ["MLFLOW_RUN_NAME"]
    earlier = mlflow.search_runs(filter_string=f"run_name = '{name}'", output_format="list")
    mlflow.start_run(earlier[0].info.run_id if earlier else None, run_name=name)
    for step in range(start, 4):
        writer.add_scalar("loss", 1 / (step + 1), step)
        wandb.log({"loss": 1 / (step + 1)}, step=step)
        mlflow.log_metric("loss", 1 / (step + 1), step)
        progress.write_text(str(step + 1))
        if step == 1:
            writer.flush()
            while not os.path.exists(os.environ["SEEN"]):
                time.sleep(0.1)
            os.kill(os.getpid(), 9)
    writer.close()
    wandb.finish()
    pathlib.Path(os.environ["SM_MODEL_DIR"], "model").touch()
"""


def steps_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return [event.step for event in events.Scalars("loss")] if events.Tags()["scalars"] else []


def test_each_has_one_run_with_every_step(tmp_path):
    env = {"TENSORBOARD_DIR": "${tensorboard_dir}", "SEEN": str(tmp_path / "seen"), "HOME": str(tmp_path)}
    env |= {"WANDB_RUN_ID": "${run}", "WANDB_RESUME": "allow", "WANDB_DIR": "${output_dir}", "WANDB_MODE": "offline"}
    env |= {"MLFLOW_TRACKING_URI": "file:${output_dir}/mlruns", "MLFLOW_RUN_NAME": "${run}"}
    env |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    run = submit(load_job(write_job(tmp_path, SCRIPT, env=env, tensorboard=True)), on="local", name="tracked")
    synced = tmp_path / run.describe().tensorboard_location
    wait_for(lambda: run.describe().ended or (synced.exists() and steps_in(synced) == [0, 1]))  # while it runs
    (tmp_path / "seen").touch()
    status = run.wait()
    assert (status.state, status.attempts, status.warnings) == ("completed", 2, []), [one.text for one in run.logs()]

    run.download(tmp_path / "results")
    output = tmp_path / "results/output/algo-1"
    assert steps_in(tmp_path / "results/tensorboard") == [0, 1, 2, 3]
    assert [path.name for path in output.glob("wandb/offline-run-*/*.wandb")] == ["run-tracked.wandb"] * 2
    [history] = output.glob("mlruns/*/*/metrics/loss")
    assert re.findall(r"(?m) (\d+)$", history.read_text()) == ["0", "1", "2", "3"]
    assert status.to_dict()["tensorboard"] == str(synced)
