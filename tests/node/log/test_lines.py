"""Splitting raw output into lines, and thinning progress bars."""

import gc
import re
import tracemalloc
from random import Random

import pytest

from orchestrator.node.log.lines import LINE_LIMIT, REDRAW_EVERY, SETTLES_AFTER
from tests.support.output import bytewise, cut_at_random, split, splitter_hiding

UP, ERASE = "\x1b[A", "\x1b[2K"


def test_lines_do_not_depend_on_how_the_bytes_arrive():
    data = "café ✓\r\n\nplain\n".encode() + b"bad \xff\xfe\n\x1b[31mred\x1b[0m\n\x1b]0;title\x1b\\no newline"
    expected = ["café ✓", "", "plain", "bad \ufffd\ufffd", "red", "no newline"]
    for seed in range(200):
        assert split(cut_at_random(data, Random(seed))) == expected


@pytest.mark.parametrize("seconds_apart", [0, 1])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("same\nsame\n\n\nsame\n", ["same", "same", "", "", "same"]),
        ("one\r\ntwo\r\r\nthree\r\x1b[0m\n", ["one", "two", "three"]),
        (f"one\n{UP}two\n\x1b[5A{ERASE}three\n", ["one", "two", "three"]),
        (f"\rone\n\r{UP}{ERASE}two\n", ["one", "two"]),
        (f"one{UP}\ntwo{ERASE}\n", ["one", "two"]),
        ("\x1b]one\ntwo\n\x07three\n", ["one", "two", "three"]),
    ],
)
def test_finished_lines_are_kept_whatever_follows(text, expected, seconds_apart):
    assert split([text.encode()]) == expected
    assert split(bytewise(text.encode()), seconds_apart) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"kept\n\rbar{UP}",
        f"kept\nbar\r{ERASE}{UP}{ERASE}",
        f"\rbar\n\rinner kept\n{UP}",
        f"\r{ERASE}upper\nlower kept\n\r{ERASE}{UP}{ERASE}upper\nlower",
        f"\r{ERASE}upper\nlower kept\n\rtqdm\r{ERASE}{UP}{ERASE}upper\nlower",
    ],
)
def test_a_line_that_another_writer_moves_over_is_kept(text):
    shown_just_now = f"\rbar\n\rbar{UP}\r   \r\n"
    assert "".join(split([(shown_just_now + text).encode()])).count("kept") == 1


def test_a_progress_bar_neither_floods_nor_vanishes():
    states = [b"\r%d/390" % count for count in range(1, 391)]
    assert split([*states, b"\n"], 0.125) == [f"{count}/390" for count in (1, 80, 160, 240, 320, 390)]


def test_each_row_of_nested_bars_is_thinned():
    states = [b"\n\rinner %d\x1b[A" % count for count in range(1000)]
    assert split([b"\router 0", *states, b"\router 1\n"], 0.001) == ["outer 0", "inner 0", "outer 1"]
    assert split([b"\router 0", *states, b"\router 1"], 0.001) == ["outer 0", "inner 0", "outer 1", "inner 999"]


def test_a_stalled_bar_is_shown_once_and_an_equal_line_is_shown_too():
    splitter = splitter_hiding()
    assert splitter.feed(b"\r50%", 0) == []
    assert splitter.feed(b"", SETTLES_AFTER) == ["50%"]
    assert splitter.feed(b"", 5 * REDRAW_EVERY) == []
    assert splitter.feed(b"\n50%\n", 6 * REDRAW_EVERY) == ["50%"]


def test_only_lines_that_a_bar_may_take_back_wait_and_not_for_long():
    splitter = splitter_hiding()
    assert splitter.feed(b"plain\n\r\x1b[2Kprinted\n", 0) == ["plain"]
    assert splitter.feed(b"more\n", SETTLES_AFTER) == ["printed", "more"]
    assert splitter.feed(b"plain\n", SETTLES_AFTER) == ["plain"]


def bars_and_lines(random):
    """Output that mixes lines with bars of every kind, and those lines."""
    pieces, lines = [], []

    def line():
        lines.append(f"<line {random.randint(0, 3)} é>")
        return lines[-1] + random.choice(["\n", "\r\n", "\x1b[0m\n"])

    for _ in range(60):
        depth, kind = random.randint(0, 3), random.randrange(6)
        if kind == 0:
            pieces.append(line() + random.choice(["", "", UP, f"\r{UP}{ERASE}"]))
        elif kind == 1:
            pieces.append("\n" * depth + "\r     \r" + UP * depth)
        elif kind == 2:
            for _ in range(random.randint(1, 5)):
                pieces.append(line() if random.random() < 0.3 else "")
                pieces.append("\n".join(["\x1b[32mstate\x1b[0m"] * (depth + 1)))
                pieces.append(line() if random.random() < 0.1 else "")
                pieces.append(f"\r{ERASE}" + f"\x1b[1A{ERASE}" * depth)
        else:
            pieces.append("\n" * depth + "\rstate" + UP * depth)
    return "".join(pieces).encode(), lines


@pytest.mark.parametrize("seconds_apart", [0, 0.7, 30])
def test_every_line_among_random_bars_is_shown_once_and_in_order(seconds_apart):
    for seed in range(300):
        data, lines = bars_and_lines(random := Random(seed))
        shown = split(cut_at_random(data, random), seconds_apart)
        assert re.findall("<line . é>", "\n".join(shown)) == lines, seed


def test_any_bytes_give_clean_lines_that_do_not_depend_on_the_reads():
    alphabet = [*bytewise(b"\r\r\n\n\x1b[]1A\x07\x01 ab\xc3\xa9"), UP.encode(), ERASE.encode(), b"abab"]
    for seed in range(1000):
        data = b"".join((random := Random(seed)).choices(alphabet, k=80))
        whole = split([data], secrets=["ababa"])
        assert split(cut_at_random(data, random), secrets=["ababa"]) == whole, seed
        assert all(line.isprintable() and "ababa" not in line for line in whole), seed


def test_a_huge_line_is_cut_into_pieces_and_none_of_it_is_lost():
    lines = split([b"x" * 65536] * 160 + [b"\n"])
    assert max(map(len, lines)) == LINE_LIMIT
    assert sum(map(len, lines)) == 65536 * 160


@pytest.mark.parametrize("repeated", [b"x", b"s", b"\r", b"\n", b"\rstate", b"\x1b[A", b"\x1b]", b"\r\x1b[2Krow\n"])
def test_memory_does_not_grow_with_the_output(repeated):
    splitter, chunk = splitter_hiding("ssss"), repeated * (4000 // len(repeated))
    splitter.feed(b"s", 0)
    tracemalloc.start()
    try:
        for _ in range(30):
            splitter.feed(chunk, 0)
        gc.collect()  # which empties Python's own lists of free objects
        assert tracemalloc.get_traced_memory()[0] < 60_000
    finally:
        tracemalloc.stop()
