"""The Flight Recorder of torch 2.2 to 2.4, which has no status and no names of groups.

Its entries also borrow memory from their operations. That of a send or receive gives a garbled name, and that of an
operation which is coalesced or captured makes a dump crash the process. So those calls are watched for.
"""

import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .hooks import no_lazy_imports, observed
from .positions import read_positions


class OldFlightRecorder:
    """Reads the dumps of these releases, until the script makes a call after which that is unsafe."""

    SIZE = "500"  # entries; they are unpickled in Python

    def __init__(self) -> None:
        self.why_unreadable = ""
        self._groups: list[tuple[str, int]] = []  # in the order made, which is how entries number them
        self._torch = sys.modules["torch._C._distributed_c10d"]
        group, graph = self._torch.ProcessGroup, sys.modules["torch._C"]._CUDAGraph
        hooks = [
            (group, "_start_coalescing", lambda *_, **__: self._give_up("batched or coalesced operations")),
            (graph, "capture_begin", lambda *_, **__: self._give_up("CUDA graphs")),
            (group, "allgather", lambda _, outputs, *__: self._check_sizes(outputs[0])),
            (group, "reduce_scatter", lambda _, __, inputs, *___: self._check_sizes(inputs[0])),
        ]
        for owner, name, before in hooks:
            setattr(owner, name, observed(getattr(owner, name), before))

    def note_group(self, name: str, identity: int) -> None:
        if (name, identity) not in self._groups:
            self._groups.append((name, identity))

    def read(
        self, groups: Mapping[str, Sequence[int]], rank: int, numbers: Mapping[str, int], has_sent: bool
    ) -> dict[str, Any]:
        """Return the rank's positions. `numbers` has each living group's count of operations."""
        with no_lazy_imports():
            dump = _unpickle(self._torch._dump_nccl_trace())
        names = [name for name, _ in self._groups]
        return read_old_record(dump, names, numbers, groups, rank, has_sent)

    def _check_sizes(self, tensors: Sequence[Any]) -> None:
        if len({tuple(tensor.shape) for tensor in tensors}) > 1:
            self._give_up("collectives of uneven sizes")

    def _give_up(self, what: str) -> None:
        self.why_unreadable = f"before torch 2.5, the Flight Recorder cannot be read safely after {what}"


def read_old_record(
    dump: Any,
    names: Sequence[str],
    numbers: Mapping[str, int],
    groups: Mapping[str, Sequence[int]],
    rank: int,
    has_sent: bool,
) -> dict[str, Any]:
    """Convert an old dump's entries to the newer form, and return the positions in them.

    `names` has the groups in the order that they were made.
    """
    entries = []
    for index, entry in enumerate(dump.get("entries", []) if isinstance(dump, dict) else dump):
        name = names[entry["pg_id"]] if entry["pg_id"] < len(names) else ""
        number = entry.get("collective_seq_id", entry.get("seq_id"))
        entry = {"process_group": [name], **entry, "collective_seq_id": number, "record_id": index}
        if has_sent and "is_p2p" not in entry:  # any of them may be a send, with a name from freed memory
            entry["profiling_name"] = "nccl:a collective, send or recv"
        entries.append({**entry, "state": "completed" if entry["state"] == "completed" else "scheduled"})
    positions = read_positions(entries, groups, rank)
    for position in positions:
        # A group that came and went unseen would have shifted the names.
        if "sender" not in position and (
            has_sent or numbers.get(position["group"], position["entered"]) != position["entered"]
        ):
            position["comparable"] = False
    return {"positions": positions, "whole_record": False}


def _unpickle(data: bytes) -> Any:
    """Load a dump whose strings may be garbled, and so not valid UTF-8."""
    import pickle

    class Tolerant(pickle._Unpickler):
        """Replaces the bytes of a string that do not decode."""

        def load_text(self: Any) -> None:
            self.append(self.read(int.from_bytes(self.read(4), "little")).decode(errors="replace"))

        dispatch = {**pickle._Unpickler.dispatch, pickle.BINUNICODE[0]: load_text}  # noqa: RUF012

    return Tolerant(io.BytesIO(data)).load()
