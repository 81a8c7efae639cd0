"""A script that calls a launcher is noticed before the job starts."""

import pytest

from orchestrator import load_job
from orchestrator.job.starter import write_starter
from tests.support.jobs import submission_of, write_files, write_job

HEAD = "name: parts\nsource: src\ninstance: ml.g5.12xlarge\nnodes: 2\ntrain: bash run.sh\n"
ALL_NODES = "torchrun --nnodes $SM_HOST_COUNT \\\n  train.py"


def warnings(folder, script, *overrides):
    write_files(folder, {"src/run.sh": script})
    return submission_of(write_job(folder, head=HEAD), *overrides).warnings


@pytest.mark.parametrize(
    ("script", "launcher"),
    [
        ("#!/bin/bash\nset -e\ntorchrun --standalone train.py\n", "torchrun"),
        ("CUDA_VISIBLE_DEVICES=0,1 \\\n  accelerate launch train.py | tee log", "accelerate launch"),
        ("cd src && exec python3 -u -m torch.distributed.run train.py", "torch.distributed.run"),
        ("if true; then /opt/conda/bin/deepspeed train.py; fi", "deepspeed"),
        ('LAUNCHER="torchrun --nproc_per_node 8"\n$LAUNCHER train.py', "torchrun"),
    ],
)
def test_a_launcher_in_a_script_is_warned_of_unless_the_job_expects_it(tmp_path, script, launcher):
    (warning,) = warnings(tmp_path, script)
    assert warning.startswith(f"train calls {launcher},")
    assert "add `launcher: script`" in warning
    assert warnings(tmp_path, script, "launcher=script") == []


@pytest.mark.parametrize(
    "script",
    [
        "# torchrun --nproc_per_node 8 train.py\npython train.py",
        "python train.py --deepspeed ds.json --strategy deepspeed",
        "pip install deepspeed\necho run with torchrun\npython deepspeed.py",
        "accelerate config default; python train.py",
        "python train.py --launcher mpirun\nfabric consolidate x\npython srun.py",
    ],
)
def test_a_launchers_name_alone_is_no_call(tmp_path, script):
    assert warnings(tmp_path, script) == []


def test_once_per_node_is_right_only_for_a_launcher_that_spans_the_nodes(tmp_path):
    assert warnings(tmp_path, ALL_NODES, "procs_per_node=1") == []
    assert warnings(tmp_path, "torchrun train.py", "procs_per_node=1", "nodes=1") == []
    assert "a model of its own" in warnings(tmp_path, "torchrun --nnodes=1 train.py", "procs_per_node=1")[0]


@pytest.mark.parametrize("train", ["deepspeed train.py", "bash -c 'cd . && torchrun train.py'", "uv run torchrun x.py"])
def test_a_launcher_in_the_command_itself(tmp_path, train):
    assert len(warnings(tmp_path, "", f"train={train}")) == 1


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("mpirun -np 8 python train.py", "mpirun"),
        ("/opt/amazon/openmpi/bin/mpiexec -n 8 python train.py", "mpiexec"),
        ("horovodrun -np 8 python train.py", "horovodrun"),
        ("fabric run train.py --devices 4", "fabric run"),
        ("uv run lightning run model train.py", "lightning run"),
        ("srun python train.py", "srun"),
    ],
)
def test_other_launchers_are_to_be_dropped(tmp_path, command, launcher):
    for (warning,) in (warnings(tmp_path, command), warnings(tmp_path, "", f"train={command}")):
        assert f"; drop {launcher} and its options" in warning
    assert warnings(tmp_path, command, "procs_per_node=1", "nodes=1") == []


@pytest.mark.parametrize(("script", "launcher"), [(ALL_NODES, "script"), ("python train.py", "torchrun")])
def test_init_writes_the_key_for_such_a_script(tmp_path, script, launcher):
    write_files(tmp_path, {"run.sh": script})
    write_starter(tmp_path / "job.yaml", tmp_path / "run.sh")
    assert load_job(tmp_path / "job.yaml").train[:2] == ["bash", "./run.sh"]  # as it is not executable
    assert submission_of(tmp_path / "job.yaml").plan.launcher == load_job(tmp_path / "job.yaml").launcher == launcher
