"""One seeded schedule of a run: its job file, its faults, its deciders, and what must hold of it afterwards.

The function's handler, the client's `ManifestJobs` and the SageMaker backend are the product's own.
"""

import contextlib
import io
import json
import os
import random
from collections import Counter
from unittest.mock import patch

from orchestrator.backends.base import FINAL_STATES
from orchestrator.backends.sagemaker import SageMakerBackend
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.plan import Plan
from orchestrator.contract.relaunch import RELAUNCH_REASONS, manifest_uri
from orchestrator.job.checks.fallbacks import fallback_jobs
from orchestrator.job.request.build import build_policy, build_request
from orchestrator.job.request.submission import Submission, Target
from orchestrator.job.spec.model import Job
from orchestrator.runs.relaunch import function
from orchestrator.runs.relaunch.jobs import ManifestJobs
from orchestrator.runs.relaunch.manifest import RunManifest
from orchestrator.runs.relaunch.spending import most_dollars
from orchestrator.runs.relaunch.starting import first_job, start_run
from tests.support.aws.virtual import PRICES, START, VirtualAccount

TARGET = Target("us-east-1", "arn:aws:iam::123456789012:role/train", "bucket", "image")
MANIFEST = manifest_uri(TARGET.bucket, "run")
HARDWARE = ("node-lost", "killed", "gpu-fault")
NOT_CURABLE = ("user-code", "script-quota", "unknown")
HORIZON = 4 * 86400


