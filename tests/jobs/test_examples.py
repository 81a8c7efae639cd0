"""The examples' requests and commands, and the data steps, none of which needs a trainer."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import yaml

from orchestrator.contract.commands import fill
from orchestrator.node.config.hyperparameters import as_yaml, read_hyperparameters
from tests.support.jobs import REPOSITORY, submission_of, write_files

JOBS = REPOSITORY / "jobs"


@pytest.mark.parametrize("name", sorted(path.stem for path in JOBS.glob("*.yaml")))
def test_each_example_gives_a_request_without_warnings(name):
    assert submission_of(JOBS / f"{name}.yaml").warnings == []


def test_yolov5_asks_for_five_spot_nodes_and_gives_yolov5_what_it_insists_on():
    submission = submission_of(JOBS / "yolov5.yaml")
    request, plan = submission.request, submission.plan
    assert request["ResourceConfig"]["InstanceType"] == "ml.g4dn.12xlarge"
    assert (request["ResourceConfig"]["InstanceCount"], request["EnableManagedSpotTraining"]) == (5, True)

    values = {"hyperparameters_file": "/hyp.yaml", "local_devices": "0,1,2,3", "checkpoint_dir": "/checkpoints"}
    _, script, *arguments = fill(plan.train, values)
    options = dict(zip(arguments[::2], arguments[1::2], strict=False))
    assert (script, options["--hyp"], options["--device"]) == ("yolov5/train.py", "/hyp.yaml", "0,1,2,3")
    assert int(options["--batch-size"]) % 20 == 0
    weights = f"{options['--project']}/{options['--name']}/weights"
    assert f"/checkpoints/{plan.resume_from}" == f"{weights}/last.pt"
    assert f"{weights}/best.pt" in fill(plan.finalize, values)
    assert f"{weights}/best.onnx" in fill(plan.artifacts, values)

    hyp = yaml.safe_load(as_yaml(read_hyperparameters(request["HyperParameters"], plan)))
    assert [type(value) for value in hyp.values()] == [float] * 28


def test_yolov5s_metrics_read_its_tables():
    lines = [
        "[rank 0]         2/5         0G    0.09712    0.01803    0.02211         27         64: 100%|",
        "[rank 0]                    all         16         16    0.00358      0.938     0.0543     0.0148",
    ]
    metrics = submission_of(JOBS / "yolov5.yaml").request["AlgorithmSpecification"]["MetricDefinitions"]
    found = {one["Name"]: [match[1] for line in lines if (match := re.search(one["Regex"], line))] for one in metrics}
    assert found == {"box_loss": ["0.09712"], "mAP50": ["0.0543"], "mAP50-95": ["0.0148"]}


@pytest.mark.heavy
@pytest.mark.thorough(brief=1)
@pytest.mark.parametrize(("epoch", "trains"), [(-1, False), (5, False), (4, True)])
def test_yolov5_is_not_asked_to_resume_a_run_that_has_had_all_its_epochs(tmp_path, epoch, trains):
    import torch

    write_files(tmp_path, {"yolov5/train.py": "import sys; print('training', *sys.argv)"})
    torch.save({"epoch": epoch, "opt": {"epochs": 6}}, tmp_path / "last.pt")
    command = [sys.executable, JOBS / "yolov5/unless_finished.py", "yolov5/train.py", "--resume", "last.pt"]
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | alone, text=True)
    assert ("training yolov5/train.py --resume last.pt" in printed) == trains


def test_yolov5_uses_a_checkout_in_the_source_and_gets_an_absolute_data_path(tmp_path):
    write_files(tmp_path, {"yolov5/train.py": "mine", "input/data.yaml": "path: ../datasets/a\ntrain: images"})
    command = [sys.executable, JOBS / "yolov5/prepare.py", "yolov5", "input", "data.yaml"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert yaml.safe_load((tmp_path / "data.yaml").read_text()) == {"path": str(tmp_path / "input"), "train": "images"}
    assert (tmp_path / "yolov5/train.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("files", "train", "val", "names"),
    [
        ({"a.yaml": "path: /gone\ntrain: images/a\nval: images/b\nnames: [x]"}, "images/a", "images/b", ["x"]),
        ({"data.yml": "train: ../a/images\nval: C:\\set\\b\\images\nnames: [x]"}, "a/images", "b/images", ["x"]),
        ({"set/data.yaml": "path: .\ntrain: images\nnames: [x]\ndownload: x"}, "set/images", "set/images", ["x"]),
        ({"classes.txt": "x\ny z\n"}, "train/images", "valid/images", ["x", "y z"]),
        ({"labels/train/1.txt": "2 .5 .5 .1 .1\n"}, "images/train", "images/val", ["0", "1", "2"]),
    ],
)
def test_yolo_finds_its_way_in_any_data_set(tmp_path, files, train, val, names):
    write_files(tmp_path, files | {f"{train}/1.png": "", f"{val}/2.png": ""})
    prepare = runpy.run_path(os.fspath(JOBS / "yolo/prepare.py"))
    found = prepare["own_description"](tmp_path) or prepare["guessed_description"](tmp_path)
    assert found == {"train": str(tmp_path / train), "val": str(tmp_path / val), "names": names}
