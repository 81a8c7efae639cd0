"""Parse a job file's YAML into a tree of dicts, lists and strings, with the line of each key.

No scalar but null is converted, so `1.10` and `NO` stay as typed.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from orchestrator.job.spec.problems import Key, Problem
from orchestrator.job.text import decode

FILE_LIMIT = 256 * 1024  # bytes
EXPANDED_VALUES_LIMIT = 20_000
EXPANDED_TEXT_LIMIT = 1_000_000  # characters
DEPTH_LIMIT = 20

_NULLS = ("", "~", "null", "Null", "NULL")
_YAML_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")


class Quoted(str):
    """A scalar that was quoted or otherwise marked as text, so it stays text even if it looks like a number."""


class UnreadableError(Exception):
    """The file or text could not be parsed. `problems` says why."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = problems


@dataclass
class Document:
    """A parsed job file: its tree, the line of each key, and its mistakes."""

    tree: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)  # those that did not stop the reading


def read_document(path: Path) -> Document:
    """Read and parse a job file. Raises UnreadableError."""
    try:
        with path.open("rb") as file:
            data = file.read(FILE_LIMIT + 1)
    except OSError as error:
        message = f"cannot be read ({error.strerror}); name a job file, or write one with orchestrator init"
        raise UnreadableError(Problem((), message)) from error
    if len(data) > FILE_LIMIT:
        message = f"is over the limit of {FILE_LIMIT // 1024} KB for a job file; move data into source or inputs"
        raise UnreadableError(Problem((), message))
    return parse_document(_normalized_text(data))


def parse_document(text: str) -> Document:
    """Parse YAML text. Raises UnreadableError."""
    try:
        return _TreeBuilder(text).read()
    except yaml.reader.ReaderError as error:
        message = f"holds the control character U+{error.character:04X}; remove it"
        raise UnreadableError(Problem((), message, text.count("\n", 0, error.position) + 1)) from error


def _normalized_text(data: bytes) -> str:
    """Decode a file, and undo what editors and pasting from the web do to its text."""
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableError(Problem((), "is neither UTF-8 nor UTF-16; save the file as UTF-8", line)) from error
    text = re.sub(r"\r\r?\n|\r", "\n", text)
    text = text.lstrip("\ufeff").rstrip("\x1a\x00")
    if re.match(r"\s*```", text):  # copied from Markdown with its fences
        text = re.sub(r"(?m)^```.*", "", text)
    # Web pages turn indentation, and the space after a key, into no-break spaces.
    return re.sub(r"(?m)^[ \xa0]*(?:-\xa0|[\w.-]+:\xa0)?", lambda match: match[0].replace("\xa0", " "), text)


def _syntax_problem(error: yaml.MarkedYAMLError, lines: list[str]) -> Problem:
    unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if unclosed else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[number]
    if "\t" in line:
        advice = "replace the tab with a space, or quote the value"
    elif "${" in line and "flow" in (error.context or ""):
        advice = 'within [ ] or { }, quote a value that holds a placeholder: "${model_dir}"'
    elif "escape" in (error.problem or ""):
        advice = "put a value that has backslashes in single quotes"
    else:
        advice = "check the indentation, brackets and quotes, and quote a value that holds ': '"
    return Problem(_key_on(line), f"is not valid YAML ({error.problem}); {advice}", number + 1)


def _key_on(line: str) -> Key:
    match = re.match(r"\s*([\w.-]+):", line)
    return (match[1],) if match else ()


