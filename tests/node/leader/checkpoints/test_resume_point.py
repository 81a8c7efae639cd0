"""What is chosen from a folder that has no commits, as one from an earlier release or from the user."""

import itertools

import pytest

from orchestrator.node.checkpoints.listing import FileInfo, Listing
from orchestrator.node.leader.checkpoints.announcer import Announcing
from orchestrator.node.leader.checkpoints.commits import Commits
from orchestrator.node.leader.checkpoints.resume_point import choose, take_in_from_s3
from tests.support.simulation import RecordingConsole

WHOLE, TORN, EMPTY = FileInfo(10, 1, 0), FileInfo(5, 1, 0, "torn"), FileInfo(0, 0, 0, "unsure")


def pick(files, pattern, order=(), others=None):
    commits = Commits(pattern)
    take_in_from_s3(commits, {"a": Listing(files), "b": Listing(others or {})}, {})
    commits.commit_at_the_end(0)
    return choose(commits, order)


@pytest.mark.parametrize(
    ("files", "order", "chosen"),
    [
        ({"step-9.pt": WHOLE, "step-10.pt": WHOLE}, [], "step-10.pt"),
        ({"step-9.pt": WHOLE, "step-10.pt": WHOLE}, ["step-10.pt", "step-9.pt"], "step-9.pt"),
        ({"step-9.pt": WHOLE, "step-1.pt": WHOLE}, ["step-9.pt"], "step-1.pt"),
        ({"step-9.pt": WHOLE._replace(written=5), "step-10.pt": WHOLE}, [], "step-9.pt"),
        ({"step-9.pt": WHOLE, "step-10.pt": TORN}, [], "step-9.pt"),
        ({"step-9.pt": WHOLE, "step-10.pt": EMPTY}, [], "step-9.pt"),
        ({"step-1/a.pt": WHOLE, "step-1/eval.json": WHOLE, "step-2/a.pt": WHOLE}, [], "step-2"),
        ({"step-1/0.pt": WHOLE, "step-1/1.pt": WHOLE, "step-2/0.pt": WHOLE}, [], "step-2"),
        ({"step-1/a.pt": WHOLE, "step-1/metrics.json": EMPTY}, [], "step-1"),
        ({"best.pt": WHOLE}, [], ""),
    ],
)
def test_the_newest_that_is_not_provably_damaged(files, order, chosen):
    assert pick(files, "step-*", order).manifest.name == chosen


def test_another_nodes_whole_copy_stands_in_for_a_torn_one():
    assert pick({"last.pt": TORN}, "last.pt", others={"last.pt": WHOLE}).manifest.files["last.pt"].host == "b"


@pytest.mark.parametrize("pattern", ["*.pt", None])
def test_when_none_is_whole_there_is_no_choice(pattern):
    choice = pick({"last.pt": TORN, "args.json": WHOLE, "results.csv": WHOLE}, pattern)
    assert (choice.manifest.name, choice.passed_over) == ("", ["last.pt"])


@pytest.mark.parametrize("pattern", [None, "**/*.pt"])
def test_files_per_rank_and_per_fold_are_all_kept(pattern):
    names = ["0/last.pt", "1/last.pt", "ckpt_rank0.pt", "ckpt_rank1.pt", "fold0/epoch9.pt", "fold1/epoch2.pt"]
    assert sorted(pick(dict.fromkeys(names, WHOLE), pattern).manifest.files) == sorted(names)


def test_logs_and_notes_are_no_checkpoint():
    assert pick(dict.fromkeys(["events.out.tfevents.1", "version_3/hparams.yaml"], WHOLE), None).manifest.name == ""


@pytest.mark.parametrize(("gigabytes", "is_mirrored", "warnings"), [(5, True, 1), (5, False, 0), (1, True, 0)])
def test_large_saves_under_sagemakers_sync_get_one_warning(gigabytes, is_mirrored, warnings):
    diary, warned = RecordingConsole(), []
    diary.warn, diary.now = warned.append, lambda: 0
    announcing = Announcing(diary, diary, is_mirrored)
    for kind in ("checkpoint", "uploaded"):
        announcing.note(kind, pick({"last.pt": WHOLE._replace(size=gigabytes << 30)}, None).manifest)
    assert [each.cause for each in warned] == ["checkpoint-sync"] * warnings


@pytest.mark.parametrize("names", [("shard0.pt", "shard1.pt"), ("model.pt", "rng1.pt")])
def test_a_node_that_is_slow_to_report_does_not_part_its_files_from_the_save(names):
    def listing(name, step):
        return Listing({name: FileInfo(10, step, step, writes=step)})

    commits = Commits(None)
    commits.begin({"a": Listing(), "b": Listing()})
    for now, steps in enumerate([(1, 1), (3, 1), (4, 1), (4, 4), (5, 4), (6, 4), (7, 5), (7, 7), (9, 7)]):
        commits.observe({host: listing(*its) for host, *its in zip("ab", names, steps, strict=True)}, now)
        commits.commit(now, trained_since=-1, none_waits=False, time=1)
    assert [[file.fingerprint for file in each.files.values()] for each in commits.history] == [[4, 4], [7, 7]]


@pytest.mark.parametrize("model_alone", [[3], [3, 4, 5]])
def test_files_of_the_checkpoints_folder_belong_together_again_whenever_the_leader_looks(model_alone):
    saves = [("model", 1), ("model", 2), ("optim", 2), *(("model", step) for step in model_alone)]
    saves += [("model", 6), ("optim", 6), ("model", 7)]
    training_follows = {("model", 1), ("optim", 2), ("optim", 6)}
    for looks in itertools.product([False, True], repeat=len(saves) - 1):
        commits, files, now = Commits("last"), {}, 0
        commits.begin({"a": Listing()})
        for index, (part, step) in enumerate(saves):
            writes, now = sum(each == part for each, _ in saves[: index + 1]), now + 1
            files[f"last/{part}.pt"] = FileInfo(5000, step, now * 10**9, writes=writes)
            if (*looks, True)[index] or (part, step) in training_follows:
                commits.observe({"a": Listing(dict(files))}, now)
                commits.commit(now, trained_since=0, none_waits=False, time=now)
            if (part, step) in training_follows:
                now += 200
                commits.commit(now, trained_since=now, none_waits=False, time=now)
        commits.commit_at_the_end(now)
        assert [file.fingerprint for file in commits.newest.files.values()] == [6, 6], looks
