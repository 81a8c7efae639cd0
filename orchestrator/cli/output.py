"""A verb's output. Text is never read as markup, and is plain unless it goes to a terminal."""

import json
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.contract.loglines import plain_text

if TYPE_CHECKING:
    from rich.console import Console

    from orchestrator.contract.progress import Progress
    from orchestrator.contract.verdict import Verdict

# Plain text, or text and a Rich style such as "bold red".
Part = str | tuple[str, str]


class Output:
    """Writes a verb's result to stdout, and remarks to stderr. With `as_json`, only `json` writes to stdout."""

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json

    @cached_property
    def console(self) -> "Console":
        """The console that `say` writes to, for Rich renderables."""
        return self._remarks if self.as_json else _console(sys.stdout)

    def say(self, *parts: Part, wrap: bool = False) -> None:
        """Write a line of the result. `wrap` is for prose; log lines and commands stay unbroken, to be copied."""
        _write(self.console, parts, wrap)

    def note(self, *parts: Part) -> None:
        """Write a remark to stderr."""
        _write(self._remarks, parts)

    def warn(self, text: str) -> None:
        self.note(("warning: ", "bold yellow"), text)

    def json(self, value: Any) -> None:
        print(json.dumps(value, indent=2), flush=True)

    def table(self, rows: Sequence[Sequence[Part]], header: Sequence[str] = (), indent: str = "") -> None:
        """Write aligned columns that are never truncated or wrapped, so that a name can be copied."""
        lines = [[(title, "bold") for title in header], *rows] if header else rows
        cells = [[(cell, "") if isinstance(cell, str) else cell for cell in line] for line in lines]
        widths = [max(len(text) for text, _ in column) + 2 for column in zip(*cells, strict=True)]
        for *first, last in cells:
            while first and not last[0]:
                last = first.pop()
            padded = [(text.ljust(width), style) for (text, style), width in zip(first, widths, strict=False)]
            self.say(indent, *padded, last)

    def verdict(self, verdict: "Verdict", style: str = "red") -> None:
        self.say((f"[{verdict.cause}] ", f"bold {style}"), (verdict.summary, "bold"), wrap=True)
        for evidence in verdict.evidence:
            for line in evidence.split("\n"):
                self.say((f"    {line}", "dim"))
        if verdict.advice:
            self.say(("Fix: ", "bold green"), verdict.advice, wrap=True)

    def confirm(self, question: str) -> bool:
        """Ask a yes-or-no question. Return True without asking when nobody is at a terminal to answer."""
        return not (sys.stdin and sys.stdin.isatty()) or self.ask(question)

    def ask(self, question: str) -> bool:
        """Ask a yes-or-no question, to which no answer means no."""
        # Typer's own prompt would turn Ctrl-C into exit code 1.
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline() if sys.stdin else ""
        if not (answer and sys.stdin.isatty()):  # nothing has ended the line
            print(file=sys.stderr)
        return answer.strip().lower() in ("y", "yes")

    @contextmanager
    def progress(self) -> Iterator["Progress"]:
        """Show a bar for each label on a terminal, or else a line when it is complete. Any thread may report."""
        from rich import progress as bars
        from rich.filesize import decimal

        live = self._remarks.is_terminal
        label_column = bars.TextColumn("{task.description}", markup=False)
        columns = (label_column, bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn())
        display = bars.Progress(*columns, console=self._remarks, transient=True, redirect_stdout=False)
        tasks: dict[str, bars.TaskID] = {}
        complete: set[str] = set()
        lock = threading.Lock()

        def report(label: str, done: int, total: int | None) -> None:
            with lock:
                if total is None:
                    self.note((label, "dim"))
                elif done < total:
                    complete.discard(label)
                    if live:
                        if label not in tasks:
                            display.start()
                            tasks[label] = display.add_task(plain_text(label))
                        display.update(tasks[label], completed=done, total=total)
                elif label not in complete:
                    complete.add(label)
                    if label in tasks:
                        display.remove_task(tasks.pop(label))
                    self.note((f"{label} ({decimal(total)})", "dim"))

        try:
            yield report
        finally:
            if display.live.is_started:
                display.stop()

    @cached_property
    def _remarks(self) -> "Console":
        return _console(sys.stderr)


def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _write(console: "Console", parts: Sequence[Part], wrap: bool = False) -> None:
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    cleaned = [("\n".join(map(plain_text, text.split("\n"))), style) for text, style in styled]
    if console.is_terminal:
        from rich.text import Text

        console.print(Text.assemble(*cleaned), soft_wrap=not wrap)
    else:  # many times quicker than Rich, which counts in a log of a million lines
        print("".join(text for text, _ in cleaned), file=console.file, flush=True)
