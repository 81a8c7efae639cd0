import os
import shutil
from pathlib import Path

import pytest

from orchestrator.backends.machine.store import FolderStore
from orchestrator.backends.machine.sync import BYTES_PER_SECOND, LATENCY_SECONDS, CheckpointSync, checkpoint_files
from orchestrator.contract.checkpoints import STORE_VARIABLE
from tests.support.aws import Account
from tests.support.aws.runner import Runner
from tests.support.jobs import write_files


class Node:
    """A folder whose sync runs on the test's own clock."""

    def __init__(self, parent, name, store, files):
        self.folder, self.now = parent / name, 0.0
        self.folder.mkdir()
        self.write(files)
        self.sync = CheckpointSync(self.folder, store, parent / "spool")

    def write(self, files):
        write_files(self.folder, files)

    def step(self, seconds=0.0):
        self.now += seconds
        self.sync.step(self.now)

    def settle(self):
        for _ in range(4):
            self.step(1)

    def names(self):
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())


@pytest.fixture
def node(tmp_path):
    (tmp_path / "store").mkdir()
    store, made = FolderStore(tmp_path / "store"), []

    def make(downloaded=None):
        write_files(tmp_path / "store", downloaded or {})
        made.append(Node(tmp_path, f"algo-{len(made)}", store, downloaded or {}))
        return made[-1]

    yield make
    for one in made:
        one.sync.stop()
    assert not list(tmp_path.glob("spool/*"))


@pytest.fixture
def stored(tmp_path):
    return lambda: {name: path.read_text() for name, path in checkpoint_files(tmp_path / "store").items()}


def test_a_delete_overtakes_the_upload_before_it_and_a_stop_flushes_nothing(node, stored):
    one = node({"10.pt": "old"})
    one.write({"20.pt": "new"})
    (one.folder / "10.pt").unlink()
    one.step()
    one.sync.stop()
    assert stored() == {}


def test_uploads_finish_in_no_order_but_soon(node, stored):
    one, names = node(), [f"step-1/{number:04}" for number in range(200)]
    one.write(dict.fromkeys(names, "x"))
    one.step()
    one.step(sum(LATENCY_SECONDS) / 2)
    assert sorted(landed := stored()) != names[: len(landed)]
    one.step(max(LATENCY_SECONDS))
    assert sorted(stored()) == names


def test_a_partial_file_is_uploaded_and_only_the_complete_one_is_marked(node, stored):
    one = node()
    with (one.folder / "last.pt").open("w") as file:
        print("ha", end="", file=file, flush=True)
        one.step()
        file.write("lf")
    one.step(1)
    assert (stored(), one.names()) == ({"last.pt": "ha"}, ["last.pt", "last.pt.sagemaker-uploading"])
    one.settle()
    assert (stored(), one.names()) == ({"last.pt": "half"}, ["last.pt", "last.pt.sagemaker-uploaded"])
    file, marker = ((one.folder / name).stat().st_mtime_ns for name in one.names())
    assert marker >= file


def test_a_large_file_takes_longer_than_any_small_one(node, tmp_path):
    one = node()
    one.write({"large": "", "small": ""})
    os.truncate(one.folder / "large", int(BYTES_PER_SECOND * max(LATENCY_SECONDS)))
    one.step()
    one.step(max(LATENCY_SECONDS))
    assert os.listdir(tmp_path / "store") == ["small"]
    one.settle()
    assert sorted(os.listdir(tmp_path / "store")) == ["large", "small"]


def test_a_slow_node_overwrites_a_newer_file_and_nothing_comes_back_down(node, stored):
    one, two = node(), node()
    two.write({"last.pt": "older", "rng.pt": "own"})
    two.step()
    one.write({"last.pt": "newer"})
    one.settle()
    two.settle()
    assert stored() == {"last.pt": "older", "rng.pt": "own"} and "rng.pt" not in one.names()


def test_a_downloaded_file_is_not_uploaded_again(node, stored):
    one, two = node({"last.pt": "epoch 1"}), node({"last.pt": "epoch 1"})
    one.write({"last.pt": "epoch 22"})
    one.settle()
    two.settle()
    assert (stored(), two.names()) == ({"last.pt": "epoch 22"}, ["last.pt"])


