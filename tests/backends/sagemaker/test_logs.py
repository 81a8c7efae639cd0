import random

import pytest

from orchestrator import OrchestratorError, attach, diagnose
from orchestrator.aws import clients
from orchestrator.backends.sagemaker import logs
from orchestrator.contract.events import EVENT_PREFIX, Event
from orchestrator.runs import following
from tests.support.aws.policies import deny
from tests.support.aws.server import DENIED, DROPPED, EXPIRED, THROTTLED

pytestmark = pytest.mark.usefixtures("no_backoff")


def texts(lines):
    by_node = {}
    for line in filter(None, lines):
        by_node.setdefault(line.node, []).append(line.text)
    return by_node


@pytest.mark.parametrize("obeys_filters", [True, False])
def test_complete_and_in_order_through_every_fault(account, backend, obeys_filters):
    account.add_job("job", nodes=11)
    assert list(backend.logs("job")) == []
    account.logs.page_events, account.logs.empty_pages, account.logs.obeys_filters = 5, True, obeys_filters
    for stream in ("job/algo-1-1800000000", "job/algo-10-1800000000", "job-2/algo-1-1", "job/algo-1-1800000900"):
        for _ in range(3):
            account.logs.put(stream, stream)
    account.server.fail("FilterLogEvents", None, THROTTLED, None, DROPPED)
    first = ["job/algo-1-1800000000"] * 3 + ["job/algo-1-1800000900"] * 3
    assert texts(backend.logs("job")) == {"algo-1": first, "algo-10": ["job/algo-10-1800000000"] * 3}
    assert texts(backend.logs("job", node="algo-1")) == {"algo-1": first}
    times = [call.time for call in account.server.calls_of("FilterLogEvents")]
    assert len(times) > 10 and all(later - time >= 1 for time, later in zip(times, times[5:], strict=False))


def test_text_is_made_plain_and_stream_names_safe(account, backend):
    account.add_job("job")
    for message in ["#015 10%|#  |#015100%|###|", "#033[31mred#033[0m#011x", "\x1b]0;title\x07a\nb\n", "#1"]:
        account.logs.put("job/algo-1-1800000000", message)
    account.logs.put("job/../../x-1800000000", "odd")
    expected = {"algo-1": ["100%|###|", "red\tx", "a", "b", "#1"], "______x": ["odd"]}
    assert texts(backend.logs("job")) == expected


def test_a_filter_keeps_the_rest_of_a_huge_log_on_the_server(account, backend):
    account.add_job("job")
    wanted = [EVENT_PREFIX + "{}", "[rank 0] loss=1"]
    for text in [*wanted, *["[rank 1] loss=2"] * 30_000]:
        account.logs.put("job/algo-1-1", text)
    assert texts(backend.logs("job", containing=[EVENT_PREFIX])) == {"algo-1": wanted[:1]}
    assert texts(backend.logs("job", containing=[EVENT_PREFIX, "[rank 0]"])) == {"algo-1": wanted}
    assert len(account.server.calls_of("FilterLogEvents")) == 2


def test_following_outlasts_an_outage_and_waits_for_lines_that_arrive_after_the_job(account, backend, monkeypatch):
    monkeypatch.setattr(logs, "LATE_LINE_SECONDS", 2)
    job = account.add_job("job", nodes=2)
    job.state["CreationTime"] -= 7200
    steps = [
        lambda: account.logs.put("job/algo-1-1", "first"),
        lambda: account.server.fail("FilterLogEvents", *[DROPPED] * 7),
        lambda: job.enter("Completed"),
        lambda: account.logs.put("job/algo-1-1", "late", account.logs.now() - 3_600_000),
    ]
    shown = []
    for line in backend.logs("job", follow=True):
        shown.append(line)
        if line is None and steps:
            steps.pop(0)()
    assert texts(shown) == {"algo-1": ["first", "late"]}


def test_following_ends_at_once_when_every_node_has_logged_its_end(account, backend, monkeypatch):
    monkeypatch.setattr(logs, "LATE_LINE_SECONDS", 1e6)
    account.add_job("job", nodes=2).enter("Completed")
    waiting = ["algo-1", "algo-2"]
    lines = []
    for line in backend.logs("job", follow=True):
        lines.append(line)
        if line is None:
            node = waiting.pop()
            account.logs.put(f"job/{node}-1", Event("ended", "job", node, 0, 0, 0, {"state": "completed"}).to_line())
    assert sorted(texts(lines)) == ["algo-1", "algo-2"]


