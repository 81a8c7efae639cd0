import json
import math
import random
import tracemalloc
from itertools import pairwise

import pytest

from orchestrator.backends.base import LogLine
from orchestrator.contract.events import Event
from orchestrator.contract.verdict import Verdict
from orchestrator.runs.report.recording import Recording
from orchestrator.runs.report.series import Series
from tests.support.stories import START, Story, eventful

VERDICT = Verdict("rank-stalled", "rank 1 sleeps").to_dict()


def seconds(story):
    return {entry.activity: round(entry.seconds) for entry in story.run.report().account.entries}


def training(**options):
    story = Story(**options)
    story.platform(Starting=0, Downloading=100, Training=130)
    story.phases(started=150, prepare=150, training=190, stepping=200)
    return story


def test_a_hang_and_an_interruption_are_accounted_for_to_the_second():
    assert eventful(2).run.report().status.attempts == 3
    assert seconds(eventful(2)) == {
        "waiting": 200 + 20 + 17,
        "download": 270,
        "prepare": 190,
        "training": (2200 - 680) + (3800 - 2760) + (6800 - 5140),
        "discarded": (2400 - 2200) + 1 + (4300 - 3800) + (7003 - 6800),
        "hung": 300,
        "restarting": (2760 - 2701) + (5140 - 4300),
        "upload": 80,
    }


def test_spot_costs_its_billable_seconds_and_waiting_for_instances_is_free():
    story = training(price=3.6, spot=True)
    story.end(1100, "completed", training_seconds=1000, billable_seconds=300)
    account = story.run.report().account
    dollars = {entry.activity: entry.dollars for entry in account.entries}
    assert (account.dollars, account.spot_savings, account.spot_dollars_saved) == pytest.approx((0.3, 0.7, 0.7))
    assert dollars == pytest.approx({"waiting": 0, "download": 0.015, "prepare": 0.015, "training": 0.27})


def test_a_running_spot_job_has_only_an_upper_bound_and_no_price_means_no_dollars():
    account = training(price=3.6, spot=True).run.report().account
    assert (account.is_upper_bound, account.spot_savings) == (True, None)
    assert account.dollars == pytest.approx((account.seconds - 100) / 1000)
    assert training().run.report().account.dollars is None


def test_waiting_for_a_rank_that_works_is_not_a_hang():
    story = training()
    story.leader(400, "notice", verdict=VERDICT, stalled_seconds=100, suspicious=False)
    story.leader(500, "cleared")
    story.leader(615, "notice", verdict=VERDICT, stalled_seconds=15, suspicious=True)
    story.leader(640, "cleared")
    story.end(1000, "completed")
    assert (seconds(story)["hung"], seconds(story)["training"]) == (40, 760)


def test_a_checkpoint_that_the_restart_did_not_use_saved_nothing():
    story = training()
    story.leader(400, "checkpoint", name="x.pt")
    story.leader(500, "verdict", verdict=VERDICT, restart=True)
    story.phases(restarting=500)
    story.attempt = 1
    story.phases(training=505, stepping=510)
    story.end(1000, "completed")
    assert (seconds(story)["discarded"], seconds(story)["training"]) == (300, 490)


def test_after_a_restart_the_attempts_and_the_last_wait_are_still_right():
    story = training()
    story.leader(400, "checkpoint", name="x.pt")
    story.leader(500, "verdict", verdict=VERDICT, restart=True)
    story.phases(restarting=500)
    story.attempt = 1
    story.leader(503, "resumed", checkpoint="x.pt")
    story.phases(training=505, stepping=510, waiting=900)
    story.end(1000, "completed")
    assert [attempt.outcome for attempt in story.run.report().status.history] == ["failed", "completed"]
    assert (seconds(story)["restarting"], seconds(story)["waiting"]) == (10, 200)


def restart(story, at, **resumed):
    """The attempt fails, and the next one steps ten seconds later."""
    story.leader(at, "verdict", verdict=VERDICT, restart=True)
    story.phases(restarting=at)
    story.attempt += 1
    story.leader(at + 1, "resumed", checkpoint=".", at="train", **resumed)
    story.phases(training=at + 5, stepping=at + 10)


def kept_and_discarded(story):
    return seconds(story).get("training", 0), seconds(story).get("discarded", 0)


@pytest.mark.parametrize("committed_at", [START + 300, 0])
def test_work_after_the_checkpoint_that_was_loaded_is_discarded_in_every_attempt(committed_at):
    story = training()
    story.leader(300, "checkpoint", name="step-1", commit=1)
    story.leader(400, "checkpoint", name="step-2", commit=2)
    restart(story, 500, name="step-2", committed_at=START + 400)
    story.leader(600, "checkpoint", name="step-3", commit=3)
    restart(story, 700, name="step-1", committed_at=committed_at)
    story.end(1000, "completed")
    assert kept_and_discarded(story) == (100 + 290, 200 + 190)


