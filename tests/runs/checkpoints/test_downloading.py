import json
import os
import random

import pytest

from orchestrator import OrchestratorError, UsageError, attach
from orchestrator.contract.checkpoints import STATE_KEY
from tests.released.frozen import thaw
from tests.support.command import orchestrator, orchestrator_json
from tests.support.stored_runs import files_in

either_sync = pytest.mark.parametrize("sync", ["sagemaker", "agent"])
LARGE = random.Random(1).randbytes(300_000)  # its fingerprint is of slices


def step(number):
    return {f"step-{number}/model": b"weights %d" % number, f"step-{number}/optimizer": b"moments %d" % number}


@either_sync
def test_the_newest_commit_arrives_with_its_links_and_nothing_else(runs, sync, tmp_path):
    made = runs.make(sync, "running")
    made.commit("step-1", step(1))
    files = {**step(2), "step-2/large": LARGE, "step-2/empty": b"", "train.log": b"so far"}
    links = {"last": "step-2", "away": "../../elsewhere", "old": "step-1"}
    made.commit("step-2", files | links, save={"train.log": 0})
    made.put("step-3/model", b"weig")

    (note,) = made.run.download(tmp_path / "out", checkpoint=True)

    assert files_in(tmp_path / "out/checkpoint") == files
    assert os.readlink(tmp_path / "out/checkpoint/last") == "step-2"
    assert sorted(os.listdir(tmp_path / "out/checkpoint")) == ["last", "step-2", "train.log"]
    assert "away" in note and "old" in note


def test_a_file_that_was_written_over_comes_from_its_backup_and_a_log_may_differ(runs, tmp_path):
    made = runs.make("sagemaker")
    files = {"model": LARGE, "optimizer": b"moments", "a.log": b"1", "b.log": b"1"}
    manifest = made.commit(".", files, save={"a.log": 0, "b.log": 0})
    made.put(manifest.files["model"].backup_key, LARGE)
    made.put("model", LARGE[::-1])
    made.put("a.log", b"12")
    made.delete("b.log")
    assert made.run.download(tmp_path, checkpoint=True) == []
    assert files_in(tmp_path / "checkpoint") == {"model": LARGE, "optimizer": b"moments", "a.log": b"12"}


@either_sync
@pytest.mark.parametrize("damage", [None, b"weig", b"weights 3"])
def test_an_incomplete_commit_gives_way_to_the_one_before(runs, sync, damage, tmp_path):
    made = runs.make(sync)
    made.commit("step-1", step(1))
    key = made.commit("step-2", step(2)).files["step-2/model"].key or "step-2/model"
    made.put(key, damage) if damage else made.delete(key)
    (note,) = made.run.download(tmp_path, checkpoint=True)
    assert files_in(tmp_path / "checkpoint") == step(1)
    assert note == "commit 2 (step-2) is not complete in the store, so this is commit 1 (step-1)"


def test_damage_between_the_fingerprints_slices_is_found_in_an_upload(runs, tmp_path):
    made = runs.make("agent")
    key = made.commit("model", {"model": LARGE}).files["model"].key
    made.put(key, LARGE[:9000] + b"flip" + LARGE[9004:])
    with pytest.raises(OrchestratorError, match=r"no committed checkpoint of \S+ is complete"):
        made.run.download(tmp_path / "out", checkpoint=True)
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize(("sync", "in_place"), [("agent", False), ("sagemaker", False), ("sagemaker", True)])
def test_a_job_that_saves_during_the_download_gives_its_newer_checkpoint(runs, sync, in_place, tmp_path):
    made = runs.make(sync, "running")
    first = made.commit("step-1", step(1))
    newer = dict(zip(step(1), step(2).values(), strict=True)) if in_place else step(2)

    def save_again(*_):
        if len(made.commits) == 1:
            made.commit("newer", newer)
            for name, file in first.files.items() if not in_place else ():
                made.delete(file.key or name)

    assert made.run.download(tmp_path, save_again, checkpoint=True) == []
    assert files_in(tmp_path / "checkpoint") == newer


def test_a_second_download_replaces_the_first_but_nothing_of_the_users(runs, tmp_path):
    made, out = runs.make("agent", "running"), tmp_path / "out"
    for number in (1, 2):
        made.commit(f"step-{number}", step(number))
        made.run.download(out, checkpoint=True)
        assert files_in(out / "checkpoint") == step(number)
    (out / "checkpoint/mine").write_bytes(b"kept")
    with pytest.raises(UsageError, match=r"no download put there \(mine\)"):
        made.run.download(out, checkpoint=True)
    assert files_in(out / "checkpoint") == step(2) | {"mine": b"kept"}


@pytest.mark.parametrize(
    ("sync", "state", "left", "message"),
    [
        ("sagemaker", "running", "last.pt", "try again after its next save"),
        ("sagemaker", "failed", "last.pt", "may be half-written; they are in"),
        ("agent", "failed", ".orchestrator/uploads/1/last.pt", "left no checkpoint"),
        ("off", "failed", None, "does not sync"),
    ],
)
def test_without_a_commit_nothing_is_downloaded(runs, sync, state, left, message, tmp_path):
    made = runs.make(sync, state)
    if left:
        made.put(left, b"half")
        made.put(STATE_KEY, b'{"version": 2, "commits": [{"version": 1}, 7]}')
    with pytest.raises(OrchestratorError, match=message):
        made.run.download(tmp_path / "out", checkpoint=True)
    assert not (tmp_path / "out").exists()


def test_a_later_releases_checkpoints_are_not_guessed_at(runs, tmp_path):
    made = runs.make("sagemaker")
    made.put(STATE_KEY, json.dumps({"version": 3}).encode())
    with pytest.raises(OrchestratorError, match="upgrade"):
        made.run.download(tmp_path, checkpoint=True)


def test_a_released_run_gives_its_folder_and_says_that_it_is_not_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(thaw(tmp_path) / "home"))
    (note,) = attach("stopped").download(tmp_path / "out", checkpoint=True)
    original = tmp_path / "home/runs/stopped/checkpoints/last.pt"
    assert files_in(tmp_path / "out/checkpoint") == {"last.pt": original.read_bytes()} and "not verified" in note


def test_the_verb_points_to_the_checkpoint_and_then_names_it(runs, tmp_path):
    made, out = runs.make("agent"), tmp_path / "out"
    manifest = made.commit("step-1", step(1))
    assert f"orchestrator download {made.name} DIR --checkpoint" in made.run.download(out)[0]
    assert "Fetched step-1, saved " in orchestrator("download", made.name, out, "--checkpoint").stdout
    assert orchestrator_json("download", made.name, out, "--checkpoint") == {
        "name": made.name,
        "checkpoint": str(out / "checkpoint"),
        "checkpoint_name": "step-1",
        "saved": manifest.time,
        "notes": [],
    }
