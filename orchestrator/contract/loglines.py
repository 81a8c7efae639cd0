"""The format of a node's log. Each line is an event, or text behind a tag such as `[rank 3]` or `[prepare]`."""

import re

AGENT = "orchestrator"
STEP_SOURCES = ("requirements", "prepare", "torchrun", "transport", "finalize", AGENT)

_TAG = re.compile(rf"\[(rank [0-9]{{1,9}}|{'|'.join(STEP_SOURCES)})\](?: |$)")
CONTROLS = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]{0,64}[ -/]{0,8}[@-~]"  # colours and cursor movement
    r"|\x1b[\]PX^_][^\x07\x1b\r\n]{0,2048}(?:\x07|\x1b\\)"  # titles, links and the clipboard
    r"|\x1b[ -/]{0,8}[0-~]"
    r"|[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_CLOUDWATCH_ESCAPE = re.compile(r"#0(00|07|10|11|12|15|33)")


def rank_source(rank: int) -> str:
    return f"rank {rank}"


def rank_of(source: str | None) -> int | None:
    return int(source[5:]) if source and source.startswith("rank ") else None


def tag_line(source: str, text: str) -> str:
    return f"[{source}] {text}"


def split_tag(line: str) -> tuple[str | None, str]:
    """Split a line into its source and its text. The source is None for an untagged line, as other launchers write."""
    match = _TAG.match(line)
    return (match[1], line[match.end() :]) if match else (None, line)


def plain_text(text: str) -> str:
    """Strip all that a terminal would act on from a line. Of a redrawn progress bar, keep the last state."""
    if text.isprintable():
        return text
    for state in reversed(text.split("\r")):
        if (cleaned := CONTROLS.sub("", state)).strip():
            return cleaned
    return ""


def unescape_cloudwatch(message: str) -> str:
    """Restore the control characters that CloudWatch shows as `#015`. Text that spells one is changed too."""
    return _CLOUDWATCH_ESCAPE.sub(lambda match: chr(int(match[1], 8)), message)
