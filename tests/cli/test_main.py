import os
import subprocess
import sys

import pytest

from orchestrator.cli.output import Output
from orchestrator.contract.verdict import Verdict
from tests.support.command import COMMAND, orchestrator, write_job
from tests.support.scripted import scripted_run


def imported_by(*arguments):
    result = orchestrator(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    return result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_names_the_verbs_and_imports_nothing_heavy():
    text, modules = imported_by("--help")
    assert {"submit", "status", "list", "logs", "stop", "download", "resume", "drill"} <= set(text.split())
    assert "typer" in modules and not modules & {"boto3", "botocore", "yaml", "orchestrator.job.spec.model"}


def test_a_local_run_is_found_without_boto3(tmp_path):
    scripted_run(tmp_path, "", "here", nodes=1).wait()
    text, modules = imported_by("status", "here")
    assert "completed" in text and not modules & {"boto3", "botocore"}


def test_the_package_imports_nothing_eagerly():
    code = "import orchestrator, sys; print([name for name in sys.modules if name.startswith('orchestrator.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["submit", "missing.yaml", "--json"], 2, "missing.yaml"),
        (["submit", "job.yaml", "--on", "mars"], 2, "mars"),
        (["submit", "job.yaml", "--on", "local", "--stage-only"], 2, "--dry-run"),
        (["drill", "job.yaml", "--fault", "flood"], 2, "kill-rank"),
        (["status", "../runs"], 102, "not the name of a run"),
        (["logs", "nothing"], 102, "no run named nothing"),
    ],
)
def test_a_mistake_gets_a_message_and_its_exit_code(tmp_path, arguments, exit_code, message):
    write_job(tmp_path, "")
    result = orchestrator(*arguments, exits=exit_code, cwd=tmp_path)
    assert message in result.stderr and not result.stdout


def test_a_home_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    job = write_job(tmp_path, "")
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(job))
    assert str(job) in orchestrator("submit", job, "--on", "local", exits=1).stderr


def test_a_reader_that_leaves_early_causes_no_noise(tmp_path):
    scripted_run(tmp_path, "print('line\\n' * 50000)", "long", nodes=1).wait()
    with subprocess.Popen([*COMMAND, "logs", "long"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"algo-1 | line\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("terminal", [False, True])
def test_users_text_is_neither_markup_nor_control(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    Output().verdict(Verdict("x", "[/bold] :smile: \x1b]0;title\x07", evidence=["\x1b[2Jcleared"]))
    text = capsys.readouterr().out
    assert "[/bold] :smile:" in text and "title" not in text and "[2J" not in text
    assert ("\x1b[" in text) == terminal
