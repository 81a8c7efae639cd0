import itertools
from types import SimpleNamespace

import pytest

from orchestrator.backends.machine import log
from orchestrator.runs.lines import choose, last, tail_of


@pytest.fixture
def folder(tmp_path):
    return SimpleNamespace(log=tmp_path / "log", is_alive=lambda: True)


def tail(folder, count, node=None, rank=None, events=False, follow=False):
    containing = () if rank is None else [f"[rank {rank}]"]
    lines = log.read_log(folder, node, follow, containing, tail_of(count, rank, events))
    return filter(None, last(choose(lines, rank, events), count))


def test_a_tail_is_the_end_of_the_whole_log_under_every_filter(folder):
    folder.log.touch()
    assert list(tail(folder, 3)) == []
    texts = itertools.cycle(["[rank 1] é", "[rank 11] algo-1 is [rank 1]", "@orchestrator {}", "", "[rank 1]"])
    lines = [f"{number}.0 algo-{(1, 2, 11)[number % 3]} {next(texts)}\n" for number in range(40)]
    folder.log.write_text("".join(lines[:35]) + "partial\n\n" + "".join(lines[35:]) + "41.0 algo-1 [rank 1] unfinis")
    for count, node, rank, events in itertools.product((0, 1, 7, 99), (None, "algo-1"), (None, 1), (True, False)):
        all_lines = list(choose(log.read_log(folder, node, False), rank, events))
        assert list(tail(folder, count, node, rank, events)) == all_lines[max(0, len(all_lines) - count) :]


@pytest.mark.parametrize("filters", [{}, {"node": "algo-2"}, {"rank": 1}])
def test_a_tail_parses_only_its_own_lines_and_following_goes_on(folder, monkeypatch, filters):
    parsed, parse = [], log._parse
    monkeypatch.setattr(log, "_parse", lambda line: parsed.append(line) or parse(line))
    folder.log.write_text("1.0 algo-2 [rank 1] early\n" * 99 + "2.0 algo-1 [rank 0] late\n" * 99 + "3.0 algo-2 [ra")
    lines = tail(folder, 5, follow=True, **filters)
    assert [next(lines).text for _ in range(5)] == ["[rank 1] early" if filters else "[rank 0] late"] * 5
    with folder.log.open("a") as file:
        file.write("nk 1] new\n")
    assert next(lines).text == "[rank 1] new" and len(parsed) == 6
