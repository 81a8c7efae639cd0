"""Reads Python's tracebacks, also truncated, flattened or interleaved: which exception, and at which user's line."""

import re
from dataclasses import dataclass
from typing import NamedTuple

KEY_PHRASES = """
    traceback (most recent | file * line | during handling of the above | was the direct cause | exception ignored
    logging error | stopiteration | exception in thread
"""

_FRAME = re.compile(
    r'File "([^"]{1,400})", line (\d{1,7})(?:, in \S{1,200})?'
    r"|^ {0,4}(?:File )?([/~]\S{1,400}\.py):(\d{1,7}),? in\b"  # as Rich and IPython print one
)
_SOURCE = re.compile(r"-{0,4}> \d| {2,6}\d{1,5} {1,64}[a-z#\")]|.{0,8}❱| {0,8}\d{1,5} │| {0,64}(?:raise|except) [\w(]")
_NAMED_ERROR = re.compile(
    r"(?<![\w.])(?<!except )(?<!raise )((?:\w{1,64}\.){0,8}(?:[A-Z]\w{0,64})?(?:Error|Exception))"
    r"(?:: (?! *\d+\.\d+(?:$|[, ]))|:?$)"  # one with a number is a metric
)
_ANY_CLASS = re.compile(r" ?((?:\w{1,64}\.){0,8}[A-Z][a-z]\w{0,64})(?:: |$)")
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python|^<|/bin/|/torch/|/sm_drivers/")
_LAUNCHER = re.compile(r"distributed/(?:elastic|launch|run\.py)|commands/launch|/sagemaker\w{0,20}/|/sm_drivers/")
_PLUMBING = re.compile(r"/multiprocessing/(?!spawn|process|pool)|/queue\.py|pin_memory\.py|/wandb/|/threading\.py")
_CHAIN = ("During handling of the above exception", "was the direct cause of the following")
# Launchers try SSH until a node answers, and log each failure in full.
_HARMLESS = ("Exception ignored in", "Exception in thread", "--- Logging error ---", "_run_finalizers", "/paramiko/")
_WARNED = re.compile(r" ?W\d{4} \d\d:")  # torch.compile logs the errors that it falls back from
_WRAPPERS = (
    "ChildFailedError",
    "CalledProcessError",
    "AlgorithmError",
    "ScriptError",
    "StatusException",
    "RaisedException",
    "ClientError",
)


class Raised(NamedTuple):
    """An exception in a log."""

    name: str
    start: int  # of its name in the record
    file: str  # of its deepest frame; empty without a traceback
    where: str | None  # the deepest of the user's own frames
    chained: bool  # it was raised while the one before was handled
    harmless: bool  # Python printed it and went on

    @property
    def is_secondary(self) -> bool:
        """Whether it is a launcher's report that its child failed, or plumbing that breaks when any process dies."""
        return bool(_LAUNCHER.search(self.file) or _PLUMBING.search(self.file)) or (
            self.name.endswith(_WRAPPERS) and not self.where
        )


@dataclass
class Traceback:
    """What one process has printed since its last exception."""

    file: str = ""
    where: str | None = None
    since_frame: int = 0  # records
    chained: bool = False
    harmless: bool = False

    def without_code(self, text: str) -> str:
        """Note a record's frame, and return it without frames and quoted source, which may mention any error."""
        self.since_frame += 1
        self.chained |= any(mark in text for mark in _CHAIN)
        self.harmless |= any(mark in text for mark in _HARMLESS)
        if frame := _FRAME.search(text):
            self.file, self.since_frame = frame[1] or frame[3], 0
            if not _LIBRARY.search(self.file):
                self.where = f"{self.file}:{frame[2] or frame[4]}"
            return text[frame.end() :]
        is_source = _SOURCE.match(text) or (self.file and self.since_frame == 1 and text.startswith("    "))
        return "" if is_source and not _NAMED_ERROR.search(text) else text

    def exception_in(self, text: str) -> Raised | None:
        """Return the exception that a record states. Of several, it is the first that does not just wrap another."""
        names = [named for named in _NAMED_ERROR.finditer(text) if named[1] != "Error"]
        named = min(names, key=lambda named: named[1].endswith(_WRAPPERS), default=None)
        if not named and self.file and self.since_frame in (1, 2, 3):
            named = _ANY_CLASS.match(text)
        if not named:
            return None
        own_traceback = len(names) < 2 or named is names[0]
        file, where = (self.file, self.where) if own_traceback else ("", None)
        raised = Raised(named[1], named.start(), file, where, self.chained, self.harmless or bool(_WARNED.match(text)))
        self.file, self.where, self.chained, self.harmless = "", None, False, False
        return raised
