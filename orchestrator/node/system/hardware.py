"""The node's GPUs, EFA and memory."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from orchestrator.node.scripts.probe.fork_safety import FORK_SAFE, wants_huge_pages
from orchestrator.node.system.processes import ProcessManager

COMPAT_SWITCH = "ORCHESTRATOR_CUDA_COMPAT"

_COMPAT = Path("/usr/local/cuda/compat")
_DRIVER = Path("/proc/driver/nvidia/version")


async def list_gpus(children: ProcessManager) -> list[str]:
    """Return the index or UUID of each GPU that ranks may use. Raises OSError if GPUs exist and the driver fails."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    exit_code, listing = await children.capture(["nvidia-smi", "--list-gpus"], 120)
    if exit_code and glob.glob("/dev/nvidia[0-9]*"):
        raise OSError(f"nvidia-smi failed: {listing.strip() or 'no answer'}")
    present = re.findall(r"^GPU ([0-9]+):", listing, re.MULTILINE)
    return present if visible is None or not present else [name.strip() for name in visible.split(",")]


async def gpu_use(children: ProcessManager, gpus: list[str]) -> list[float] | None:
    """Return each GPU's utilization from 0 to 1, or None if it cannot be read."""
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={','.join(gpus)}"]
    with contextlib.suppress(OSError, ValueError):
        exit_code, answer = await children.capture(query, 5)
        if exit_code == 0 and answer.split():
            return [float(percent) / 100 for percent in answer.split()]
    return None


def has_efa() -> bool:
    return bool(glob.glob("/dev/infiniband/uverbs*"))


def describe_efa() -> str:
    if not has_efa():
        return "no EFA device"
    folders = ["/opt/amazon/ofi-nccl/lib*", "/opt/amazon/ofi-nccl/lib/*", "/opt/aws-ofi-nccl/lib", "/usr/local/lib"]
    folders += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    if any(glob.glob(f"{folder}/libnccl-net*.so*") for folder in folders):
        return "EFA available: the device and NCCL's plugin are both here"
    return "an EFA device, but no NCCL plugin for it was found in the image, so NCCL will use TCP"


def efa_defaults(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return the variable that turns on fork support, unless a step's variables or NCCL's files decide otherwise."""
    users_file = folder / (variables.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))
    chosen = {**_nccl_conf(users_file), **variables}
    return {} if FORK_SAFE in chosen or wants_huge_pages(chosen) else {FORK_SAFE: "1"}


def _nccl_conf(users_file: Path) -> dict[str, str]:
    """Read the variables that NCCL sets from its configuration files, before it loads libfabric."""
    variables: dict[str, str] = {}
    for file in (Path("/etc/nccl.conf"), users_file):
        with contextlib.suppress(OSError):
            variables.update(re.findall(r"^(\w+)=(.*)", file.read_text(errors="replace"), re.MULTILINE))
    return variables


def cuda_compat_folder(compat: Path = _COMPAT, driver: Path = _DRIVER) -> Path | None:
    """Return the image's own driver libraries, if they are newer than the host's. They do not suit every GPU."""
    if os.environ.get(COMPAT_SWITCH, "").lower() in ("0", "false", "no", "off"):
        return None
    try:
        in_image = re.search(r"\.so\.([0-9]+(?:\.[0-9]+)+)$", os.readlink(compat / "libcuda.so.1"))
        on_host = re.search(r"Kernel Module(?: for \S+)? +([0-9]+(?:\.[0-9]+)+)", driver.read_text())
    except OSError:
        return None
    if not in_image or not on_host:
        return None
    image_version, host_version = ([int(part) for part in found[1].split(".")] for found in (in_image, on_host))
    return compat if host_version < image_version else None


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_bytes(folder: Path | str) -> int | None:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return None


def out_of_memory_kills() -> int | None:
    """Return how many processes the kernel has killed for memory since it booted."""
    try:
        match = re.search(r"^oom_kill ([0-9]+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def network_bytes(interface: str) -> int | None:
    """Return the bytes that an interface has received and sent."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == interface:
                return int(counters.split()[0]) + int(counters.split()[8])
    return None
