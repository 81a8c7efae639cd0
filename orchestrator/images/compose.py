"""A Compose project that runs an image as SageMaker does, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from orchestrator.contract.checkpoints import STORE_VARIABLE
from orchestrator.contract.layout import SAGEMAKER_ROOT, STOP_GRACE_SECONDS

INTERFACE = "eth0"
STORE = "/opt/orchestrator-store"  # under `sync: agent`, where a container finds the stand-in for S3
SHARED_MEMORY = "16gb"  # a ceiling, not a reservation; Docker's own 64 MB kills data loaders


def node_settings(host: str) -> dict[str, Any]:
    """Return the settings that make a container like a SageMaker node. container/compose.yaml has the same."""
    return {
        "hostname": f"ip-10-0-0-{host.rpartition('-')[2]}",  # only the service's name is algo-N
        "init": False,  # the agent is PID 1
        "shm_size": SHARED_MEMORY,
        "stop_grace_period": f"{STOP_GRACE_SECONDS}s",
    }


def service(
    host: str, algorithm: Mapping[str, Any], root: Path, environment: Mapping[str, str], gpus: Sequence[str]
) -> dict[str, Any]:
    """Return one node's service. `algorithm` is a request's AlgorithmSpecification, and `root` becomes /opt/ml."""
    entrypoint = algorithm.get("ContainerEntrypoint")
    settings = {
        **node_settings(host),
        "image": algorithm["TrainingImage"],
        "pull_policy": "never",
        "command": algorithm.get("ContainerArguments", [] if entrypoint else ["train"]),
        "environment": dict(environment),
        "volumes": [_mount(str(root), SAGEMAKER_ROOT)],
    }
    if store := environment.get(STORE_VARIABLE):
        settings["volumes"].append(_mount(store, STORE))
        settings["environment"][STORE_VARIABLE] = STORE
    if entrypoint:
        settings["entrypoint"] = entrypoint
    if gpus:
        devices = [{"driver": "nvidia", "device_ids": list(gpus), "capabilities": ["gpu"]}]
        settings["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    else:  # where NVIDIA's runtime is the default, a CUDA image would take every GPU
        settings["environment"]["NVIDIA_VISIBLE_DEVICES"] = "void"
    return settings


def project_text(services: Mapping[str, Any], *, isolated: bool) -> str:
    """Return the project's YAML, in which Compose neither interpolates a value nor reads it as a number."""
    project = {"services": dict(services), "networks": {"default": {"internal": isolated}}}
    return yaml.dump(project, Dumper=_Literal, sort_keys=False, width=1 << 30)


def _mount(source: str, target: str) -> dict[str, Any]:
    """Return a bind mount that fails on another machine's daemon, which would otherwise mount an empty folder."""
    return {"type": "bind", "source": source, "target": target, "bind": {"create_host_path": False}}


class _Literal(yaml.SafeDumper):
    """A YAML dumper that quotes every string and escapes its dollar signs."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text.replace("$", "$$"), style='"')


_Literal.add_representer(str, _Literal.represent_text)
