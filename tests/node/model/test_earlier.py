"""What becomes of the model files of attempts that failed."""

import pytest

from tests.support.models import read, weights, write

OLD, NEW = weights("old"), weights("new")
TRUNCATED = NEW[:-10]


@pytest.mark.parametrize("host", ["algo-1", "algo-2"])
@pytest.mark.parametrize(
    ("first", "last"),
    [
        ({"fold0.pt": OLD, "fold1.pt": OLD}, {"fold2.pt": NEW}),
        ({"best.onnx": b"graph"}, {"metrics.json": b"{}"}),
        ({"best.pkl": b"\x80\x04weights."}, {}),
        ({"best.pt": OLD, "tokenizer.model": b"old"}, {"tokenizer.model": b"new"}),
        ({"best/weights": b"old", "best/DONE": b""}, {"last/weights": b"new"}),
    ],
)
def test_what_the_last_attempt_did_not_write_comes_back_whatever_its_name(make_node, host, first, last):
    node = make_node(host, model_from="all")
    node.attempt(first)
    node.attempt(last)
    assert node.end() == first | last
    (warning,) = node.warnings
    assert warning.endswith("back in the model from attempt 0: " + ", ".join(sorted(first.keys() - last.keys())))


def test_what_the_last_attempt_wrote_wins_and_needs_no_warning(node):
    node.attempt({"model.pt": OLD})
    node.attempt({"model.pt": NEW})
    assert node.end() == {"model.pt": NEW}
    assert read(node.output) == {"attempt-0/model/model.pt": OLD}
    assert not node.warnings


def test_a_restart_finds_the_folder_as_prepare_left_it(node):
    write(node.model, {"config/base.json": b"{}"})
    (node.model / "exports").mkdir()
    node.attempt({"checkpoint-60/state/optimizer.pt": OLD, "exports/a.onnx": b"graph"})
    (node.model / "checkpoint-80").mkdir()
    node.attempt()
    assert sorted(path.name for path in node.model.rglob("*")) == ["base.json", "config", "exports"]


def test_each_name_gets_its_newest_version_and_the_warning_says_from_where(node):
    node.attempt({"a.pt": OLD, "b.pt": OLD})
    node.attempt({"b.pt": NEW})
    node.attempt()
    assert node.end() == {"a.pt": OLD, "b.pt": NEW}
    assert node.warnings[0].endswith("from attempt 0: a.pt; back in the model from attempt 1: b.pt")


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("remains", [TRUNCATED, b""])
def test_an_interrupted_save_gives_way_to_the_one_before(node, finished, remains):
    node.attempt({"best.pt": OLD})
    node.attempt({"best.pt": remains})
    if finished:
        node.attempt()
    assert node.end(finished) == {"best.pt": OLD}
    assert read(node.output) == {"attempt-1/model/best.pt": remains}


def test_a_finished_attempt_s_truncated_file_is_not_replaced(node):
    node.attempt({"model.pt": OLD})
    node.attempt({"model.pt": TRUNCATED})
    assert node.end() == {"model.pt": TRUNCATED}
    assert node.listing.truncated == ["model.pt"]


def test_a_truncated_file_stays_in_the_output_and_is_named(node):
    node.attempt({"complete.pt": OLD, "partial.anything": TRUNCATED})
    node.attempt()
    assert node.end() == {"complete.pt": OLD}
    assert node.warnings[0].endswith("truncated or were open at the kill: attempt-0/model/partial.anything")


def test_a_file_that_was_open_at_the_kill_stays_behind_unless_it_is_a_log(node):
    node.attempt()
    writers = [node.begin_writing(name) for name in ("killed.onnx", "train.log", "finished.onnx")]
    node.folder.note_open_files()
    writers[2].finish()
    node.folder.note_open_files()
    for writer in writers:
        writer.kill()
    node.attempt()
    assert node.end() == {"finished.onnx": b"half and the rest", "train.log": b"half"}
    assert node.warnings[0].endswith("open at the kill: attempt-0/model/killed.onnx")


@pytest.mark.parametrize(
    ("finished", "model"), [(True, {"best-5.pt": NEW}), (False, {"best-3.pt": OLD, "best-5.pt": NEW})]
)
def test_what_the_last_attempt_wrote_and_pruned_stays_away_if_it_finished(node, finished, model):
    node.attempt({"best-3.pt": OLD})
    node.attempt({"best-3.pt": NEW, "best-5.pt": NEW})
    node.folder.note_open_files()
    (node.model / "best-3.pt").unlink()
    assert node.end(finished) == model
    assert "best-3.pt" in node.warnings[0]


def test_nothing_comes_back_over_a_file_or_through_a_link(node):
    node.attempt({"a/weights": b"old", "b": b"old", "c/weights": b"old"})
    node.attempt({"a": b"new", "b/weights": b"new"})
    write(node.checkpoints, {"other": b"new"})
    (node.model / "c").symlink_to(node.checkpoints)
    assert node.end() == {"a": b"new", "b/weights": b"new", "c/other": b"new"}
    assert list(read(node.checkpoints)) == ["other"]
    assert len(read(node.output)) == 3
    assert "their place in the model is taken: attempt-0/model/a/weights, attempt-0/model/b, " in node.warnings[0]


def test_the_script_s_own_output_is_not_overwritten(node):
    node.attempt({"best.pt": OLD})
    write(node.output, {"attempt-0/model/best.pt": b"the script's"})
    node.attempt()
    assert node.end() == {"best.pt": OLD}
    assert read(node.output) == {"attempt-0/model/best.pt": b"the script's"}


def test_without_the_guard_no_file_is_judged(make_node):
    node = make_node(checkpoint_guard=False)
    node.attempt({"part.zip.001": TRUNCATED})
    writer = node.begin_writing("table.db")
    node.folder.note_open_files()
    writer.kill()
    node.attempt({"empty": b""})
    assert node.end() == {"part.zip.001": TRUNCATED, "table.db": b"half", "empty": b""}
    assert (node.listing.truncated, node.listing.doubtful) == ([], [])


def test_checkpoints_in_the_model_folder_are_warned_of_once(node):
    node.attempt({"checkpoint-100/optimizer.pt": OLD})
    node.attempt({"checkpoint-100/optimizer.pt": NEW, "checkpoint-200/optimizer.pt": NEW})
    assert len(node.end()) == 2
    assert node.warnings == [
        "[checkpoints-in-model] algo-1: the model folder seems to hold checkpoints: checkpoint-100"
    ]
