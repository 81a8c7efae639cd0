"""This machine's GPUs, and each node's share of them."""

import os
import subprocess


def visible_gpus() -> list[str]:
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        present = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return present
    return [gpu for gpu in map(str.strip, allowed.split(",")) if gpu in present or gpu.startswith(("GPU-", "MIG-"))]


def share_gpus(gpus: list[str], nodes: int, procs_per_node: int | None) -> list[list[str]]:
    """Give each node an equal share, or none at all if a rank would have none: NCCL refuses two ranks on one GPU."""
    per_node = len(gpus) // nodes
    if per_node < (procs_per_node or 1):
        per_node = 0
    return [gpus[node * per_node : (node + 1) * per_node] for node in range(nodes)]
