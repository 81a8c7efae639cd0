"""Seeing a file open before its writer dies."""

import os

import pytest

from orchestrator.node.model.watch import FolderWatch
from tests.support.hosts import wait_for


@pytest.fixture
def watch(node):
    yield (watch := FolderWatch(node.model))
    watch.stop()


def test_a_writer_that_dies_with_no_signal_from_the_agent_was_seen(node, watch):
    watch.start()
    writer = node.begin_writing("best.onnx")
    wait_for(lambda: watch.was_open("best.onnx"))
    writer.kill()
    watch.poll()
    assert watch.was_open("best.onnx")
    watch.start()
    assert not watch.was_open("best.onnx")


def test_a_writer_that_finished_and_exited_between_two_polls_is_not_taken_for_killed(node, watch):
    writer = node.begin_writing("best.onnx")
    watch.poll()
    writer.finish()
    writer.kill()
    os.utime(node.model / "best.onnx", (2**32, 2**32))  # file times are coarser than this test is long
    watch.poll()
    assert not watch.was_open("best.onnx")
