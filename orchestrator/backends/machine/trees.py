"""Each node's `/opt/ml` tree: filled from the request before it starts, and merged with the others' afterwards."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.backends.machine.bucket import stored_files
from orchestrator.backends.machine.files import files_below, unlock_folders
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.layout import Layout
from orchestrator.contract.names import name_some, natural_key

_ONLY_GROUP = "homogeneousCluster"


def hosts_of(request: dict[str, Any]) -> list[str]:
    return sorted((host for group in _groups_of(request) for host in group["hosts"]), key=natural_key)


def _groups_of(request: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the instance groups as resourceconfig.json lists them, with hosts sorted as text, as AWS documents."""
    resources, numbers = request["ResourceConfig"], count(1)
    return [
        {
            "instance_group_name": group.get("InstanceGroupName", _ONLY_GROUP),
            "instance_type": group.get("InstanceType", "local"),
            "hosts": sorted(f"algo-{next(numbers)}" for _ in range(group.get("InstanceCount", 0))),
        }
        for group in resources.get("InstanceGroups", [resources])
    ]


def channel_uris(request: Mapping[str, Any]) -> dict[str, str | None]:
    """Return each channel's S3 URI, or None for a file system."""
    return {
        channel["ChannelName"]: channel["DataSource"].get("S3DataSource", {}).get("S3Uri")
        for channel in request.get("InputDataConfig", ())
    }


def fill_tree(layout: Layout, host: str, request: dict[str, Any], interface: str) -> None:
    for folder in (layout.config, layout.model, layout.output, layout.checkpoints):
        folder.mkdir(parents=True)
    hosts = hosts_of(request)
    channels = {}
    for channel in request["InputDataConfig"]:
        name, source = channel["ChannelName"], channel["DataSource"]["S3DataSource"]
        distribution = source.get("S3DataDistributionType", "FullyReplicated")
        files = sorted(stored_files(source["S3Uri"]).items())
        if distribution == "ShardedByS3Key":
            files = files[hosts.index(host) :: len(hosts)]
        try:
            copy_files(files, layout.channels / name)
        except OSError as error:
            raise OrchestratorError(f"input {name} could not be copied to {host}: {error}") from error
        channels[name] = {"TrainingInputMode": "File", "S3DistributionType": distribution, "RecordWrapperType": "None"}
        if "ContentType" in channel:
            channels[name]["ContentType"] = channel["ContentType"]
    groups = _groups_of(request)
    own_group = next(group for group in groups if host in group["hosts"])
    resources = {
        "current_host": host,
        "hosts": sorted(hosts),
        "network_interface_name": interface,
        "current_instance_type": own_group["instance_type"],
        "current_group_name": own_group["instance_group_name"],
        "instance_groups": groups,
    }
    configs = {"resourceconfig": resources, "inputdataconfig": channels}
    if "CheckpointConfig" in request:
        layout.checkpoint_config.write_text(json.dumps({"LocalPath": str(Layout().checkpoints)}))
    for name, config in {**configs, "hyperparameters": request.get("HyperParameters", {})}.items():
        (layout.config / f"{name}.json").write_text(json.dumps(config))


def copy_files(files: Iterable[tuple[str, Path]], folder: Path) -> None:
    """Copy the files' contents only, as S3 would. Links would let a node write to the original."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)


def merge_results(layouts: dict[str, Layout], results: Path) -> list[str]:
    """Move every node's model and output into `results`, and return warnings."""
    clashes = []
    for host, layout in layouts.items():
        # An agent that was killed has not moved its output under its own name.
        own = layout.output / host
        output = own if list(layout.output.glob("*")) == [own] and own.is_dir() else layout.output
        _move_files(output, results / "output" / host)
        for name in _move_files(layout.model, results / "model"):
            _move(layout.model / name, results / "output" / host / "model" / name)
            clashes.append(name)
    if clashes:
        return [f"several nodes left {name_some(clashes)} in the model; the later ones' copies are in their output"]
    return []


def _move_files(source: Path, target: Path) -> list[str]:
    """Move the files, and return the names of those that stayed because the target has that name already."""
    unlock_folders(source)
    return [name for name, path in list(files_below(source)) if not _move(path, target / name)]


def _move(source: Path, target: Path) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        return False
    if os.path.lexists(target):
        return False
    source.rename(target)
    return True