def test_links_and_ignored_names_stay_on_the_node(node, stored):
    one = node()
    one.write({"step-1/weights": "1", "a.sagemaker-ignore": "", "b.sagemaker-ignore/weights": ""})
    (one.folder / "last").symlink_to("step-1")
    (one.folder / "best").symlink_to("step-1/weights")
    one.settle()
    assert stored() == {"step-1/weights": "1"}


def test_a_name_may_change_its_kind(node, stored, tmp_path):
    one = node({"step-1/weights": "1", "best/weights": "1", "last": "file"})
    shutil.rmtree(one.folder)
    one.write({"last/weights": "2", "best": "2"})
    one.settle()
    assert stored() == {"last/weights": "2", "best": "2"}
    assert sorted(os.listdir(tmp_path / "store")) == ["best", "last"]


def test_markers_go_with_their_file_and_bring_back_no_folder(node, stored):
    one = node()
    one.write({"1.pt": "1", "step-1/weights": "1"})
    one.settle()
    one.write({"step-2/weights": "2", "step-3/weights": "3"})
    one.step()
    shutil.rmtree(one.folder / "step-2")
    (one.folder / "step-3").rename(one.folder / "final")
    for name in ("1.pt", "step-1/weights"):
        (one.folder / name).unlink()
    one.settle()
    assert (stored(), one.names()) == ({"final/weights": "3"}, ["final/weights", "final/weights.sagemaker-uploaded"])
    assert sorted(os.listdir(one.folder)) == ["final", "step-1"]


def test_no_marker_comes_or_goes_in_a_folder_that_is_being_removed(node):
    one = node()
    one.write({"step-1/a": "1"})
    one.settle()
    one.write({"step-1/b": "1", "step-1/c": "1"})
    one.step()
    for path in sorted(Path(one.folder, "step-1").iterdir()):
        path.unlink()
        one.step(0.07)
    (one.folder / "step-1").rmdir()


def test_a_file_that_the_store_refuses_is_tried_again(node, stored, tmp_path):
    one = node()
    (tmp_path / "store").rmdir()
    (tmp_path / "store").symlink_to("nowhere")
    one.write({"last.pt": "1"})
    one.settle()
    assert one.sync.error and "last.pt.sagemaker-uploaded" not in one.names()
    (tmp_path / "nowhere").mkdir()
    one.settle()
    assert stored() == {"last.pt": "1"}


UPLOADS = """
import os, time
if os.path.exists("/opt/ml/input/config/checkpointconfig.json"):
    os.rename("/opt/ml/checkpoints/old", "/opt/ml/checkpoints/new")
    while not os.path.exists("/opt/ml/checkpoints/new.sagemaker-uploaded"):
        time.sleep(0.05)
else:
    import boto3
    assert not os.listdir("/opt/ml/checkpoints")
    bucket, prefix = os.environ["ORCHESTRATOR_CHECKPOINT_STORE"].split("/")[2:]
    boto3.client("s3").put_object(Bucket=bucket, Key=prefix + "/new", Body=b"1")
"""


@pytest.mark.heavy
@pytest.mark.parametrize(("sync", "left"), [("sagemaker", ["run/new"]), ("agent", ["run/new", "run/old"])])
def test_the_stand_in_for_sagemaker_syncs_or_lets_the_node_reach_s3(sync, left):
    with Account() as account:
        account.s3.put_object(Bucket=account.bucket, Key="run/old", Body=b"1")
        uri = f"s3://{account.bucket}/run"
        store = {"Environment": {STORE_VARIABLE: uri}} if sync == "agent" else {"CheckpointConfig": {"S3Uri": uri}}
        job = account.add_job("run", **store)
        job.request["AlgorithmSpecification"]["ContainerEntrypoint"] = ["python3", "-c", UPLOADS]
        Runner(job, account).run()
        assert account.training.DescribeTrainingJob({"TrainingJobName": "run"})["TrainingJobStatus"] == "Completed"
        assert [entry["Key"] for entry in account.s3.list_objects_v2(Bucket=account.bucket)["Contents"]] == left