class Schedule:
    """Plays one seed. `problems` lists each broken promise, and `seen` what the seed happened to exercise."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        random.seed(seed)  # for the jitter of retries, and the order of the function's sweep
        self.account = account = VirtualAccount(dice)
        self.clock, self.problems, self.seen = account.clock, [], Counter()
        self.job = _random_job(dice)
        jobs = [self.job, *fallback_jobs(self.job)]
        requests = [build_request(job, TARGET, "run", "0123456789abcdef", {}) for job in jobs]
        self.policy = build_policy(self.job, TARGET, list(zip(jobs, requests, strict=True)))

        account.work, account.save_every = dice.choice([300, 900, 2000]), dice.choice([200, 200, 500, 1e9])
        account.fault_rate, account.shortage = dice.choice([0, 0.1, 0.1, 0.3]), dice.choice([0, 0, 0.2, 0.5])
        account.faults = [*HARDWARE, "internal-error", *dice.sample(NOT_CURABLE, dice.choice([0, 0, 1]))]
        for start in (START + dice.choice([0, dice.uniform(0, 2000)]) for _ in range(dice.choice([0, 0, 1, 2]))):
            account.quota_used.append((start, start + dice.choice([100, 1000, 2500])))
        for trouble in ("throttle", "error", "lose", "die", "pause"):
            account.trouble[trouble] = dice.choice([0, 0, 0.02, 0.3 if trouble == "throttle" else 0.06])
        account.on_create, account.on_end = self._on_create, self._on_end
        account.on_put, account.on_stop = self._on_put, self._on_stop
        self._stored, self._stop_recorded, self._stop_returned, self._is_submitted = {}, None, None, False

    def play(self):
        dice, clock = self.dice, self.clock
        clock.spawn(self._submit)
        clock.spawn(self._timer, dice.uniform(0, 300))
        for _ in range(dice.choice([0, 1, 1, 2])):
            clock.spawn(self._follow, dice.uniform(0, 1500))
        if dice.random() < 0.15:
            clock.spawn(dice.choice([self._stop, self._stop_in_console]), dice.uniform(0, 2500))
        self._stops_at_an_end = dice.random() < 0.25
        variables = {"AWS_REGION": TARGET.region, function.BUCKET_VARIABLE: TARGET.bucket}
        with self.account.installed(), patch.dict(os.environ, variables), contextlib.redirect_stdout(io.StringIO()):
            self._expect(clock.run(START + HORIZON), "the run never ended")
        if self._stored:
            self._check_the_end(RunManifest.from_json(json.dumps(self._stored).encode()))
        return self

    def _submit(self):
        manifest = RunManifest("run", self.clock.now, self.policy, prices=PRICES)
        try:
            submission = Submission(first_job(manifest).request, Plan(["train.py"]), [], policy=self.policy)
            start_run("sagemaker", SageMakerBackend(TARGET.region), submission, manifest, detach=True)
        except OrchestratorError:
            self.seen["submit refused"] += 1
        finally:
            self._is_submitted = True

    def _timer(self):
        while not self._is_submitted or any("/open/" in key for key in self.account.objects):
            self._invoke({}, self.dice.choice([0, 1, 1, 1, 1, 1, 1, 2]), late=20)
            self.clock.sleep(300)

    def _invoke(self, event, times, late):
        def call():
            with contextlib.suppress(OrchestratorError):
                try:
                    function.handler(event)
                except RuntimeError as error:  # a run that could not be decided, which only AWS may be to blame for
                    self._expect(
                        isinstance(error.__cause__, OrchestratorError), f"the function broke: {error.__cause__!r}"
                    )

        for _ in range(times):
            self.clock.spawn(call, self.dice.choice([0.1, 0.1, 0.3, self.dice.uniform(0, late)]))

    def _client(self):
        backend = SageMakerBackend(TARGET.region)
        return ManifestJobs(MANIFEST, "sagemaker", backend)

    def _follow(self):
        jobs = self._client()
        for _ in range(self.dice.choice([3, 10])):
            jobs.supervise()
            with contextlib.suppress(OrchestratorError):
                if (state := jobs.describe().state) in FINAL_STATES:
                    self.seen[f"client saw {state}"] += 1
                    return
            self.clock.sleep(self.dice.choice([2, 30, 200]))

    def _stop(self):
        with contextlib.suppress(OrchestratorError):
            self._client().stop()
            self._stop_returned = self.clock.now
            unstopped = [job.name for job in self.account.jobs.values() if job.status == "InProgress"]
            self._expect(not unstopped, f"stop returned, and {unstopped} goes on")

    def _stop_in_console(self):
        for job in self.account.jobs.values():
            if job.status == "InProgress":
                job.stop("console")

    def _on_end(self, job):
        self.seen[job.fate or f"{job.status} by {job.stopped_by}"] += 1
        self._invoke({"detail": {"TrainingJobName": job.name}}, self.dice.choice([0, 1, 1, 2, 3]), late=900)
        if self._stops_at_an_end and self.dice.random() < 0.5:  # just when deciders are about to create the next
            self.clock.spawn(self._stop, self.dice.uniform(0, 2.5))

    def _on_put(self, key, body):
        if key != MANIFEST.split("/", 3)[3]:
            return
        before, self._stored = self._stored, json.loads(body)
        if before.get("stop_requested"):
            self._expect(self._stored["stop_requested"], "the stop was forgotten")
            self._expect(self._stored["claim"] in (None, before["claim"]), "a job was claimed after the stop")
        elif self._stored["stop_requested"]:
            self._stop_recorded = self.clock.now
            self.seen["stop during a claim" if self._stored["claim"] else "stop"] += 1
        self._expect(before.get("end") in (None, self._stored["end"]), "the run's end changed")

    def _on_create(self, new):
        earlier = list(self.account.jobs.values())
        self._expect(all(job.ended for job in earlier), "two jobs live at once")
        if self._is_submitted:  # `submit` itself retries, and stops its job if it came too late
            self._expect(self._stop_returned is None, "a job was created after stop had returned")
            self._expect(not self._stored["end"], "a job was created after the run's end")
            self._expect(earlier or self._stored["refusal"], "a submit that had failed was started")
        self.seen["created while stop waited"] += self._stop_recorded is not None
        if not earlier:
            return
        last, when = earlier[-1], self.policy.when
        self.seen["relaunch"] += 1
        self.seen["fallback"] += (new.spot, new.request["ResourceConfig"]) != (
            last.spot,
            last.request["ResourceConfig"],
        )
        self._expect(last.status != "Completed" and last.fate not in NOT_CURABLE, f"relaunched after {last.fate}")
        may_go_on = "max_runtime" in when or (last.spot and self.policy.budget)  # the discount left some of it
        self._expect(last.fate != "max_runtime" or may_go_on, "relaunched after max_runtime unasked")
        self._expect(not (last.has_pool and last.fate in HARDWARE), "the warm pool outlived a hardware fault")
        if last.stopped_by == "console":  # a job that was overdue for being stopped anyway cannot be told apart
            self._expect(self._had_waited(last, last.stopped_at, 900), "relaunched after a stop in the console")

    def _on_stop(self, job):
        # It may get its instances between the decision and the call.
        waited = self._stored["jobs"][-1]["timed_out"] and self._had_waited(job, self.clock.now, 120)
        came_too_late = self._stored["end"] and len(self.account.jobs) == 1  # `submit` paused until it was given up
        self._expect(self._stop_recorded or waited or came_too_late, f"the healthy job {job.name} was stopped")

    def _had_waited(self, job, at, slack):
        """Return whether the job had waited for max_pending at that time, or up to `slack` seconds before it."""
        return any(
            min(end, at) - start >= 1800 and end >= at - slack for start, end in job.waits if self.job.max_pending
        )

    def _check_the_end(self, manifest):
        jobs, account = list(self.account.jobs.values()), self.account
        if not manifest.end:
            self._expect(not jobs and MANIFEST.split("/", 3)[3] not in account.objects, "the run has no end")
            return
        self.seen[f"run {manifest.end.state}"] += 1
        self.seen["out of budget"] += "budget" in f"{manifest.end.stop_reason} {manifest.end.explanation}"
        self._expect([job.name for job in manifest.jobs] == [job.name for job in jobs], "a job is not on record")
        is_done = bool(jobs) and jobs[-1].status == "Completed"
        self._expect((manifest.end.state == "completed") == is_done, "the run's state is not its last job's")
        cost = sum(job.cost for job in jobs)
        self._expect(cost <= (self.policy.budget or cost), f"${cost:.2f} is over the budget")
        self._expect(cost <= most_dollars(self.policy, PRICES), f"${cost:.2f} is more than the plan showed")
        # Without a limit to blame, or a person, the run must have finished.
        is_excused = (
            (manifest.end.verdict and manifest.end.verdict.cause == "launch-failed")
            or manifest.stop_requested
            or manifest.end.explanation
            or manifest.end.stop_reason == "budget"
        )
        is_excused = (
            is_excused or manifest.refusal or not (self.policy.times and jobs) or jobs[-1].stopped_by == "console"
        )
        self._expect(is_done or is_excused, "the run ended for no reason")

        subjects = Counter(subject for _, subject, _ in account.published)
        counts = subjects[f"run {manifest.end.state}"], subjects["run was relaunched"]
        expected = 1, max(0, len(jobs) - 1)
        if not any(account.trouble[trouble] for trouble in ("die", "lose", "pause")):
            is_right = counts == expected or (manifest.stop_requested and counts == (1, expected[1] - 1))
            self._expect(is_right or manifest.undelivered, f"{counts} messages were sent, not {expected}")
        self._expect(counts[0] or manifest.undelivered, "the end was never notified")
        self.seen["end notified twice"] += counts[0] > 1
        self.seen["restart notified"] += subjects["run restarted"]

    def _expect(self, holds, problem):
        if not holds:
            self.problems.append(f"at {self.clock.now - START:.0f} s, {problem}")


def _random_job(dice):
    keys = {"name": "run", "train": "train.py", "nodes": 2, "notify": "arn:aws:sns:us-east-1:123456789012:topic"}
    keys |= {"checkpoints": {"sync": "agent"}, "max_runtime": dice.choice(["10m", "40m", "3h"])}
    keys |= dice.choice(
        [
            {"instance": "ml.g5.xlarge"},
            {"instance": "ml.m5.large"},
            {"instance": ["ml.g5.xlarge", "ml.g5.12xlarge"]},
            {"instance": "ml.g5.xlarge", "warm_pool": "10m"},
            {"instance": "ml.g5.xlarge", "spot": True},
            {"instance": "ml.g5.xlarge", "spot": True, "max_runtime": "40m", "max_wait": "1h"},
        ]
    )
    keys |= dice.choice([{}, {"max_pending": "30m"}]) | dice.choice([{}, {"budget": dice.uniform(0.8, 6)}])
    when = [reason for reason in RELAUNCH_REASONS if dice.random() < (0.4 if reason == "max_runtime" else 0.95)]
    fallback = [{"spot": False}, {"instance": "ml.g5.12xlarge"}][: dice.choice([0, 1, 2])]
    return Job.model_validate(
        {**keys, "relaunch": {"times": dice.choice([0, 1, 3, 3, 5]), "when": when, "fallback": fallback}}
    )


def play(seeds):
    """Return the problems of these seeds, and how often each situation came up."""
    problems, seen = [], Counter()
    for seed in seeds:
        schedule = Schedule(seed).play()
        problems += [f"seed {seed}: {problem}" for problem in schedule.problems]
        seen += schedule.seen
    return problems, seen