def test_credentials_that_expire_while_following_leave_a_way_back(account, backend):
    account.add_job("job")
    account.server.fail("FilterLogEvents", None, EXPIRED)
    with pytest.raises(OrchestratorError, match=r"expired.*still billing.*orchestrator logs job -f"):
        list(backend.logs("job", follow=True))


@pytest.fixture
def unpaced(account, monkeypatch):
    account.logs.calls_per_second = 10**6
    monkeypatch.setattr(clients, "_LOG_LIMITERS", {})
    monkeypatch.setattr(logs, "POLL_SECONDS", 0)


@pytest.fixture(params=[True, False], ids=["by search", "by stream"])
def may_search(request, account, unpaced):
    if not request.param:
        account.submitter.statements.append(deny("logs:FilterLogEvents"))
    return request.param


def log_calls(account):
    return [call for call in account.server.calls if "Log" in call.operation]


def old_job(account, nodes):
    """Returns the time, ten hours ago, at which it was made."""
    job = account.add_job("job", nodes)
    job.state["CreationTime"] -= 36_000
    return int(job.state["CreationTime"] * 1000)


def test_only_the_nodes_own_lines_since_the_job_was_made_are_read(account, backend, may_search):
    created = old_job(account, 2)
    account.logs.page_events, account.logs.empty_pages = 2, True
    account.logs.put("job/algo-1-1", "of a deleted job of the same name", created - 600_000)
    for number in range(9):
        for stream in ("job/algo-1-2", "job/algo-2-2", "job/algo-2-2/ssm", "job-2/algo-1-2"):
            account.logs.put(stream, str(number), created + number // 4)
    assert texts(backend.logs("job")) == {"algo-1": list("012345678"), "algo-2": list("012345678")}
    assert texts(backend.logs("job", node="algo-2")) == {"algo-2": list("012345678")}


def test_following_gives_each_line_once_through_faults_and_new_streams(account, backend, may_search, monkeypatch):
    monkeypatch.setattr(logs, "LATE_LINE_SECONDS", 0)
    job, chance, now = account.add_job("job", nodes=2), random.Random(0), account.logs.now()
    account.logs.page_events, account.logs.empty_pages = 3, True
    written, shown, rounds = {"algo-1": [], "algo-2": []}, [], iter(range(6))
    for line in backend.logs("job", follow=True):
        shown.append(line)
        if line is None and (number := next(rounds, None)) is not None:
            for node in chance.choices(list(written), k=9):
                written[node].append(f"line {len(written[node])}")
                account.logs.put(f"job/{node}-{number // 4}", written[node][-1], now + number // 2)
            account.server.fail("GetLogEvents", *[None] * number, *[DROPPED] * 6)
        elif line is None:
            job.enter("Completed")
    assert texts(shown) == written


@pytest.mark.parametrize(
    ("nodes", "filters"), [(2, {}), (64, {}), (64, {"node": "algo-7"}), (4, {"rank": 3}), (4, {"events": True})]
)
def test_the_tail_of_a_long_log_takes_a_handful_of_calls(account, may_search, nodes, filters):
    created, written = old_job(account, nodes), []
    for number in range(40_000):
        written.append((f"algo-{number % nodes + 1}", f"[rank {number % 8}] step {number}"))
        account.logs.put(f"job/{written[-1][0]}-1", written[-1][1], created + number // 3)
    account.jobs["job"].enter("Completed")
    shown = [(line.node, line.text) for line in attach("job").logs(tail=51, **filters)]
    tag = f"[rank {filters.get('rank', '')}"
    expected = [(node, text) for node, text in written if filters.get("node", node) == node and text.startswith(tag)]
    assert sorted(shown) == sorted(expected[-51:])
    assert sorted(shown, key=lambda line: line[0]) == sorted(expected[-51:], key=lambda line: line[0])
    streams = 1 if "node" in filters else nodes
    assert len(log_calls(account)) == (1 if may_search else 2 + streams // 50 + streams)


def test_the_tail_skips_the_events_of_a_job_that_went_quiet(account, unpaced):
    created = old_job(account, 1)
    for number in range(30_000):
        text = f"git@orchestrator {number}" if number < 100 else Event("usage", "job", "algo-1", 0, 0, 0).to_line()
        account.logs.put("job/algo-1-1", text, created + 1000 * number)
    assert [line.text for line in attach("job").logs(tail=2)] == ["git@orchestrator 98", "git@orchestrator 99"]
    assert len(log_calls(account)) == 1


@pytest.mark.parametrize("newest_first", ["obeyed", "ignored", "refused"])
def test_a_tail_of_any_length_is_the_end_of_the_whole_log(account, may_search, newest_first):
    created, run = old_job(account, 1), attach("job")
    assert list(run.logs(tail=5)) == []
    account.logs.page_events, account.logs.empty_pages, account.logs.newest_first = 7, True, newest_first
    for number in range(20):
        text = "two\nlines" if number == 18 else f"{EVENT_PREFIX}{{}}" if number % 3 == 1 else str(number)
        account.logs.put(f"job/algo-1-{number // 10}", text, created + number // 5)
    all_lines = list(run.logs())
    for count in (0, 1, 6, 20_000):
        assert list(run.logs(tail=count)) == all_lines[max(0, len(all_lines) - count) :]


@pytest.mark.parametrize("count", [0, 2])
def test_following_from_the_tail_does_not_read_what_came_before(account, may_search, count):
    created, run = old_job(account, 1), attach("job")
    for number in range(30_000):
        account.logs.put("job/algo-1-1", str(number), created + number)
    shown = []
    for line in run._lines(None, None, count, follow=True, events=False):
        shown.append(line)
        if line is None and account.jobs["job"].status == "InProgress":
            account.logs.put("job/algo-1-1", "new")
            account.logs.put("job/algo-1-1", Event("ended", "job", "algo-1", 0, 0, 0, {"state": "completed"}).to_line())
            account.jobs["job"].enter("Completed")
    assert texts(shown) == {"algo-1": [*["29998", "29999"][2 - count :], "new"]}
    reads = [call.parameters for call in log_calls(account) if "startTime" in call.parameters]
    assert all(read["startTime"] >= created + 29_998 for read in reads if read.get("startFromHead") is not False)


@pytest.mark.parametrize("action", ["logs:*", "logs:FilterLogEvents logs:GetLogEvents"])
def test_without_the_right_to_any_log_the_phases_are_still_followed(account, action):
    account.submitter.statements.append(deny(action))
    account.logs.put("job/algo-1-1", "hidden")
    job, phases, run = account.add_job("job"), ["Completed", "Training"], attach("job")
    run.jobs.poll_seconds = 0
    warning, *rest = (
        item for item in run.follow() if not (hasattr(item, "start") and phases and job.enter(phases.pop()))
    )
    assert "without its log: access denied for logs:" in warning.summary and "\n" not in warning.summary
    assert [phase.name for phase in rest] == ["Starting", "Training", "Completed"]
    with pytest.raises(OrchestratorError, match="access denied for logs:"):
        list(run.logs())


def test_waiting_outlasts_an_outage_but_not_its_timeout_or_a_refusal(account, monkeypatch):
    job, run = account.add_job("job"), attach("job")
    run.jobs.poll_seconds = 0
    account.server.fail("DescribeTrainingJob", *[DROPPED] * 6)
    with pytest.raises(TimeoutError, match="not known: the connection broke"):
        run.wait(0)
    job.enter("Completed")
    account.server.fail("DescribeTrainingJob", *[DROPPED] * 20)
    assert run.wait().state == "completed"
    account.server.fail("DescribeTrainingJob", DENIED, *[DROPPED] * 6)
    with pytest.raises(OrchestratorError, match="denied"):
        run.wait()
    monkeypatch.setattr(following, "OUTAGE_SECONDS", 0)
    with pytest.raises(OrchestratorError, match="connection broke"):
        run.wait()


def test_a_run_is_diagnosed_by_its_handle(account):
    account.add_job("job").enter("Failed")
    account.logs.put("job/algo-1-1", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
    assert diagnose(attach("job")).cause == "cuda-oom"
    with pytest.raises(OrchestratorError, match="alone"):
        diagnose(attach("job"), "other.log")
