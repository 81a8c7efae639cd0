"""Each sample gives its label, in every form in which people paste or export a log."""

import csv
import io
import json
from pathlib import Path

import pytest

from orchestrator.postmortem import diagnose_logs
from orchestrator.postmortem.exports import unwrap

SAMPLES = Path(__file__).parent / "samples"
LABELS = json.loads((SAMPLES / "labels.json").read_text())


def as_csv(lines):
    text = io.StringIO()
    csv.writer(text).writerows([["timestamp", "message"], *([1698600000000, line] for line in lines)])
    return text.getvalue()


def as_insights(lines):
    rows = [[{"field": "@timestamp", "value": "2024"}, {"field": "@message", "value": line}] for line in lines]
    return json.dumps({"results": rows}, indent=4)


def among_steps(lines):
    steps = [f"step {step} | loss 0.{step} | error rate 0.1" for step in range(3000)]
    return "\n".join(steps + lines)


FORMS = {
    "as it is": "\n".join,
    "windows line ends": "\r\n".join,
    "json": lambda lines: json.dumps({"events": [{"timestamp": 1, "message": line} for line in lines]}, indent=2),
    "json on one line": lambda lines: json.dumps([{"timestamp": 1, "message": line} for line in lines]),
    "json lines": lambda lines: "\n".join(json.dumps({"timestamp": 1, "message": line}) for line in lines),
    "logs insights": as_insights,
    "csv": as_csv,
    "time stamps": lambda lines: "\n".join(f"2024-05-01T10:00:00.123Z\t{line}" for line in lines),
    "quoted": lambda lines: "\n".join(f"> {line}" for line in lines),
    "cloudwatch escapes": lambda lines: "\n".join(f"#033[0m{line}#033[0m#015" for line in lines),
    "joined by escapes": "#012".join,
    "joined with numbers": lambda lines: " ".join(f"[{219013 + index}] {line}" for index, line in enumerate(lines)),
    "after a long run": among_steps,
}


def diagnose_text(text, chunk=4096):
    return diagnose_logs([("log", unwrap(text[start : start + chunk] for start in range(0, len(text), chunk)))])


@pytest.mark.parametrize("form", FORMS)
def test_every_sample_gives_its_cause_and_culprits(form):
    found, expected = {}, {}
    for label in LABELS:
        verdict = diagnose_text(FORMS[form]((SAMPLES / label["file"]).read_text().splitlines()))
        found[label["file"]] = (verdict.cause, verdict.ranks)
        expected[label["file"]] = (label["cause"], label["culprit_ranks"] or [])
    assert found == expected


def test_line_ends_are_not_needed_for_the_cause():
    logs = {label["cause"]: " ".join((SAMPLES / label["file"]).read_text().split()) for label in LABELS}
    assert {cause: diagnose_text(text).cause for cause, text in logs.items()} == {cause: cause for cause in logs}


@pytest.mark.parametrize("label", [label for label in LABELS if label["cause"] != "none"], ids=lambda one: one["cause"])
def test_the_first_quote_is_from_the_log(label):
    text = (SAMPLES / label["file"]).read_text()
    verdict = diagnose_text(text)
    assert verdict.evidence[0].strip(".")[-30:] in " ".join(text.split())
    assert verdict.advice
