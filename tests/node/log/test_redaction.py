"""Secrets stay hidden, however the output is split, cut or spelled."""

import json
import re
from random import Random

import pytest

from orchestrator.contract.layout import Layout
from orchestrator.contract.verdict import Verdict
from orchestrator.node.log.console import Console
from orchestrator.node.log.lines import LINE_LIMIT
from orchestrator.node.log.redaction import Secrets
from orchestrator.node.outcome import Outcome
from tests.support.output import bytewise, cut_at_random, split, splitter_hiding

SECRET = "QZÜXJW§VQY"  # no other text here has any of its characters
CONTROLS = ["\x1b[31m", "\x1b[0m", "\x1b]0;title\x07", "\x00", "\x08", "\r", "\x1b[A", "\x1b[2K"]


def redact(text, *values):
    secrets = Secrets()
    secrets.hide(values)
    return secrets.redact(text)


@pytest.mark.parametrize("start", ["", "\r"])
def test_a_secret_is_hidden_wherever_a_pause_splits_it(start):
    data = f"{start}with {SECRET}\n".encode()
    for cut in range(len(f"{start}with Q"), len(data)):
        assert split([data[:cut], data[cut:]], 60, [SECRET]) == ["with ***"]


def test_a_stream_that_ends_within_a_secret_shows_none_of_it():
    data = f"with {SECRET[:5]}\x1b[31m{SECRET[5:]}".encode()
    for end in range(len("with Q"), len(data) + 1):
        assert [line.rstrip("\ufffd") for line in split([data[:end]], secrets=[SECRET])] == ["with ***"]


@pytest.mark.parametrize("start", ["", "\r"])
def test_a_secret_is_hidden_at_the_cut_of_a_long_line_or_state(start):
    for before in range(LINE_LIMIT - len(SECRET), LINE_LIMIT + 1):
        text = f"{start}{'x' * before}{SECRET[:5]}\x1b[31m{SECRET[5:]}{'y' * 9000}{start}\n"
        assert "".join(split([text.encode()], secrets=[SECRET])) == f"{'x' * before}***{'y' * 9000}"


def test_no_character_of_a_secret_is_shown_among_random_bars_and_controls():
    for seed in range(500):
        random, pieces = Random(seed), []
        for _ in range(20):
            pieces.append(random.choice(["\n", "\r", "\n\r", "\x1b[A", "\r\x1b[2K", "text ", "\rstate "]))
            if random.random() < 0.5:
                pieces += [one + (random.choice(CONTROLS) if random.random() < 0.2 else "") for one in SECRET]
        data = "".join(pieces).encode()
        chunks = cut_at_random(data[: random.randint(1, len(data))], random)
        assert not set("".join(split(chunks, random.choice([0, 1, 60]), [SECRET]))) & set(SECRET), seed


def test_secrets_that_overlap_are_hidden_and_nothing_else_is():
    for seed in range(500):
        random = Random(seed)
        values = ["".join(random.choices("ab", k=random.randint(4, 7))) for _ in range(3)]
        text = "".join(random.choices("ab.", [5, 5, 1], k=60))
        found = [(start, value) for value in values for start in range(60) if text.startswith(value, start)]
        covered = {start + offset for start, value in found for offset in range(len(value))}
        expected = "".join("*" if index in covered else one for index, one in enumerate(text))
        (line,) = split(cut_at_random(f"{text}\n".encode(), random), secrets=values)
        assert re.sub(r"\*+", "*", line) == re.sub(r"\*+", "*", expected), seed


def test_each_line_of_a_secret_is_hidden():
    data = b"first line\r\n  second line\n"
    assert split(bytewise(data), secrets=["first line\n  second line\n"]) == ["***", "  ***"]


def test_a_finished_line_that_ends_like_a_secret_begins_is_shown_at_once_and_as_it_is():
    assert splitter_hiding("hunter22").feed(b"epoch\nthe hunt\r\n", 0) == ["epoch", "the hunt"]


def test_a_state_that_the_bar_cut_within_a_secret_shows_none_of_it():
    assert split([b"\rwith hunter\rdone\n"], secrets=["hunter22"]) == ["with ***", "done"]


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda text: repr(f'{text}"')])
def test_a_secret_is_hidden_as_python_and_json_spell_it(spell):
    assert redact(spell("it's\\né"), "it's\\né").strip("'\"") == "***"


def test_a_message_is_redacted_through_colours_and_where_it_was_cut():
    assert redact("a hun\x1b[1mter22\nand hunter", "hunter22") == "a ***\nand ***"
    assert redact("an epoch", "hunter22") == "an epoch"


def test_a_verdict_is_redacted_before_it_is_shortened(tmp_path):
    verdict = Verdict("unknown", f"{SECRET} " * 500, evidence=[SECRET], advice=f"{SECRET} " * 50)
    with open(log := tmp_path / "log", "wb") as file:
        console = Console("run", file.fileno())
        console.hide([SECRET])
        console.warn(verdict)
        console.log_verdict(verdict, restart=False, reason=f"then {SECRET}")
        Outcome("failed", verdict).declare(layout := Layout(tmp_path), console)
        console.flush()
    for text in (log.read_text(), layout.failure.read_text()):
        assert "***" in text
        assert not set(text) & set(SECRET)
