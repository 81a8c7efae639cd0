import gzip
import os
import subprocess

import psutil
import pytest

import orchestrator
from orchestrator.contract.errors import OrchestratorError
from tests.support.command import COMMAND, orchestrator_json
from tests.support.command import orchestrator as command
from tests.support.stories import Story

LOG = "époque 1\r\n[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\r\n"
VICTIM = "[rank0]: RuntimeError: Connection closed by peer [10.0.0.2]:1234\n"
SAVED = {
    "utf-8 with a mark": LOG.encode("utf-8-sig"),
    "latin-1": LOG.encode("latin-1"),
    "utf-16": LOG.encode("utf-16"),
    "utf-16 without a mark": LOG.encode("utf-16-le"),
    "big-endian utf-16": LOG.encode("utf-16-be"),
    "old line ends": LOG.replace("\n", "").encode(),
    "zeros from a torn write": b"start\n" + bytes(9000) + LOG.encode(),
    "gzip": gzip.compress(LOG.encode("utf-16")),
    "gzip in two members": gzip.compress(b"start\n") + gzip.compress(LOG.encode()),
    "gzip cut off": gzip.compress((LOG + "more\n").encode())[:-9],
    "one line of megabytes": b"=" * 5_000_000 + b" " + LOG.replace("\r\n", " ").encode() + b"=" * 5_000_000,
    "csv with a mark": f'timestamp,message\r\n1,"{LOG}"\r\n2,"left open'.encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(form, tmp_path):
    (tmp_path / "job.log").write_bytes(SAVED[form])
    verdict = orchestrator.diagnose(tmp_path / "job.log")
    assert (verdict.cause, verdict.ranks) == ("cuda-oom", [3])


def test_a_folder_is_one_job_less_its_code_and_models(tmp_path):
    (tmp_path / "algo-2").mkdir()
    (tmp_path / "algo-1.log").write_text(VICTIM)
    (tmp_path / "algo-2" / "stderr").write_text(LOG)
    (tmp_path / "a.py").write_text('print("uncorrectable ECC error")\n')
    (tmp_path / "a.pt").write_bytes(bytes(range(32)) * 200 + b"\nuncorrectable ECC error\n")
    os.mkfifo(tmp_path / "a.pipe")
    verdict = orchestrator_json("diagnose", tmp_path)
    assert verdict.keys() == {"cause", "ranks", "nodes", "summary", "evidence", "advice"}
    assert (verdict["cause"], verdict["ranks"], verdict["nodes"]) == ("cuda-oom", [3], ["algo-2"])


def test_what_is_not_text_is_not_called_healthy(tmp_path):
    (tmp_path / "logs.zip").write_bytes(bytes(range(256)) * 50)
    assert orchestrator.diagnose(tmp_path / "logs.zip").summary.endswith("is not text.")


def test_nothing_to_read_is_bad_usage(tmp_path):
    assert "no file or folder" in command("diagnose", tmp_path / "job.log", exits=2).stderr
    assert "holds no logs" in command("diagnose", tmp_path, exits=2).stderr


def test_stdin_is_streamed_and_shown_as_text():
    with subprocess.Popen([*COMMAND, "diagnose"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(160):
            process.stdin.write((b"step 1 | loss 0.5 | " * 10 + b"\n") * 5000)
        process.stdin.write(b"ValueError: [bold]x[/bold] \x1b]0;title\x07\n")
        process.stdin.flush()
        memory = psutil.Process(process.pid).memory_info().rss
        output, _ = process.communicate()
    assert output.startswith(b"[user-exception] ValueError: [bold]x[/bold]\n")
    assert memory < 120e6  # after a log of 160 MB


def test_a_failure_reason_explains_a_log_that_shows_only_victims():
    story = Story()
    story.print(5, VICTIM.strip())
    story.end(
        9, "failed", failure_reason="ClientError: Please use an instance type with more memory, or reduce the size"
    )
    assert story.run.diagnose().cause == "host-oom"


def test_a_failed_run_is_never_called_healthy():
    story = Story()
    story.print(5, "epoch 1 loss=0.5")
    story.end(9, "failed")
    assert story.run.diagnose().cause == "unknown"


def test_a_log_that_cannot_be_read_is_reported():
    def refuse(*_, **__):
        raise OrchestratorError("logs:GetLogEvents is denied")

    story = Story()
    story.logs = refuse
    with pytest.raises(OrchestratorError, match="GetLogEvents"):
        story.run.diagnose()
    story.end(9, "failed", failure_reason="CapacityError: Unable to provision requested ML compute capacity.")
    verdict = story.run.diagnose()
    assert (verdict.cause, "GetLogEvents" in verdict.evidence[-1]) == ("capacity", True)
