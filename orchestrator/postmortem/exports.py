"""Turns text as it was saved, CloudWatch's JSON and CSV exports included, into lines with their stream in front."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

_LONGEST_MESSAGE = 2 << 20  # twice what CloudWatch allows
_OVERLAP = 512
_MESSAGE_KEYS = ("message", "@message", "log", "textPayload")
_STREAM_KEYS = ("logStreamName", "@logStream", "logStream")
_KEYS = "|".join(_MESSAGE_KEYS + _STREAM_KEYS)
# Logs Insights writes {"field": "@message", "value": ...} where the others write "message": ...
_JSON_FIELD = re.compile(rf'"({_KEYS})"(?:,\s{{0,64}}"value")?\s{{0,8}}:\s{{0,8}}"([^"\\]*(?:\\.[^"\\]*)*)"')
_JSON_DOCUMENT = re.compile(r'\s*(?:\[\s*(?:\[\s*)?\{|\{\s*"(?:events|results|logEvents|messageType|queryLanguage)")')


def unwrap(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the complete lines, often many at once, of a log or an export.

    The text may be split anywhere, but its first chunk must be long enough to tell the format.
    """
    rest = iter(chunks)
    head = next(rest, "")
    chunks = chain([head], rest)
    columns = [name.strip('" \r') for name in head[:200].partition("\n")[0].split(",")]
    if _JSON_DOCUMENT.match(head) and _JSON_FIELD.search(head):
        return _pair_fields(_json_fields(chunks))
    if len(columns) > 1 and {"message", "@message"}.intersection(columns):
        return _csv_messages(_complete_lines(chunks), columns)
    return _complete_lines(chunks)


def unwrap_json_line(line: str) -> str:
    """Return the messages in a line of JSON. Any other line comes back as it is."""
    if not line.lstrip().startswith(("{", '"')):
        return line
    fields = list(_json_fields([line]))
    return "\n".join(_pair_fields(fields)) if any(key in _MESSAGE_KEYS for key, _ in fields) else line


def _complete_lines(chunks: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for chunk in chunks:
        lines, newline, unfinished = (unfinished + chunk).rpartition("\n")
        if newline:
            yield lines + newline
        if len(unfinished) > _LONGEST_MESSAGE:
            yield unfinished
            unfinished = unfinished[-_OVERLAP:]
    if unfinished:
        yield unfinished


def _json_fields(chunks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield keys and values by regex, as a parser would hold all the export in memory and refuse a truncated one."""
    unread = ""
    for chunk in chunks:
        *pieces, unread = _JSON_FIELD.split(unread + chunk)
        yield from zip(pieces[1::3], _decoded(pieces[2::3]), strict=True)
        unread = unread[-_LONGEST_MESSAGE:]


def _decoded(strings: list[str]) -> list[str]:
    try:
        return list(json.loads('["' + '","'.join(strings) + '"]', strict=False))[: len(strings)]
    except ValueError:
        return strings if len(strings) == 1 else [_decoded([string])[0] for string in strings]


def _pair_fields(fields: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Join each message to its stream, which comes before it or after it as it did in the first record."""
    stream, message, stream_first = "", None, None
    for key, value in fields:
        if stream_first is None:
            stream_first = key in _STREAM_KEYS
        if key in _MESSAGE_KEYS:
            if message is not None:
                yield _labelled(stream, message)
            message = value
        else:
            if message is not None:
                yield _labelled(stream if stream_first else value, message)
            stream, message = value, None
    if message is not None:
        yield _labelled(stream, message)


def _csv_messages(blocks: Iterable[str], columns: list[str]) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * _LONGEST_MESSAGE))
    message = next(index for index, name in enumerate(columns) if name in _MESSAGE_KEYS)
    stream = next((index for index, name in enumerate(columns) if name in _STREAM_KEYS), None)
    rows = csv.reader(line + "\n" for block in blocks for line in block.replace("\r", "#015").split("\n") if line)
    while True:
        try:
            for row in rows:
                if len(row) == len(columns):
                    yield _labelled("" if stream is None else row[stream].removesuffix("#015"), row[message])
                else:
                    yield ",".join(row)
            return
        except csv.Error:
            continue  # one damaged row


def _labelled(stream: str, message: str) -> str:
    """Put the stream before each line of a message, as `aws logs tail` does."""
    if stream and "\n" in message:
        message = message.rstrip("\n").replace("\n", f"\n{stream} ")
    return f"{stream} {message}" if stream else message
