import json

import pytest

from orchestrator import OrchestratorError, UsageError, attach
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.contract.checkpoints import RESULTS_FOLDER, STATE_KEY, Manifest, manifest_keys
from orchestrator.runs.launch import Launch
from tests.released.frozen import thaw
from tests.support.command import orchestrator
from tests.support.stored_runs import LocalRuns, SageMakerRuns

RESULT = f"{RESULTS_FOLDER}/model/total.txt.kept"
SYNCS = ["sagemaker", "agent"]


def step(number):
    return {f"step-{number}/model": b"weights %d" % number, f"step-{number}/optimizer": b"moments %d" % number}


def with_three_steps(runs, sync, state="failed"):
    made = runs.make(sync, state)
    for number in (1, 2, 3):
        made.commit(f"step-{number}", step(number) | {"last": f"step-{number}"})
    return made


@pytest.mark.parametrize("sync", SYNCS)
def test_a_folder_that_has_stopped_changing_is_copied_as_it_is(runs, sync):
    old = with_three_steps(runs, "sagemaker", "completed")
    old.put("step-4/model", b"saved on SIGTERM")
    before = old.objects()
    assert runs.staged(runs.launch(sync, old.name)).objects() == before == old.objects()


@pytest.mark.parametrize(
    ("old_sync", "state", "new_sync"),
    [
        ("agent", "stopped", "sagemaker"),
        ("sagemaker", "running", "agent"),
        ("sagemaker", "running", "sagemaker"),
        ("agent", "running", "sagemaker"),
    ],
)
def test_otherwise_the_newest_commit_is_laid_out_by_its_names(runs, old_sync, state, new_sync):
    old = with_three_steps(runs, old_sync, state)
    old.put("step-4/model", b"weig")
    if old_sync == "sagemaker":
        old.put(old.commits[-1].files["step-3/model"].backup_key, b"weights 3")
        old.delete("step-3/model")
    objects = runs.staged(runs.launch(new_sync, old.run.jobs)).objects()
    state = json.loads(objects.pop(STATE_KEY))
    (manifest,) = map(Manifest.from_dict, state["commits"])
    assert objects == step(3)
    assert (state["version"], manifest.name, manifest.files["last"].link) == (2, "step-3", "step-3")
    assert not any(file.key for file in manifest.files.values())


@pytest.mark.parametrize(("state", "numbers"), [("completed", (3, 2)), ("running", (3,))])
def test_between_agents_only_the_newest_uploads_are_copied_and_their_manifests_last(runs, state, numbers):
    old = with_three_steps(runs, "agent", state)
    old.put(".orchestrator/uploads/4/step-4/model", b"no manifest yet")
    launch, seen = runs.launch("agent", old.name), []
    objects = runs.staged(launch, lambda *_: seen.extend(runs.objects(launch.submission))).objects()
    manifests = [old.commits[number - 1] for number in numbers]
    keys = [file.key for manifest in manifests for file in manifest.files.values() if file.key]
    assert objects == {key: old.objects()[key] for key in [STATE_KEY, *keys, *(one.key for one in manifests)]}
    assert seen and not manifest_keys(seen)


@pytest.mark.parametrize("new_sync", SYNCS)
@pytest.mark.parametrize("old_sync", SYNCS)
def test_only_resume_goes_on_at_finalize(runs, old_sync, new_sync):
    old = runs.make(old_sync)
    old.state["trained"] = {"command": "1f", "sizes": {RESULT: 2}, "results": ["model/total.txt"]}
    old.put(RESULT, b"72")
    old.commit("step-1", step(1))
    resuming = Launch.resuming(old.run.jobs, {"checkpoints.sync": new_sync})
    resumed, submitted = (runs.staged(launch).objects() for launch in (resuming, runs.launch(new_sync, old.name)))
    assert (json.loads(resumed[STATE_KEY])["trained"], resumed[RESULT]) == (old.state["trained"], b"72")
    assert json.loads(submitted[STATE_KEY])["trained"] is None and RESULT not in submitted
    assert resuming.submission.warnings == []


