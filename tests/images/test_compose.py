import json
import re
import uuid
from pathlib import Path

import pytest
import yaml

from orchestrator.images.compose import INTERFACE, project_text, service
from orchestrator.images.docker import docker
from orchestrator.job.request.images import default_image
from tests.support.docker import CHECKOUT, base_image

ALGORITHM = {"TrainingImage": "parts:7", "ContainerEntrypoint": ["python3", "a.pyz"], "ContainerArguments": ["train"]}


def test_the_example_is_in_step_with_the_generator():
    example = yaml.safe_load((CHECKOUT / "container" / "compose.yaml").read_text())
    from_the_job = {"image", "pull_policy", "entrypoint", "command", "environment", "volumes"}
    in_place_of_a_job = {"build", "command", "working_dir", "volumes", "configs"}
    assert list(example["services"]) == ["algo-1", "algo-2"]
    for host, written in example["services"].items():
        generated = service(host, ALGORITHM, Path("/tree"), {}, [])
        assert {key: written[key] for key in written.keys() - in_place_of_a_job} == {
            key: generated[key] for key in generated.keys() - from_the_job
        }
        resources = json.loads(example["configs"][written["configs"][0]["source"]]["content"])
        assert resources == {"current_host": host, "hosts": ["algo-1", "algo-2"], "network_interface_name": INTERFACE}


def test_the_dockerfiles_default_base_is_aws_image():
    default = re.search(r"^ARG BASE_IMAGE=(.*)", (CHECKOUT / "container" / "Dockerfile").read_text(), re.M)
    assert default[1] == default_image("us-east-1", gpu=True)


def test_an_image_without_overrides_is_started_with_train():
    settings = service("algo-1", {"TrainingImage": "parts:7"}, Path("/tree"), {}, [])
    assert settings["command"] == ["train"] and "entrypoint" not in settings


@pytest.mark.heavy
def test_compose_reads_each_nodes_gpus_and_an_isolated_network():
    base_image()
    shares = {"algo-1": ["0", "1"], "algo-2": []}
    services = {host: service(host, ALGORITHM, Path("/tree"), {}, gpus) for host, gpus in shares.items()}
    text = project_text(services, isolated=True)
    project = json.loads(docker("compose", "-p", "gpus", "-f", "-", "config", "--format=json", stdin=text))
    first, second = project["services"].values()
    assert first["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["0", "1"]
    assert "deploy" not in second and second["environment"] == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert project["networks"]["default"]["internal"]


@pytest.mark.heavy
def test_values_reach_a_container_as_typed(tmp_path):
    values = ["$HOME", "${HOME}", "${X:?no}", "$$", "a$", "it's", '"q"', "\\n", "1e-3", "007", "NO", "null", "", " a "]
    values += ["a: b #c", "{x}", "two\nlines\r", "tab\t", "é 😀 \x7f\x85\u2028", "x " * 250]
    environment = {f"VALUE_{index}": value for index, value in enumerate(values)}
    root = tmp_path / "a $HOME, b:c"
    root.mkdir()
    script = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('/opt/ml/seen', 'w'))"
    entrypoint = ["python3", "-c", script]
    algorithm = {"TrainingImage": base_image(), "ContainerEntrypoint": entrypoint, "ContainerArguments": values}
    text = project_text({"algo-1": service("algo-1", algorithm, root, environment, [])}, isolated=False)
    compose = ["compose", "-p", f"test-{uuid.uuid4().hex}", "-f", "-"]
    try:
        docker(*compose, "up", stdin=text)
    finally:
        docker(*compose, "down", stdin=text)
    arguments, variables = json.loads((root / "seen").read_text())
    assert arguments == values
    assert {name: variables[name] for name in environment} == environment
