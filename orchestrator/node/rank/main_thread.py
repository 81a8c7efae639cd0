"""Tells which call a rank's main thread is in, from its stack (innermost first) and the names on its current line."""

import re
from collections.abc import Collection, Sequence

from orchestrator.diagnosis.tracebacks import Frame

JOINING = ("init_process_group", "new_group")
_C10D = "/torch/distributed/distributed_c10d.py"
_PICKLING = ("_object_to_tensor", "_tensor_to_object")
_WRAPPING_A_MODEL = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")
_WAITING_MODULES = re.compile(
    r"/python3\.[0-9]+/(?:(?:threading|queue|selectors|socket|ssl|subprocess)\.py$|multiprocessing/|concurrent/)"
)
_SLEEPING = {"sleep", "acquire"}
_SYNCHRONIZING = {"item", "cpu", "tolist", "synchronize"}


def may_wait_for_ranks(frames: Sequence[Frame], names: Collection[str]) -> bool:
    """Return False if the thread is in a native call that is known not to be torch's, such as a sleep or a lock."""
    return not _SLEEPING.intersection(names) and not (frames and _WAITING_MODULES.search(frames[0].file))


def joining_call(frames: Sequence[Frame]) -> str:
    """Return the name of the call in which the thread is creating a process group, or an empty string."""
    return next((frame.function for frame in frames if frame.function in JOINING and _C10D in frame.file), "")


def blocking_call(
    frames: Sequence[Frame], names: Collection[str], backend: str, *, recorded: bool, has_sent: bool
) -> str:
    """Name the call in which a thread that is held in native code waits for other ranks, or return an empty string.

    This finds the waits that the Flight Recorder may not show: send and recv on Gloo, NCCL's connecting at first use,
    leaving a group, and every wait where collectives are not `recorded`.
    """
    if not frames or not backend or frames[0].function in _PICKLING:
        return ""
    if frames[0].file.endswith(_C10D):
        public = [frame.function for frame in frames if _C10D in frame.file and not frame.function.startswith("_")]
        return public[-1] if public else "a coalesced collective"
    if frames[0].function in _WRAPPING_A_MODEL:
        return "DistributedDataParallel()"
    if functional := [frame for frame in frames[:3] if frame.file.endswith("/_functional_collectives.py")]:
        return functional[0].function
    if backend == "nccl" and frames[0].function == "empty_cache":  # it holds the GIL, so nothing else can be read
        return "empty_cache"
    if has_sent and "wait" in names and "os" not in names:  # a native method: that of what isend or irecv returned
        return "wait"
    if not recorded and "/torch/autograd/" in frames[0].file and frames[0].function.endswith("backward"):
        return "backward"
    synchronizes = _SYNCHRONIZING.intersection(names) or frames[0].function == "synchronize"
    return "a call that waits for the GPU" if not recorded and backend == "nccl" and synchronizes else ""
