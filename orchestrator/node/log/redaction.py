"""Hides the values of secrets, in a complete text or in one that comes in pieces."""

import json
from collections.abc import Iterable
from dataclasses import replace

from orchestrator.contract.verdict import Verdict
from orchestrator.node.log.controls import ERASE, MARKS, UP, mark_controls, without_marks

HIDDEN = "***"
_SHORTEST = 4
_MOST_MARKS = 4096  # to wait through for the rest of a secret, so that what is held back stays small

Span = tuple[int, int]


class Secrets:
    """The values that must not appear in the log. It is false while there are none."""

    def __init__(self) -> None:
        self._parts: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def hide(self, values: Iterable[str]) -> None:
        """Set the values to hide. Each line of one is hidden by itself, also as `repr` and JSON spell it."""
        lines = {line.strip() for value in values for line in value.splitlines()}
        spellings = {
            spelling
            for line in lines
            if len(line) >= _SHORTEST
            for spelling in (line, repr(line)[1:-1], repr(f'{line}"')[1:-2], json.dumps(line)[1:-1])
        }
        self._parts = [part for text in spellings if len(part := without_marks(mark_controls(text))) >= _SHORTEST]

    def redact(self, text: str) -> str:
        """Hide the secrets in a text. As it may have been truncated, the beginning of one at its end is hidden too."""
        marked = mark_controls(text)
        bare = without_marks(marked)
        spans = self.find(bare)
        if (start := self.find_beginning(bare)) <= len(bare) - _SHORTEST:
            spans.append((start, len(bare)))
        return _cover(marked, spans).replace(UP, "").replace(ERASE, "") if spans else text

    def redact_verdict(self, verdict: Verdict) -> Verdict:
        summary, advice, *evidence = map(self.redact, (verdict.summary, verdict.advice, *verdict.evidence))
        return replace(verdict, summary=summary, advice=advice, evidence=evidence)

    def find(self, text: str) -> list[Span]:
        """Return every place of every secret, also those that overlap."""
        spans = []
        for part in self._parts:
            start = -1
            while (start := text.find(part, start + 1)) >= 0:
                spans.append((start, start + len(part)))
        return spans

    def find_beginning(self, text: str) -> int:
        """Return where the longest suffix starts that more text could make a secret of, or else the text's length."""
        first = len(text)
        for part in self._parts:
            start = text.find(part[0], max(0, len(text) - len(part) + 1), first)
            while start >= 0 and not part.startswith(text[start:]):
                start = text.find(part[0], start + 1, first)
            first = first if start < 0 else start
        return first


class SecretFilter:
    """Hides secrets in a stream of text with marks. An ending that may begin one is held back until more comes."""

    def __init__(self, secrets: Secrets) -> None:
        self.held = ""
        self._secrets = secrets
        self._covered = 0  # characters at the start of `held` that belong to a secret which is hidden already

    def feed(self, text: str) -> str:
        if not self._secrets:
            return text
        text = self.held + text
        bare = without_marks(text)
        spans, end = self._secrets.find(bare), self._secrets.find_beginning(bare)
        cut = len(text)
        for _ in range(len(bare) - end):
            cut -= 1
            while text[cut] in MARKS:
                cut -= 1
        passed = _cover(text[:cut], [span for span in spans if span[0] < end], self._covered)
        self._covered = max(0, max([self._covered, *(stop for start, stop in spans if start < end)]) - end)
        self.held = text[cut:]
        return passed + self.close() if len(self.held) > len(bare) - end + _MOST_MARKS else passed

    def close(self) -> str:
        """Stop waiting, and return what was held back, hidden."""
        rest = _cover(self.held, [(0, len(self.held))], self._covered) if self.held else ""
        self.held, self._covered = "", 0
        return rest


def _cover(text: str, spans: list[Span], covered: int = 0) -> str:
    """Hide spans that were counted without the marks, and keep the marks. The first `covered` characters go."""
    if not spans and not covered:
        return text
    merged = [[0, covered]]
    for start, end in sorted(spans):
        if start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    places = (
        range(len(text)) if without_marks(text) == text else [i for i, char in enumerate(text) if char not in MARKS]
    )
    pieces, done = [], 0
    for index, (start, end) in enumerate(merged):
        if within := places[start:end]:
            marks = "".join(char for char in text[within[0] : within[-1]] if char in MARKS)
            pieces += [text[done : within[0]], HIDDEN if index else "", marks]
            done = within[-1] + 1
    return "".join(pieces) + text[done:]
