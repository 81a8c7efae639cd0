"""The table of causes, its signatures and advice, and the troubleshooting page that is made from it."""

from pathlib import Path

import pytest

from orchestrator.diagnosis.causes import CAUSES, recognise
from orchestrator.diagnosis.evidence import RankState
from orchestrator.diagnosis.exits import explain_exit, first_error, step_failure
from orchestrator.diagnosis.matching import all_signatures, match_line
from orchestrator.diagnosis.signatures import Weight
from orchestrator.postmortem import diagnose_logs

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"
INTRODUCTION = """\
# Troubleshooting

Every verdict starts with one of these causes. `orchestrator status RUN` shows a run's, and
[`orchestrator diagnose`](diagnose.md) finds one in any log. [Recovery](recovery.md) has the rules for restarts.

This page is made from `orchestrator/diagnosis/causes.py` by `python -m tests.diagnosis.test_causes`.
"""
RESTARTS = {
    "yes": "A restart may help.",
    "with-progress": "A restart may help if the attempt wrote a new checkpoint.",
    "no": "",
}


def troubleshooting_page():
    sections = [INTRODUCTION]
    for name, cause in sorted(CAUSES.items()):
        secondary = "It is a secondary error: look for a first cause elsewhere." * cause.secondary
        signs = [phrase.replace(" * ", " ... ") for phrase, weight in cause.signatures if weight > Weight.FAILED][:3]
        lines = [" ".join(filter(None, [cause.meaning, secondary, RESTARTS[cause.restart]]))]
        lines += [f"In a log: {', '.join(f'`{sign}`' for sign in signs)}."] * bool(signs)
        lines += [f"**Fix.** {cause.advice}".replace("$", r"\$")] * bool(cause.advice)
        lines += [f"**If the error has `{texts[0]}`.** {advice}" for texts, advice in cause.special_advice]
        sections.append("\n".join([f"## {name}\n", *(f"{line}\n" for line in lines)]))
    return "\n".join(sections)


def test_the_troubleshooting_page_is_up_to_date():
    assert PAGE.read_text() == troubleshooting_page(), "run python -m tests.diagnosis.test_causes"


def test_advice_fits_in_the_failure_file():
    texts = [text for cause in CAUSES.values() for _, text in [((), cause.advice), *cause.special_advice]]
    assert [text for text in texts if len(text.encode()) >= 300] == []


@pytest.mark.parametrize(
    ("line", "cause", "advice"),
    [
        ("ImportError: libGL.so.1: cannot open shared object file: No such file", "missing-module", "-headless"),
        ("ImportError: libaio.so.1: cannot open shared object file: No such file", "missing-module", "Add it to"),
        ("/usr/bin/env: 'python3\\r': No such file or directory", "launch-failed", "Unix line endings"),
        ("/usr/bin/env: \u2018bash\\r\u2019: No such file or directory", "launch-failed", "Unix line endings"),
        ("bash: ./run.sh: /bin/sh^M: bad interpreter: No such file or directory", "launch-failed", "Unix line endings"),
        ("As a result, the Libfabric EFA provider is operating in", "efa-fork", "FI_EFA_FORK_SAFE=1"),
        ("The usage of huge page is incompatible with rdma-core's fork support.", "efa-fork", "HUGE_PAGE"),
    ],
)
def test_the_advice_fits_the_error_in_a_log_a_rank_and_a_step(line, cause, advice):
    found, error = explain_exit(1, [line], False)
    ranks = [RankState(0, "algo-1", cause=found, error=error)]
    verdicts = [diagnose_logs([("log", [line])]), first_error(ranks), step_failure("prepare", "algo-1", 1, [line], "")]
    assert [verdict.cause for verdict in verdicts] == [cause, cause, "step-failed"]
    assert all(advice in verdict.advice for verdict in verdicts)


def test_each_signature_is_found_and_gives_its_own_cause():
    found = {phrase: match_line(phrase.replace(" * ", " 12 ").upper()) for phrase, _ in all_signatures()}
    expected = {phrase: cause for phrase, (cause, _) in all_signatures()}
    assert {phrase: match and match.cause for phrase, match in found.items()} == expected
    assert set(expected.values()) <= CAUSES.keys() - {"user-exception", "none"}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["Connection closed by peer", "OSError: [Errno 28] No space left on device"], "disk-full"),
        (["RuntimeError: NCCL error\nLast error:\nDuplicate GPU detected : rank 1 and rank 0"], "duplicate-gpu"),
        (["DistBackendError: NCCL error in: NCCLUtils.hpp:268, internal error"], "unknown"),
        (["OutOfMemoryError: CUDA out of memory. Try reducing batch size"], "cuda-oom"),
        (["WARNING: CUDA out of memory, skipping batch"], None),
        (["ConnectionResetError: [Errno 104] Connection reset by peer"], None),
        (["ValueError: 3 is not a label"], None),
    ],
)
def test_recognise(lines, cause):
    found = recognise(lines)
    assert (found and found[0]) == cause
    assert not found or found[1] == lines[-1].splitlines()[-1]


if __name__ == "__main__":
    PAGE.write_text(troubleshooting_page())