class _TreeBuilder(yaml.SafeLoader):
    """Builds a Document from the events of PyYAML's parser, and enforces the limits as it goes.

    `yaml.compose_all` cannot replace this. It refuses an anchor that is defined twice, forgets where an alias was
    typed, has no limit on depth or size, and loses the mistakes that precede a syntax error.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text_lines = text.split("\n")
        self._document = Document()
        self._has_tab_indent = False
        self._anchored: dict[str, tuple[Any, int, int]] = {}  # each anchor's value, and its values and characters
        self._values = self._characters = 0

    def read(self) -> Document:
        try:
            self._document.tree = self._root()
        except yaml.MarkedYAMLError as error:
            # Once a tab has shifted the indentation, the parser's own complaint would only mislead.
            syntax = [] if self._has_tab_indent else [_syntax_problem(error, self._text_lines)]
            raise UnreadableError(*self._document.problems, *syntax) from error
        return self._document

    def _root(self) -> Any:
        """Return the value of the only document that is not empty."""
        tree = None
        self._next()  # the start of the stream
        while not isinstance(start := self._next(), yaml.StreamEndEvent):
            value = self._value(self._next(), ())
            self._next()  # the end of the document
            if tree is not None and value is not None:
                raise self._fatal((), start, "a second YAML document starts here; keep one job in each file")
            tree = value if tree is None else tree
        return tree

    def scan_to_next_token(self) -> None:
        """Extend PyYAML's scanner, which stops at any tab: skip a tab between words, and report one that indents."""
        while True:
            super().scan_to_next_token()
            if self.buffer[self.pointer] != "\t":
                return
            line = self._text_lines[min(self.line, len(self._text_lines) - 1)]
            if not self.flow_level and not line[: self.column].strip() and line.strip()[:1] not in ("", "#"):
                self._has_tab_indent = True
                message = "is indented with a tab, which YAML forbids; use spaces"
                self._document.problems.append(Problem(_key_on(line), message, self.line + 1))
            while self.buffer[self.pointer] in " \t":
                self.forward()

    def _next(self) -> Any:
        return self.get_event()  # type: ignore[no-untyped-call]

    def _value(self, event: Any, key: Key) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchored:
                raise self._fatal(key, event, f"*{event.anchor} names no earlier anchor; quote text that starts with *")
            value, values, characters = self._anchored[event.anchor]
            self._count(key, event, values, characters)
            if len(key) + _depth(value) > DEPTH_LIMIT:
                raise self._too_deep(key, event)
            return value
        if len(key) > DEPTH_LIMIT:
            raise self._too_deep(key, event)
        if event.tag and event.tag.removeprefix(_YAML_TAG) not in _PLAIN_TAGS:
            self._report(key, event, f"the YAML tag {event.tag} is not supported; quote text that starts with !")
        values, characters = self._values, self._characters
        self._count(key, event, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or event.tag == f"{_YAML_TAG}str"
            value = Quoted(event.value) if is_text else None if event.value in _NULLS else event.value
        else:
            value = self._list(key) if isinstance(event, yaml.SequenceStartEvent) else self._map(key)
        if event.anchor:
            self._anchored[event.anchor] = value, self._values - values, self._characters - characters
        return value

    def _list(self, key: Key) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            self._document.lines[(*key, len(items))] = event.start_mark.line + 1
            items.append(self._value(event, (*key, len(items))))
        return items

    def _map(self, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            line, key_end = event.start_mark.line + 1, event.end_mark.index
            if not isinstance(event, yaml.ScalarEvent):
                raise self._fatal(key, event, "a key must be plain text; quote a value that starts with { or [")
            self._count(key, event, 0, len(event.value))
            name, inner = event.value, (*key, event.value)
            first_line = self._document.lines.setdefault(inner, line)
            start = self._next()
            if ":" not in self.buffer[key_end : start.start_mark.index]:
                # YAML reads {epochs:3} as a key with no value, and {lr: 0,001} as two keys.
                self._report(inner, event, "has no value; put ': ' after a key, and quote a value that holds a comma")
            value = self._value(start, inner)
            if name == "<<" and not event.style:
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise self._fatal(key, event, "<< merges maps only; give it an alias of a map")
                    merged = {**other, **merged}
            elif name in own:
                self._report(inner, event, f"repeats the key of line {first_line}; keep one of the two")
            else:
                own[name] = value
        return {**merged, **own}

    def _count(self, key: Key, event: Any, values: int, characters: int) -> None:
        """Add to the job's size with aliases expanded, and raise once it is over the limit."""
        self._values += values
        self._characters += characters
        if self._values > EXPANDED_VALUES_LIMIT or self._characters > EXPANDED_TEXT_LIMIT:
            limits = f"{EXPANDED_VALUES_LIMIT:,} values or {EXPANDED_TEXT_LIMIT:,} characters"
            raise self._fatal(
                key[:2], event, f"with aliases expanded, the job is over the limit of {limits}; shorten it"
            )

    def _too_deep(self, key: Key, event: Any) -> UnreadableError:
        return self._fatal(key[:2], event, f"is nested beyond the limit of {DEPTH_LIMIT} levels; flatten it")

    def _report(self, key: Key, event: Any, message: str) -> None:
        self._document.problems.append(Problem(key, message, event.start_mark.line + 1))

    def _fatal(self, key: Key, event: Any, message: str) -> UnreadableError:
        """Report a problem that ends the parsing, and return the error to raise."""
        self._report(key, event, message)
        return UnreadableError(*self._document.problems)


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + _depth(child) for child in children), default=0)
