"""What `status` says of a run's checkpoint."""

import re
from dataclasses import replace

import pytest

from orchestrator.cli.output import Output
from orchestrator.cli.summary import show_status
from tests.support.stories import START, Story

STORE = "s3://acme/saved/"


@pytest.fixture
def story():
    """step-1 is in S3, and step-2 only on the nodes."""
    story = Story()
    story.description = replace(story.description, checkpoint_location=STORE)
    story.phases(started=0, training=10)
    story.leader(100, "checkpoint", name="step-1", bytes=2_000_000, commit=1)
    story.leader(200, "checkpoint", name="step-2", bytes=2_000_000, commit=2)
    story.leader(210, "uploaded", name="step-1", commit=1)
    return story


def newest(story):
    checkpoint = story.run.status().checkpoint
    return checkpoint.name, checkpoint.saved - START, checkpoint.uploaded


def shown(story, capsys):
    show_status(Output(), story.run.status())
    return re.sub(r"saved \w+ ago", "saved AGE ago", capsys.readouterr().out)


def test_a_checkpoint_is_on_the_nodes_until_it_is_uploaded(story, capsys):
    both = {"bytes": 2_000_000, "location": STORE}
    older = {**both, "name": "step-1", "saved": START + 100, "commit": 1, "uploaded": True, "last_uploaded": None}
    newer = {**both, "name": "step-2", "saved": START + 200, "commit": 2, "uploaded": False, "last_uploaded": older}
    assert story.run.status().to_dict()["checkpoint"] == newer
    line = "Checkpoint: step-2, 2.0 MB, saved AGE ago, "
    assert f"{line}on the nodes and not yet in {STORE}, which has step-1, saved AGE ago\n" in shown(story, capsys)
    story.leader(220, "uploaded", name="step-2", commit=3)  # with a file that came beside it
    assert newest(story) == ("step-2", 200, True)
    assert f"{line}in {STORE}\n" in shown(story, capsys)


def test_the_event_of_an_upload_may_come_before_that_of_its_commit(story):
    story.leader(300, "uploaded", name="step-3", commit=3)
    story.leader(301, "checkpoint", name="step-3", commit=3)
    assert newest(story) == ("step-3", 301, True)


@pytest.mark.parametrize(
    ("committed_at", "expected"), [(299.5, (300, True)), (399.5, (400, False)), (450, (450, False))]
)
def test_saves_of_one_name_are_told_apart_by_their_time(story, committed_at, expected):
    story.leader(300, "checkpoint", name="last.pt", commit=3)
    story.leader(310, "uploaded", name="last.pt", commit=3)
    story.leader(400, "checkpoint", name="last.pt", commit=4)
    story.leader(500, "resumed", checkpoint=".", at="train", name="last.pt", committed_at=START + committed_at)
    assert newest(story) == ("last.pt", *expected)


def test_without_a_sync_it_goes_with_the_nodes(story, capsys):
    story.end(1000, "failed", checkpoint_location=None)
    assert "saved AGE ago, not synced, so it went with the nodes" in shown(story, capsys)
    assert story.run.status().warnings == []


def test_an_interruption_leaves_what_was_uploaded(story):
    story.phases(started=300)
    assert newest(story) == ("step-1", 100, True)
    story.leader(310, "resumed", checkpoint=".", at="train", name="step-2", committed_at=START + 199)
    assert newest(story) == ("step-2", 199, True)  # its upload ended, and the event was lost


@pytest.mark.parametrize(("name", "expected"), [("step-2", (200, False)), ("step-1", (100, True))])
def test_a_restart_names_what_it_was_given_and_whether_it_was_read(story, capsys, name, expected):
    story.attempt = 1
    story.leader(310, "resumed", checkpoint=".", at="train", name=name, committed_at=START + expected[0])
    story.leader(320, "loaded", read=False)
    assert newest(story) == (name, *expected)
    attempt = story.run.status().to_dict()["history"][1]
    assert (attempt["resumed_from"], attempt["checkpoint"], attempt["loaded"]) == (".", name, False)
    assert f"from {name}, which the script did not read" in shown(story, capsys)
    assert f"from {name}, which the script did not read" in story.run.report().html()


def test_a_released_runs_events_tell_less(capsys):
    story = Story()
    story.description = replace(story.description, checkpoint_location=STORE)
    assert story.run.status().to_dict()["checkpoint"] is None
    story.leader(5, "resumed", checkpoint="last.pt", at="train")
    assert f"Checkpoint: last.pt, synced to {STORE}" in shown(story, capsys)
    story.leader(100, "checkpoint", name="last.pt", bytes=5)
    assert newest(story) == ("last.pt", 100, None)