@pytest.mark.parametrize("in_place", [False, True])
def test_a_job_that_saves_during_the_copy_leaves_no_mix(runs, in_place, monkeypatch):
    old = runs.make("sagemaker", "running")
    old.commit("step-1", step(1))
    newer = dict(zip(step(1), step(2).values(), strict=True)) if in_place else step(2)
    launch = runs.launch("sagemaker", old.name)
    store = type(launch.origin.contents.store)
    copy = store.copy

    def copy_after_half_a_save(*arguments):
        is_first = len(old.commits) == 1
        if is_first:
            old.put("step-1/optimizer", b"moments 2") if in_place else old.delete("step-1/optimizer")
        try:
            copy(*arguments)
        finally:
            if is_first:
                old.commit("newer", newer)

    monkeypatch.setattr(store, "copy", copy_after_half_a_save)
    objects = runs.staged(launch).objects()
    assert [commit["name"] for commit in json.loads(objects.pop(STATE_KEY))["commits"]] == ["newer"]
    assert objects == newer


def test_uploads_of_which_none_is_complete_start_no_run(runs):
    old = runs.make("agent")
    old.delete(old.commit("step-1", step(1)).files["step-1/model"].key)
    launch = runs.launch("agent", old.name)
    with pytest.raises(OrchestratorError, match="is complete"):
        runs.staged(launch)
    assert not RunFolder.named(launch.submission.name).path.exists()


@pytest.mark.parametrize(
    ("sync", "state", "left", "message"),
    [
        ("sagemaker", "failed", RESULT, "left no checkpoint"),
        ("agent", "failed", ".orchestrator/uploads/1/last.pt", "left no checkpoint"),
        ("sagemaker", "running", "last.pt", "after its next save"),
        ("off", "completed", None, "did not sync"),
    ],
)
def test_a_run_with_no_checkpoint_is_refused(runs, sync, state, left, message):
    old = runs.make(sync, state)
    if left:
        old.save_state()
        old.put(left, b"half")
    with pytest.raises(UsageError, match=message):
        runs.launch("agent", old.name)


def test_a_job_that_could_not_use_the_copy_is_told(runs):
    old = with_three_steps(runs, "agent")
    with pytest.raises(UsageError, match=r"checkpoints\.sync is off"):
        runs.launch("off", old.name)
    for pattern, warnings in (("step-*", 0), ("last.pt", 1)):
        launch = runs.launch("agent", old.name, resume={"from": pattern})
        assert sum("starts from nothing" in warning for warning in launch.submission.warnings) == warnings


@pytest.mark.parametrize("sync", SYNCS)
def test_a_released_run_gives_its_files_and_is_trained_again(tmp_path, monkeypatch, sync):
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(thaw(tmp_path) / "home"))
    runs = LocalRuns(tmp_path / "new")
    objects = runs.staged(runs.launch(sync, "unfinalized")).objects()
    assert objects.keys() == {"last.pt", STATE_KEY, ".orchestrator/whole/last.pt.kept"}
    assert objects["last.pt"] == (RunFolder.named("unfinalized").checkpoints / "last.pt").read_bytes()
    assert json.loads(objects[STATE_KEY])["trained"] is None


def test_the_verb_copies_only_within_a_backend_and_into_an_empty_prefix(account, tmp_path):
    runs = SageMakerRuns(tmp_path, account)
    old = with_three_steps(runs, "sagemaker")
    before, job = old.objects(), runs.job("sagemaker")
    refusal = orchestrator("submit", job, "--from", old.name, "--on", "local", exits=2).stderr
    assert "is a run on sagemaker" in refusal and "--on sagemaker" in refusal
    own = account.jobs[old.name].request["CheckpointConfig"]["S3Uri"]
    raw = f"sagemaker.CheckpointConfig.S3Uri={own}"
    assert "is not empty" in orchestrator("submit", job, "--from", old.name, "--set", raw, "-d", exits=2).stderr
    shown = orchestrator("submit", job, "--from", old.name, "--name", "next", "-d").stdout
    assert f"from the checkpoints of {old.name}" in shown
    assert attach("next").backend.checkpoints("next").keys() == before.keys() and old.objects() == before
