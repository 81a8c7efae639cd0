"""What `artifacts` and links put into the model."""

import errno
import os
import shutil

import pytest

from orchestrator.node.failure import JobFailure
from tests.support.models import read, weights, write


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("runs/a/best.pt", ["best.pt"]),
        ("runs/a", ["a/best.pt", "a/deep/x.json"]),
        ("runs/*/best.pt", ["a/best.pt", "b/best.pt"]),
        ("runs/a/**", ["best.pt", "deep/x.json"]),
        ("**/*.json", ["runs/a/deep/x.json"]),
    ],
)
def test_a_match_keeps_its_path_from_the_first_wildcard_on(make_node, pattern, names):
    node = make_node(artifacts=[pattern])
    write(node.code, {"runs/a/best.pt": b"a", "runs/a/deep/x.json": b"{}", "runs/b/best.pt": b"b"})
    assert sorted(node.end()) == names
    assert not node.warnings


def test_artifacts_overwrite_neither_each_other_nor_the_script_s_model(make_node):
    folds = {f"fold{number}/weights/best.pt": b"fold %d" % number for number in range(3)}
    node = make_node(artifacts=[*folds, "${checkpoint_dir}/model.pt"])
    write(node.code, folds)
    write(node.checkpoints, {"model.pt": b"checkpoint"})
    node.attempt({"model.pt": b"final"})
    model = {
        "best.pt": b"fold 0",
        "weights/best.pt": b"fold 1",
        "fold2/weights/best.pt": b"fold 2",
        "checkpoints/model.pt": b"checkpoint",
        "model.pt": b"final",
    }
    assert node.end() == model
    assert node.end(finished=False) == model  # as when a job fails after it has published
    (warning,) = node.warnings
    assert warning.startswith("[artifact-renamed]")
    assert f"{node.checkpoints}/model.pt is checkpoints/model.pt" in warning


@pytest.mark.parametrize("saved", [{"best/config.json": b"other"}, {"best": b"a file"}])
def test_a_folder_whose_place_is_taken_stays_together(make_node, saved):
    node = make_node(artifacts=["${checkpoint_dir}/best"])
    write(node.checkpoints, {"best/config.json": b"{}", "best/weights": b"w"})
    node.attempt(saved)
    assert node.end() == saved | {"checkpoints/best/config.json": b"{}", "checkpoints/best/weights": b"w"}


def test_an_equal_file_is_no_clash_and_the_model_is_not_copied_into_itself(make_node):
    node = make_node(artifacts=["best.pt", "*.pt", "${model_dir}/*", "${model_dir}"])
    write(node.code, {"best.pt": b"w"})
    node.attempt({"best.pt": b"w"})
    assert node.end() == {"best.pt": b"w"}
    assert not node.warnings


def test_the_sync_s_markers_and_the_agent_s_folder_are_no_artifacts(make_node):
    node = make_node(artifacts=["${checkpoint_dir}"])
    write(node.checkpoints, {"a.pt": b"w", "a.pt.sagemaker-uploaded": b"", ".orchestrator/state.json": b"{}"})
    assert node.end() == {"checkpoints/a.pt": b"w"}


@pytest.mark.parametrize(("pattern", "folder"), [("${checkpoint_dir}/*.pt", ""), ("${checkpoint_dir}", "checkpoints/")])
def test_what_cannot_be_followed_is_named_and_costs_no_other_file(make_node, pattern, folder):
    node = make_node(artifacts=[pattern])
    write(node.checkpoints, {"epoch3.pt": b"3"})
    for name, target in {"best.pt": "epoch0.pt", "last.pt": "epoch3.pt", "here.pt": ".", "self.pt": "self.pt"}.items():
        (node.checkpoints / name).symlink_to(target)
    os.mkfifo(node.checkpoints / "pipe.pt")
    assert node.end() == {f"{folder}epoch3.pt": b"3", f"{folder}last.pt": b"3"}
    (warning,) = node.warnings
    assert "best.pt links to epoch0.pt, which does not exist" in warning
    assert all(name in warning for name in ("here.pt", "self.pt", "pipe.pt"))


def test_a_missing_artifact_fails_only_a_job_that_finished_and_the_others_are_copied(make_node):
    node = make_node(artifacts=["gone.onnx", "best.pt"])
    write(node.code, {"best.pt": b"w"})
    with pytest.raises(JobFailure, match=r"nothing matches the artifact gone\.onnx"):
        node.end()
    assert read(node.model) == node.end(finished=False) == {"best.pt": b"w"}


@pytest.mark.parametrize("host", ["algo-1", "algo-2"])
def test_links_in_the_model_become_copies(make_node, host):
    node = make_node(host, model_from="all")
    write(node.code, {"cache/blob": b"w", "tokenizer/vocab": b"v"})
    (node.code / "tokenizer/merges").symlink_to("../cache/blob")
    node.attempt({"config.json": b"{}"})
    links = {
        "weights.bin": node.code / "cache/blob",
        "latest.json": "config.json",
        "tokenizer": node.code / "tokenizer",
    }
    for name, target in links.items():
        (node.model / name).symlink_to(target)
    assert node.end() == {
        "config.json": b"{}",
        "latest.json": b"{}",
        "weights.bin": b"w",
        "tokenizer/vocab": b"v",
        "tokenizer/merges": b"w",
    }
    assert not node.warnings


def test_a_link_to_nothing_is_no_model_and_one_to_truncated_weights_is_truncated(node):
    write(node.checkpoints, {"truncated.pt": weights("w")[:-10]})
    (node.model / "gone.pt").symlink_to(node.checkpoints / "pruned.pt")
    (node.model / "model.pt").symlink_to(node.checkpoints / "truncated.pt")
    node.end()
    assert node.listing.files == node.listing.truncated == ["model.pt"]
    assert "gone.pt links to" in node.warnings[0]


def test_a_copy_that_fails_leaves_no_part_and_keeps_the_link(node, monkeypatch):
    def fill_the_disk(source, target):
        target.write_bytes(b"a part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copy2", fill_the_disk)
    write(node.code, {"blob": b"w"})
    (node.model / "model.pt").symlink_to(node.code / "blob")
    with pytest.raises(JobFailure, match=r"model\.pt could not be copied") as caught:
        node.end()
    assert caught.value.verdict.cause == "disk-full"
    assert read(node.model) == {"model.pt": None}
