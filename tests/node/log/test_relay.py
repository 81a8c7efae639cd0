"""Passing a program's pipes on to the log."""

import os

from orchestrator.node.log import relay as relay_module
from orchestrator.node.log.console import Console
from orchestrator.node.log.relay import OutputRelay
from tests.support.hosts import wait_for


def test_the_tail_has_lines_that_still_wait_and_no_part_of_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.node.log.lines.SETTLES_AFTER", 3600)
    reading, writing = os.pipe()
    with open(tmp_path / "log", "wb") as file:
        console = Console("run", file.fileno())
        relay = OutputRelay(console, "rank 0", [reading])
        console.hide(["hunter22"])
        os.write(writing, b"x" * 1995 + b"hun\x1b[1mter22 and more\n\r50%ValueError: no\nhunt")
        wait_for(lambda: relay.tail(0))
        assert relay.tail(0) == ["x" * 1995 + "*** a", "50%ValueError: no"]
        os.close(writing)
        assert relay.tail(60)[1:] == ["50%ValueError: no", "***"]
        console.flush()


def test_a_line_that_waits_is_passed_on_while_the_other_pipe_is_busy(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.node.log.lines.SETTLES_AFTER", 0.01)
    monkeypatch.setattr(relay_module, "SETTLES_AFTER", 3600)
    (out, to_out), (err, to_err) = os.pipe(), os.pipe()
    with open(log := tmp_path / "log", "wb") as file:
        console = Console("run", file.fileno())
        relay = OutputRelay(console, "rank 0", [out, err])
        os.write(to_err, b"\r100%\n")
        wait_for(lambda: os.write(to_out, b"busy\n") and "100%" in log.read_text())
        os.close(to_out)
        os.close(to_err)
        relay.finish()
        console.flush()
    assert log.read_text().count("[rank 0] 100%\n") == 1


def test_lines_that_trickle_are_gathered_until_they_are_wanted(tmp_path, monkeypatch):
    monkeypatch.setattr(relay_module, "_GATHER", 3600)
    reading, writing = os.pipe()
    with open(log := tmp_path / "log", "wb") as file:
        console = Console("run", file.fileno())
        relay = OutputRelay(console, "rank 0", [reading])
        os.write(writing, b"first\n")
        wait_for(log.read_text)
        os.set_blocking(writing, False)
        burst = (b"x" * 99 + b"\n") * 2000 + b"last\n"
        assert os.write(writing, burst) == len(burst)
        assert log.read_text() == "[rank 0] first\n"
        os.close(writing)
        assert relay.tail(60)[-1] == "last"
        console.flush()
    assert len(log.read_text().splitlines()) == 2002
