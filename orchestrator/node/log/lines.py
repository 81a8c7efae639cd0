"""Splits a program's raw output into clean lines, and thins its progress bars. There is no I/O and no clock here.

Secrets are hidden first, so that nothing which cuts or shows the text afterwards can expose one.

Every newline then ends a line, which is kept. Only text that the program draws over is a bar's *state*, and may be
left out. A bar of several rows writes newlines too, and takes them back with cursor-up, in one of two ways:

    tqdm    CR outer  LF  CR inner  UP
    Rich    CR ERASE  upper  LF  lower  CR ERASE UP ERASE

Both go up from a row with unfinished text. Any other cursor-up is stripped, and takes nothing back.
"""

import codecs
import re
from dataclasses import dataclass

from orchestrator.node.log.controls import ERASE, MARKS, RETURN, UP, mark_controls, split_off_incomplete, without_marks
from orchestrator.node.log.redaction import SecretFilter, Secrets

LINE_LIMIT = 16000  # characters; a longer line is continued on the next, far below CloudWatch's limit
REDRAW_EVERY = 10.0
SETTLES_AFTER = 2.0  # seconds for a bar to take a newline back, or for its state to be taken as complete
_TALLEST_BAR = 100

_MOVE = re.compile(f"([{MARKS}]+)")


@dataclass
class _Row:
    """One row of the terminal that the program thinks it writes to."""

    text: str = ""
    redrawn: bool = False  # it began with a carriage return
    shown: bool = False  # it has been shown with exactly this text


class LineSplitter:
    """Takes one stream's bytes, and gives every finished line once and a bar's state now and then."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._incomplete = ""
        self._filter = SecretFilter(secrets)
        self._now = self._written_at = self._held_at = 0.0
        self._lines: list[str] = []
        self._row = _Row()
        self._held: list[_Row] = []  # ended by newlines that a bar may still take back
        self._erasing = False  # the bar that drew last erases its rows, so any row may be one of them
        # A run of marks is applied only when text follows it, so that it does not matter where a read ends.
        self._ups, self._returned, self._erased = 0, False, False
        self._states: dict[int, str] = {}  # the newest that was not shown, by the bar's row from the top
        self._shown_at: dict[int, float] = {}

    def feed(self, data: bytes, now: float) -> list[str]:
        """Take more output, and return the lines to show. Call it with empty data, too, to get what was held back."""
        self._now = now
        if data:
            self._written_at = now
            text, self._incomplete = split_off_incomplete(self._incomplete + self._decoder.decode(data))
            self._take(self._filter.feed(mark_controls(text)))
        quiet = now - self._written_at >= SETTLES_AFTER
        if quiet or (self._held and now - self._held_at >= SETTLES_AFTER):
            self._go_up()
            self._release()
            self._erasing = False
        if quiet and not self._filter.held:
            self._show_standing_state()
        for place in sorted(self._states):
            self._show_if_due(place)
        lines, self._lines = self._lines, []
        return lines

    def close(self) -> list[str]:
        """Return all that is left, with the last state of each bar."""
        # In this order, as half a character must not make the beginning of a secret look like other text.
        self._take(self._filter.close() + self._decoder.decode(b"", final=True))
        self._go_up()
        self._release()
        self._note_state(0, self._row)
        return self._lines + [self._secrets.redact(self._states[place]) for place in sorted(self._states)]

    def waiting(self) -> list[str]:
        """Return the lines that have ended, but are held back."""
        return [row.text for row in self._held if not row.shown]

    def _take(self, text: str) -> None:
        for index, piece in enumerate([text] if without_marks(text) == text else _MOVE.split(text)):
            if index % 2:
                self._ups += piece.count(UP)
                self._returned |= RETURN in piece
                self._erased |= ERASE in piece
            elif piece:
                self._write(piece.split("\n"))

    def _write(self, texts: list[str]) -> None:
        """Write text that has no marks, given as its pieces between newlines."""
        self._go_up()
        if texts[0] and self._returned:
            if self._row.text:
                self._draw_over([self._row])
            self._row.redrawn, self._erasing = True, self._erased
        self._returned = self._erased = False
        self._add(texts[0])
        if len(texts) == 1:
            return
        self._end_row()
        complete = texts[1:-1]
        if complete and complete[-1] and not self._erasing and max(map(len, complete)) <= LINE_LIMIT:
            self._release(complete)  # as below, only faster
        else:
            for text in complete:
                self._add(text)
                self._end_row()
        self._add(texts[-1])

    def _add(self, text: str) -> None:
        if not text:
            return
        self._row.text, self._row.shown = self._row.text + text, False
        if len(text := self._row.text) > LINE_LIMIT:
            *pieces, rest = (text[start : start + LINE_LIMIT] for start in range(0, len(text), LINE_LIMIT))
            self._release(pieces)
            self._row, self._erasing = _Row(rest), False

    def _end_row(self) -> None:
        row, self._row = self._row, _Row()
        if row.text and not self._erasing:
            if not row.redrawn:
                self._release([] if row.shown else [row.text])
                return
            self._release()  # only empty rows lie between tqdm's first row and the one that it draws
        if not self._held:
            self._held_at = self._now
        self._held.append(row)
        if len(self._held) > _TALLEST_BAR:
            self._keep([] if (oldest := self._held.pop(0)).shown else [oldest.text])

    def _go_up(self) -> None:
        """Apply the pending cursor-ups: take rows back if a bar is redrawing them, and otherwise keep them."""
        ups, self._ups = self._ups, 0
        if not ups:
            return
        row, rows = self._row, self._held[-ups:]
        like_tqdm = row.redrawn and not any(held.text for held in rows[1:]) and all(map(_may_be_tqdms, rows[:1]))
        like_rich = self._erasing and self._erased and not row.redrawn
        if row.text and (like_tqdm or like_rich):
            del self._held[-ups:]
            self._draw_over([*rows, row])
        else:
            self._release()

    def _draw_over(self, rows: list[_Row]) -> None:
        self._release()
        for place, row in enumerate(rows):
            self._note_state(place, row)
            self._show_if_due(place)
        self._row = _Row()

    def _release(self, lines: list[str] | None = None) -> None:
        """Keep the rows that were held, and the lines that follow them."""
        if self._held or lines is not None:
            self._keep(self.waiting() + (lines or []))
            self._held.clear()

    def _keep(self, lines: list[str]) -> None:
        self._lines += lines
        self._states.clear()  # they are older, and would be shown out of order

    def _note_state(self, place: int, row: _Row) -> None:
        if row.text:
            self._states.pop(place, None)
        if row.text.strip() and not row.shown:
            self._states[place] = row.text.rstrip()

    def _show_standing_state(self) -> None:
        """Show where a bar has stalled. Should a newline end it as it is, it is not shown again."""
        row = self._row
        if (row.redrawn or self._returned) and row.text.strip() and not row.shown and self._is_due(0):
            self._states.pop(0, None)
            self._lines.append(self._secrets.redact(row.text.rstrip()))
            row.shown, self._shown_at[0] = True, self._now

    def _show_if_due(self, place: int) -> None:
        if place in self._states and self._is_due(place):
            self._lines.append(self._secrets.redact(self._states.pop(place)))  # a bar cuts its state to its width
            self._shown_at[place] = self._now

    def _is_due(self, place: int) -> bool:
        return self._now - self._shown_at.get(place, float("-inf")) >= REDRAW_EVERY


def _may_be_tqdms(row: _Row) -> bool:
    return row.redrawn or not row.text
