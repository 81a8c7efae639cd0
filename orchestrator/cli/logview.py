"""Shows log lines behind their node's name, in that node's colour."""

import re

from orchestrator.backends.base import LogLine
from orchestrator.cli.output import Output
from orchestrator.contract.loglines import AGENT, split_tag

_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "bright_cyan", "bright_magenta", "bright_green")


def show_line(out: Output, line: LogLine, nodes: int) -> None:
    number = re.search(r"[0-9]{1,6}", line.node)
    colour = _COLOURS[(int(number[0]) - 1 if number else 0) % len(_COLOURS)]
    source, text = split_tag(line.text)
    tag = line.text[: len(line.text) - len(text)]
    node = line.node.ljust(len(f"algo-{nodes}"))
    out.say((f"{node} | ", colour), (tag, "dim"), (text, "bold" if source == AGENT else ""))
