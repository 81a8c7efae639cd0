"""The node's stdout. Nothing else writes to it, and a slow reader holds up only the programs that print."""

import os
import select
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from orchestrator.contract.events import Event
from orchestrator.contract.loglines import AGENT, plain_text, tag_line
from orchestrator.contract.verdict import Verdict
from orchestrator.node.log.redaction import Secrets

_BACKLOG_LIMIT = 1 << 20
_FLUSH_TIMEOUT = 30.0


class Console:
    """Writes tagged lines and events to stdout, through a backlog and a thread of its own. It is thread-safe."""

    def __init__(self, run: str, descriptor: int = 1) -> None:
        self.run = run
        self.node = ""
        self.event_file: Path | None = None
        self.held_up_at = float("-inf")  # when a program last had to wait for the reader, by time.monotonic
        self.secrets = Secrets()
        self.on_relay: Callable[[str, list[str]], None] = lambda source, lines: None
        self._descriptor = descriptor
        self._attempt = 0
        self._sequence = 0
        self._printed_verdict: Verdict | None = None
        self._backlog: list[bytes] = []
        self._unwritten = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, daemon=True).start()

    def label_attempt(self, number: int) -> None:
        """Put this attempt's number on the events from here on."""
        self._attempt = number

    def hide(self, values: Iterable[str]) -> None:
        """Redact these secrets from here on."""
        self.secrets.hide(values)

    def redact(self, text: str) -> str:
        return self.secrets.redact(text)

    def relay(self, source: str, lines: list[str]) -> None:
        """Write a program's output, and block while the backlog is full. Call it from the thread that reads it."""
        with self._changed:
            while self._unwritten > _BACKLOG_LIMIT:
                self.held_up_at = time.monotonic()
                self._changed.wait(0.5)
        self._add(tag_line(source, line) for line in lines)
        self.on_relay(source, lines)

    def announce(self, source: str, *lines: str) -> None:
        """Write the agent's own lines under the tag of `source`, without blocking."""
        self._add(tag_line(source, plain_text(self.redact(line))) for line in lines)

    def info(self, *lines: str) -> None:
        self.announce(AGENT, *lines)

    def print_verdict(self, heading: str, verdict: Verdict) -> None:
        """Write a verdict as text, with no event."""
        if heading == "verdict":  # it may be printed before the restart is decided, and is not repeated then
            if verdict is self._printed_verdict:
                return
            self._printed_verdict = verdict
        evidence = [f"  {line}" for line in verdict.evidence]
        self.info(f"{heading}: [{verdict.cause}] {verdict.summary}", *evidence, f"  Fix: {verdict.advice}")

    def warn(self, verdict: Verdict) -> None:
        self.print_verdict("warning", verdict)
        self.event("warning", verdict=verdict.to_dict())

    def log_verdict(self, verdict: Verdict, *, restart: bool, reason: str, stalled_seconds: float = 0) -> None:
        """Write a verdict and the decision on a restart, as text and as an event."""
        self.print_verdict("verdict", verdict)
        self._printed_verdict = None
        self.info(f"{'restarting' if restart else 'not restarting'}: {reason}")
        reason = self.redact(reason)  # it may quote a second failure
        self.event(
            "verdict", verdict=verdict.to_dict(), restart=restart, reason=reason, stalled_seconds=stalled_seconds
        )

    def event(self, kind: str, **data: Any) -> None:
        """Write an event to stdout, and append it to `event_file` if that is set."""
        if data.get("verdict"):
            data["verdict"] = self.secrets.redact_verdict(Verdict.from_dict(data["verdict"])).to_dict()
        with self._changed:
            line = Event(kind, self.run, self.node, self._attempt, self._sequence, time.time(), data).to_line()
            self._sequence += 1
            self._add([line])
        if self.event_file:
            try:
                with open(self.event_file, "a") as file:
                    file.write(line + "\n")
            except OSError:
                pass  # a full disk costs only this copy

    def move_event_file(self, folder: Path) -> None:
        """Move the event file into `folder`, under another name if the script has taken its own."""
        if self.event_file and self.event_file.exists():
            taken = (folder / self.event_file.name).exists()
            self.event_file = Path(
                shutil.move(self.event_file, folder / "orchestrator-events.jsonl" if taken else folder)
            )

    def flush(self) -> None:
        """Wait until the backlog is written, or the reader has stopped taking it."""
        with self._changed:
            while self._unwritten and self._changed.wait(_FLUSH_TIMEOUT):
                pass

    def _add(self, lines: Iterable[str]) -> None:
        block = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        with self._changed:
            self._backlog.append(block)
            self._unwritten += len(block)
            self._changed.notify_all()

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                left, self._backlog = memoryview(b"".join(self._backlog)), []
            while left:
                count = self._write(left[: 1 << 16])
                left = left[count:]
                with self._changed:
                    self._unwritten -= count
                    self._changed.notify_all()

    def _write(self, block: memoryview) -> int:
        """Write some of a block, and return how many bytes are done with."""
        try:
            return os.write(self._descriptor, block)
        except BlockingIOError:
            select.select([], [self._descriptor], [])
            return 0
        except OSError:
            return len(block)  # nobody reads any more, which is no reason to end a job