@pytest.mark.parametrize(("read", "expected"), [(True, (780, 0)), (False, (290, 490))])
def test_a_script_that_does_not_load_keeps_only_its_last_attempt(read, expected):
    story = training()
    for at in (500, 700):
        story.leader(at, "checkpoint", name="last.pt", commit=at)
        restart(story, at, name="last.pt", committed_at=START + at)
        story.leader(at + 20, "loaded", read=read)
    story.end(1000, "completed")
    assert kept_and_discarded(story) == expected


@pytest.mark.parametrize("state", ["failed", "stopped"])
@pytest.mark.parametrize(("saves", "expected"), [((), (0, 700)), ((300, 600), (400, 300))])
def test_a_run_that_did_not_get_through_keeps_what_it_saved(state, saves, expected):
    story = training()
    for at in saves:
        story.leader(at, "checkpoint", name="last.pt", commit=at)
    story.leader(900, "verdict", verdict=VERDICT) if state == "failed" else story.phases(stopping=800)
    story.phases(artifacts=900)
    story.end(900, state)
    assert kept_and_discarded(story) == expected


@pytest.mark.parametrize(("goes_on_at", "expected"), [("finalize", (700, 0)), ("train", (100, 600))])
def test_training_that_was_done_before_an_interruption_counts_unless_it_is_done_again(goes_on_at, expected):
    story = training()
    story.phases(finalize=900, started=950)
    story.leader(960, "resumed", checkpoint=".", at=goes_on_at, name="last.pt", committed_at=START + 300)
    story.end(1000, "completed")
    assert kept_and_discarded(story) == expected


def test_a_failure_in_finalize_discards_no_training():
    story = training()
    story.phases(finalize=900)
    story.event(950, "ended", state="failed", verdict=VERDICT)
    story.end(950, "failed")
    assert seconds(story) == {"waiting": 100, "download": 50, "prepare": 50, "training": 700, "finalize": 50}


def test_another_launcher_s_job_has_phases_metrics_and_a_diagnosis():
    story = Story(metrics={"loss": r"loss: (\S+)", "broken": r"\p{L}"})
    story.platform(Starting=0, Downloading=100, Training=130, Uploading=900)
    for at, text in enumerate(["loss: 2.5.", "loss: high", "loss: nan", "[rank3]: RuntimeError: CUDA out of memory"]):
        story.print(200 + at, text)
    story.end(1000, "failed", failure_reason="AlgorithmError: , exit code: 1")
    report = json.loads(json.dumps(story.run.report().to_dict(), allow_nan=False))
    assert seconds(story) == {"waiting": 100, "download": 30, "training": 770, "upload": 100}
    assert report["metrics"] == {"loss": {"last": None, "points": [[START + 200, 2.5]]}}
    assert (report["verdict"]["cause"], report["verdict"]["ranks"]) == ("cuda-oom", [3])
    assert "broken" in report["notes"][0]


def test_with_any_events_lost_each_timeline_covers_the_run_exactly():
    noise, complete = random.Random(2), eventful(2)
    complete.lines = [line for line in complete.lines if '"usage"' not in line.text]
    for _ in range(40):
        story = Story()
        story.description, story.lines = complete.description, noise.sample(complete.lines, noise.randrange(80))
        report = story.run.report()
        assert report.html().endswith("</html>\n")
        for spans in report.timeline.values():
            assert (spans[0].start, spans[-1].end) == (START, START + 7100)
            assert all(one.start < one.end == following.start for one, following in pairwise(spans))


def test_a_long_curve_keeps_its_spike_and_its_mean():
    series = Series()
    for step in range(50_000):
        series.add(step, 99 if step == 1234 else step % 2)
    assert len(series.points) <= 400
    assert (series.low, series.high, series.last) == (0, 99, 1)
    assert math.isclose(series.mean, 0.5, abs_tol=0.01)


@pytest.mark.parametrize("pattern", [r"loss=([0-9.]+)|loss: ([0-9.]+)", r"loss(?:=([0-9.]+))?(?:: ([0-9.]+))?"])
def test_a_metric_is_the_first_group_that_matched(pattern):
    recording = Recording(Story(metrics={"loss": pattern}).description.request)
    for text in ("loss=0.7", "loss: 0.5", "no loss yet"):
        recording.add(LogLine("algo-1", 1, f"[rank 0] {text}"))
    assert (recording.metrics["loss"].high, recording.metrics["loss"].last) == (0.7, 0.5)


def test_memory_does_not_grow_with_the_log():
    recording = Recording(Story(metrics={"loss": r"loss=(\S+)"}).description.request)
    events = [
        Event(kind, "run", "algo-1", 0, 0, 1, {"cpu": 1}).to_line() for kind in ("usage", "checkpoint", "uploaded")
    ]
    sizes = []
    tracemalloc.start()
    for _ in range(3):
        for step in range(2100):
            for text in (*events, f"[rank 0] loss={step}"):
                recording.add(LogLine("algo-1", step, text))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] < sizes[1] * 1.1
