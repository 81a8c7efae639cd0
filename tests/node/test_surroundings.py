"""What an image, its libraries and a user's files do to a job. Real agents on loopback run ranks that need no torch."""

import contextlib
import os
import sys
import textwrap

import pytest

from orchestrator.node.failure import JobFailure
from orchestrator.node.system import hardware
from orchestrator.node.system.programs import check_shebang
from tests.support.interruptions import TORCHLESS
from tests.support.loopback import REPOSITORY, run_job

# As libfabric behaves on a kernel before 5.13. Of its messages, only the deciding lines and the length are kept.
LIBFABRIC = """
import os, sys

def is_on(name):
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on")

def abort(reason):
    print(reason, *["and so on"] * 15, sep="\\n", file=sys.stderr)
    os.abort()

def start():
    if not is_on("FI_EFA_FORK_SAFE"):
        os.register_at_fork(before=lambda: abort("As a result, the Libfabric EFA provider is operating in"))
    elif is_on("FI_EFA_USE_HUGE_PAGE"):
        abort("The usage of huge page is incompatible with rdma-core's fork support.")
"""
FORKS = """
import os, libfabric

def load_data(depth):
    load_data(depth - 1) if depth else os.fork() or os._exit(0)

libfabric.start()
load_data(80)
"""


@pytest.fixture
def run(tmp_path):
    def run(files, train="train.py", env=None, **plan):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(textwrap.dedent(text).encode())
            (tmp_path / name).chmod(0o755)
        variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), TORCHLESS["PYTHONPATH"], str(REPOSITORY)])}
        outcome = run_job(
            sys.executable, tmp_path, [train], nodes=1, procs=1, time_limit=60, env=variables | (env or {}), **plan
        )
        outcome.show()
        return outcome

    return run


def test_every_step_may_fork_under_efa(run):
    steps = {"prepare": ["train.py"], "finalize": ["train.py"]}
    assert run({"libfabric.py": LIBFABRIC, "train.py": FORKS}, **steps).completed


def test_a_fork_without_fork_support_has_its_own_cause(run):
    verdict = run({"libfabric.py": LIBFABRIC, "train.py": FORKS}, env={"FI_EFA_FORK_SAFE": "0"}).verdict
    assert (verdict.cause, verdict.ranks) == ("efa-fork", [0])
    assert "FI_EFA_FORK_SAFE=1" in verdict.advice


@pytest.mark.parametrize(
    ("name", "value", "is_added"),
    [
        ("FI_EFA_USE_HUGE_PAGE", "1", False),
        ("FI_EFA_USE_HUGE_PAGE", "True", False),
        ("FI_EFA_USE_HUGE_PAGE", "off", True),
        ("RDMAV_HUGEPAGES_SAFE", "0", False),
        ("FI_EFA_FORK_SAFE", "0", False),
    ],
)
def test_fork_support_gives_way_to_a_variable_and_to_nccls_own_file(tmp_path, name, value, is_added):
    expected = {"FI_EFA_FORK_SAFE": "1"} if is_added else {}
    variables = {"NCCL_CONF_FILE": "nccl.conf"}
    assert hardware.efa_defaults(variables | {name: value}, tmp_path) == expected
    (tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=INFO\n{name}={value}\n")
    assert hardware.efa_defaults(variables, tmp_path) == expected


@pytest.mark.heavy
def test_fork_support_gives_way_to_a_script_that_asks_for_huge_pages(run):
    script = """
        import os, libfabric, torch.distributed as dist
        os.environ["FI_EFA_USE_HUGE_PAGE"] = "1"
        dist.init_process_group("gloo")
        libfabric.start()
    """
    assert run({"libfabric.py": LIBFABRIC, "train.py": script}, env={"PYTHONPATH": str(REPOSITORY)}).completed


def test_nccls_notes_hide_no_error_and_stay_in_the_log(run):
    script = """
        import os
        print("CUDA out of memory. Tried to allocate 2 GiB")
        for line in range(200):
            print("[2026-01-02 03:04:05] " * (line % 2) + "algo-1:71:93 [0] NCCL INFO comm 0x5 rank 0 - Abort COMPLETE")
        os._exit(1)
    """
    outcome = run({"train.py": script})
    assert (outcome.verdict.cause, outcome.log.count("NCCL INFO")) == ("cuda-oom", 200)


def test_a_variable_of_the_image_does_not_stand_in_for_a_secret(run):
    boto3 = """
        class client:
            def __init__(self, service, region_name): pass
            def get_parameter(self, Name, WithDecryption): return {"Parameter": {"Value": "stored"}}
    """
    script = "import os; print('backwards:', *(os.environ[name][::-1] for name in ('TOKEN', 'KEY', 'EMPTY')), 'end')"
    env = {"TOKEN": "placeholder", "KEY": "passed", "EMPTY": "", "ORCHESTRATOR_PASSED_SECRETS": "KEY,EMPTY"}
    secrets = dict.fromkeys(["TOKEN", "KEY", "EMPTY"], "ssm:/name")
    assert "backwards: derots dessap  end" in run({"boto3.py": boto3, "train.py": script}, env=env, secrets=secrets).log


@pytest.mark.parametrize("plan", [{"train": "./run.sh"}, {"prepare": ["./run.sh"]}])
def test_windows_line_endings_are_named(run, plan):
    verdict = run({"run.sh": "#!/usr/bin/env bash\r\necho hello\r\n", "train.py": ""}, **plan).verdict
    assert verdict.cause == "launch-failed"
    assert verdict.summary == "algo-1: ./run.sh cannot start, as its #! line has Windows line endings"
    assert "Unix line endings" in verdict.advice


def test_a_python_script_trains_whatever_its_line_endings(run):
    assert run({"run": "#!/usr/bin/env python3\r\nprint(1)\r\n"}, train="./run").completed


@pytest.mark.parametrize(
    ("line", "starts"),
    [
        ("#!/bin/sh\r", False),
        ("#! /bin/bash -e\r", False),
        ("#!/usr/bin/env bash\r", False),
        ("#!/usr/bin/env -S bash\r", True),
        ("#!/usr/bin/perl -w\r", True),
        ("#!/bin/sh", True),
    ],
)
def test_only_a_first_line_that_cannot_work_is_refused(tmp_path, line, starts):
    (tmp_path / "run").write_bytes(f"{line}\ntrue\r\n".encode())
    with contextlib.nullcontext() if starts else pytest.raises(JobFailure):
        check_shebang(str(tmp_path / "run"), "run", "algo-1")


def test_efa_is_said_to_be_available_as_nccl_may_not_use_it(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_efa", lambda: True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (tmp_path / "libnccl-net.so").touch()
    assert hardware.describe_efa().startswith("EFA available")


def test_a_small_disk_under_the_code_gets_a_warning(cluster):
    job = cluster(1)
    job.leader.run("mkdir /opt/ml/code; mount -t tmpfs -o size=1m tmpfs /opt/ml/code; touch /opt/ml/code/train.py")
    job.code = "/opt/ml/code"
    path = os.pathsep.join([TORCHLESS["PYTHONPATH"], str(REPOSITORY)])
    warning = job.start("train.py", env={"PYTHONPATH": path}).completes().events("warning")[0].data["verdict"]
    assert (warning["cause"], warning["summary"]) == ("disk-full", "algo-1: only 1 MB are free in /opt/ml/code")
