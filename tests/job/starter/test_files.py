import json
from pathlib import Path

import pytest

from orchestrator.contract.commands import fill
from orchestrator.contract.errors import UsageError
from orchestrator.job.starter import starter_warnings, write_starter
from tests.support.command import orchestrator
from tests.support.jobs import submission_of, write_files


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def test_an_empty_folder_gets_a_script_a_job_and_its_schema():
    assert sorted(map(str, write_starter(Path("job.yaml"), None)[0])) == [
        "job.yaml",
        "orchestrator.schema.json",
        "train.py",
    ]
    first_line = Path("job.yaml").read_text().splitlines()[0]
    schema = Path(first_line.removeprefix("# yaml-language-server: $schema="))
    assert json.loads(schema.read_text())["required"] == ["name", "train"]
    plan = submission_of(Path("job.yaml")).plan
    assert (plan.train, plan.checkpoint_sync) == (["train.py", "${hyperparameters}"], "agent")


@pytest.mark.parametrize(
    ("script", "on_node"),
    [("fit.py", "fit.py"), ("a b/é #: ${x}'s.py", "a b/é #: ${x}'s.py"), ("../away/fit.py", "fit.py"), ("go", "./go")],
)
def test_the_users_script_is_what_runs(script, on_node):
    write_files(Path(), {script: "#!/usr/bin/env python3"})
    Path(script).chmod(0o755)
    write_starter(Path("job.yaml"), Path(script))
    assert fill(submission_of(Path("job.yaml")).plan.train, {"hyperparameters": []}) == [on_node]


@pytest.mark.parametrize(
    ("script", "text", "mode", "runner"),
    [("go", "#!/usr/bin/env python3", 0o644, "python"), ("go", "#!/bin/sh", 0o644, "sh"), ("a.sh", "", 0o755, "bash")],
)
def test_a_script_that_cannot_start_by_itself_gets_its_interpreter(script, text, mode, runner):
    write_files(Path(), {script: text})
    Path(script).chmod(mode)
    write_starter(Path("job.yaml"), Path(script))
    assert submission_of(Path("job.yaml")).plan.train[:2] == [runner, f"./{script}"]
    assert starter_warnings(Path("job.yaml")) == []


@pytest.mark.parametrize(("mode", "starts"), [(0o755, "job.yaml:"), (0o644, "train: ")])
def test_init_says_what_submit_would_of_the_script(mode, starts):
    write_files(Path(), {"run.sh": "#!/bin/bash\r\n"})
    Path("run.sh").chmod(mode)
    [line] = orchestrator("init", "run.sh").stderr.replace("\n", " ").split("warning: ")[1:]
    assert line.startswith(starts) and "CRLF" in line


def test_nothing_of_the_users_is_replaced():
    write_files(Path(), {"train.py": "mine", "requirements.txt": "numpy"})
    write_starter(Path("job.yaml"), None)
    assert Path("train.py").read_text() == "mine"
    assert submission_of(Path("job.yaml")).plan.requirements == "requirements.txt"
    with pytest.raises(UsageError, match="exists already"):
        write_starter(Path("job.yaml"), None)
    with pytest.raises(UsageError, match=r"there is no file missing\.py"):
        write_starter(Path("other.yaml"), Path("missing.py"))
