"""Reads the job's hosts from SageMaker's config files."""

import json
import os
from dataclasses import dataclass
from typing import Any

from orchestrator.contract.layout import PEERS_VARIABLE, ROOT_VARIABLE, Layout
from orchestrator.contract.names import natural_key
from orchestrator.node.failure import JobFailure, failure

PEER_PORT = 7711


@dataclass(frozen=True)
class Topology:
    """The hosts that train together, and which of them this node is."""

    host: str
    hosts: list[str]  # the leader first
    interface: str
    endpoints: dict[str, tuple[str, int]]  # where each host's agent listens
    resources: dict[str, Any]  # resourceconfig.json as it was
    publishes: bool = True  # false on a node that its job has left out of the training

    @property
    def leader(self) -> str:
        return self.hosts[0]

    @property
    def is_leader(self) -> bool:
        return self.host == self.leader

    @property
    def node_rank(self) -> int:
        return self.hosts.index(self.host)


def read_config(layout: Layout, name: str, required: bool = False) -> dict[str, Any]:
    """Read a JSON file of input/config/. A missing one counts as empty, unless it is `required`."""
    path = layout.config / name
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        if not required:
            return {}
        advice = (
            "SageMaker writes this file when it starts a training job. To run on your own machine, use "
            f"`orchestrator submit JOB.yaml --on local`, or set {ROOT_VARIABLE} to a folder that holds input/config/."
        )
        raise failure("bad-config", None, f"{path} does not exist", advice) from None
    except (OSError, ValueError) as error:
        raise failure("bad-config", None, f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise failure("bad-config", None, f"{path} does not hold a JSON object")
    return values


def read_topology(layout: Layout, training_groups: list[str]) -> Topology:
    """Read resourceconfig.json. `training_groups` names the instance groups that train together; none means all."""
    resources = read_config(layout, "resourceconfig.json", required=True)

    def malformed(what: str) -> JobFailure:
        return failure("bad-config", None, f"{layout.config / 'resourceconfig.json'}: {what}")

    host, hosts, interface = (resources.get(key) for key in ("current_host", "hosts", "network_interface_name"))
    if not isinstance(hosts, list) or not hosts or not all(isinstance(name, str) and name for name in hosts):
        raise malformed("`hosts` must be a list of names")
    if not isinstance(host, str) or host not in hosts:
        raise malformed(f"`current_host` is {json.dumps(host)}, which is not one of `hosts`")
    if len(hosts) == 1:
        interface = interface or "lo"
    if not isinstance(interface, str) or not interface:
        raise malformed("`network_interface_name` is missing")
    try:
        groups = [group for group in resources.get("instance_groups") or () if training_groups]
        trainers = [
            name for group in groups if group["instance_group_name"] in training_groups for name in group["hosts"]
        ]
    except (KeyError, TypeError):
        raise malformed("each of `instance_groups` needs `instance_group_name` and `hosts`") from None
    left_out = bool(trainers) and host not in trainers
    hosts = sorted({host} if left_out else set(trainers or hosts), key=natural_key)
    return Topology(host, hosts, interface, _endpoints(hosts), resources, publishes=not left_out)


def _endpoints(hosts: list[str]) -> dict[str, tuple[str, int]]:
    """Return the address and port of each host's agent. A local run overrides them through a variable."""
    if PEERS_VARIABLE not in os.environ:
        return {host: (host, PEER_PORT) for host in hosts}
    try:
        peers = json.loads(os.environ[PEERS_VARIABLE])
        split = {host: peers[host].rpartition(":") for host in hosts}
        return {host: (address, int(port)) for host, (address, _, port) in split.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        what = f'{PEERS_VARIABLE} must give every host\'s address, as in {{"algo-1": "127.0.0.1:40001"}}'
        raise failure("bad-config", None, what) from None
