import json

import pytest
import yaml

from orchestrator.contract.layout import Layout
from orchestrator.contract.plan import Plan
from orchestrator.node.config.hyperparameters import as_yaml, for_the_script, placeholder_values, read_hyperparameters
from orchestrator.node.config.toolkit import toolkit_plan
from orchestrator.node.system.hardware import cuda_compat_folder

TYPED = {
    "version": "1.10",
    "lr": "1e-5",
    "country": "NO",
    "agent": "007",
    "at": "12:30",
    "quoted": '"a b"',
    "layers": json.dumps({"sizes": [1, 1e-05], "é😀": None}),
    "amp": "False",
    "cache": "true",
    "text": "250",
}
PLAN = Plan(["t.py"], hyperparameters=TYPED, text_hyperparameters=["text"], null_hyperparameters=["resume"])


def test_values_reach_the_script_as_typed_and_in_order():
    values = placeholder_values(read_hyperparameters(dict(sorted(TYPED.items())), PLAN))
    assert values["hyperparameters"] == [word for name, text in TYPED.items() for word in (f"--{name}", text)]
    assert values["hyperparameters:assign"][:2] == ["version=1.10", "lr=1e-5"]
    assert values["hyperparameters:flags"][-3:] == ["--cache", "--text", "250"]
    assert "--amp" not in values["hyperparameters:flags"]


def test_the_file_has_the_types_that_the_values_look_like():
    assert yaml.safe_load(as_yaml(read_hyperparameters(TYPED, PLAN))) == {
        **TYPED,
        "version": 1.1,
        "lr": 1e-5,
        "layers": {"sizes": [1, 1e-05], "é😀": None},
        "amp": False,
        "cache": True,
        "resume": None,
    }


def test_an_empty_value_reaches_the_script_even_if_sagemaker_drops_it():
    plan = Plan([], hyperparameters={"suffix": "", "epochs": "1"}, text_hyperparameters=["suffix"])
    values = placeholder_values(read_hyperparameters({"epochs": "1"}, plan))
    assert values["hyperparameters"] == ["--suffix", "", "--epochs", "1"]


def test_a_tuning_job_rewrites_values_and_adds_its_own():
    sent = {"lr": '"0.01"', "country": '"SE"', "_tuning_objective_metric": "loss", "sagemaker_estimator_module": '"m"'}
    parameters = for_the_script(read_hyperparameters(sent, PLAN), PLAN)
    assert placeholder_values(parameters)["hyperparameters"] == ["--lr", "0.01", "--country", "SE"]
    assert parameters["lr"].value == 0.01


@pytest.mark.parametrize(("driver", "used"), [("535.183.01", True), ("580.95.05", False), ("1000.1", False)])
def test_the_images_cuda_libraries_are_used_on_an_older_driver_unless_turned_off(tmp_path, monkeypatch, driver, used):
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580.95.05")
    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release")
    assert cuda_compat_folder(tmp_path, tmp_path / "version") == (tmp_path if used else None)
    monkeypatch.setenv("ORCHESTRATOR_CUDA_COMPAT", "0")
    assert cuda_compat_folder(tmp_path, tmp_path / "version") is None


@pytest.mark.parametrize(
    ("sent", "procs"),
    [
        ({}, None),
        ({"program": "run.sh"}, 1),
        ({"submit_directory": "s3://a/b"}, 1),
        ({"submit_directory": "s3://a/b", "torch_distributed_enabled": "true", "mpi_enabled": "false"}, None),
        ({"torch_distributed_enabled": "false"}, 1),
        ({"mpi_num_of_processes_per_host": "3"}, 3),
    ],
)
def test_a_toolkit_job_without_a_distribution_starts_once_per_node(sent, procs):
    values = {f"sagemaker_{name}": value for name, value in {"program": "train.py", **sent}.items()}
    assert toolkit_plan(Layout(), read_hyperparameters(values, Plan([]))).procs_per_node == procs
