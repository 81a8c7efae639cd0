"""Reads which rank was in which collective, from the messages of NCCL's watchdog and of torch's own checks."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from orchestrator.contract.names import name_ranks

KEY_PHRASES = "joined but didn't finish | didn't join | last enqueued | missing ranks"

_MOST = 20_000
_WORK = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,12}), )?OpType=(\w{1,40})(?:, NumelIn=(\d{1,18}))?")
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(\d{1,12}),? ?)?OpType=(\w{1,40})(?:, TensorShape=(\[[\d, ]{0,80}\]))?"
)
_COUNTERS = re.compile(r"last enqueued (?:NCCL )?work: (-?\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})", re.I)
_ABSENT = re.compile(
    r"Ranks? ([\d, ]{1,400}) failed to pass monitoredBarrier|\[([\d, ]{1,400})\] finished collective #\d+, but didn't"
    r"|missing ranks:? \[?([\d, ]{1,400})|retrieving ncclUniqueId from \[(\d{1,6})\]"
)
_SAME_DEVICE = re.compile(r"Duplicate GPU detected : rank (\d{1,6}) and rank (\d{1,6})")
_OTHER_MODEL = re.compile(r"but Rank (\d{1,6}) has \d{1,9} params, while rank (\d{1,6}) has inconsistent")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_UNEVEN = ("ALLTOALL", "ALLTOALL_BASE", "GATHER", "SCATTER")  # their sizes may differ between ranks


class LoggedCollective(NamedTuple):
    """One collective as a log describes it. What the log does not give is empty."""

    sequence: str
    operation: str
    size: str

    def __str__(self) -> str:
        return self.operation.strip("_") + (f" #{self.sequence}" if self.sequence else "")


class Collectives:
    """The first collective that each rank was reported in, and the ranks that other ranks' errors name."""

    def __init__(self) -> None:
        self.calls: dict[int, LoggedCollective] = {}
        self.quotes: dict[LoggedCollective, str] = {}
        self.absent: set[int] = set()  # named by another rank, or with nothing enqueued when the others gave up
        self.sharing_a_gpu: set[int] = set()
        self._other_model: dict[int, int] = {}  # each rank, and the first whose model differs from its own

    def read(self, rank: int | None, text: str) -> None:
        if len(self.calls) + len(self.absent) + len(self.sharing_a_gpu) + len(self._other_model) > _MOST:
            return
        if rank is not None and (work := _WORK.search(text)) and work[2] not in _POINT_TO_POINT:
            self._note(
                rank, LoggedCollective(work[1] or "", work[2], "" if work[2] in _UNEVEN else work[3] or ""), text
            )
        for named, sequence, operation, shape in _FINGERPRINT.findall(text):
            self._note(int(named), LoggedCollective(sequence, operation, shape), text)
        if rank is not None and (counters := _COUNTERS.search(text)) and counters[1] == counters[2]:
            self.absent.add(rank)
        if absent := _ABSENT.search(text):
            self.absent.update(int(number) for number in re.findall(r"\d{1,6}", absent[absent.lastindex or 0]))
        if pair := _SAME_DEVICE.search(text):
            self.sharing_a_gpu.update(map(int, pair.groups()))
        if pair := _OTHER_MODEL.search(text):
            self._other_model[int(pair[1])] = int(pair[2])

    def disagree(self) -> bool:
        """Whether ranks were in different calls at one sequence number. Old versions of torch print no number."""
        return len({call.sequence for call in self.quotes}) < len(self.quotes)

    def minority(self) -> list[int]:
        """Return the ranks outside the most common call. In a tie, nobody can be cleared."""
        groups = sorted(self._groups().values(), key=len, reverse=True)
        tie = len(groups) > 1 and len(groups[0]) == len(groups[1])
        return sorted(rank for group in groups[0 if tie else 1 :] for rank in group)

    def odd_models(self) -> list[int]:
        """Return the ranks whose model most others call different."""
        named = Counter(self._other_model.values())
        most = max(named.values(), default=0)
        return sorted(rank for rank, count in named.items() if count == most)

    def who_was_where(self) -> str:
        groups = sorted(self._groups().items(), key=lambda group: len(group[1]))[:4]
        same_name = len({str(call) for call, _ in groups}) < len(groups)
        return "; ".join(
            f"{name_ranks(ranks)} in {call}" + (f" of size {call.size}" if same_name else "") for call, ranks in groups
        )

    def _note(self, rank: int, call: LoggedCollective, text: str) -> None:
        if rank not in self.calls:
            self.calls[rank] = call
            self.quotes.setdefault(call, text[:400])

    def _groups(self) -> dict[LoggedCollective, list[int]]:
        groups = defaultdict(list)
        for rank, call in self.calls.items():
            groups[call].append(rank)
        return groups
