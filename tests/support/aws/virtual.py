"""SageMaker, S3, CloudWatch and SNS in memory and on virtual time, behind the product's own clients.

Every process and every job is a greenlet. A call takes time before and after its effect, so that others come between,
and it may be throttled, fail, lose its answer, or be the last thing that its process does.
"""

import heapq
import io
import itertools
import json
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone
from types import SimpleNamespace
from unittest.mock import patch

from botocore.exceptions import ClientError, ReadTimeoutError
from greenlet import getcurrent, greenlet

from orchestrator.aws import clients
from orchestrator.contract.checkpoints import Manifest, SavedFile
from orchestrator.contract.events import Event
from orchestrator.contract.verdict import Verdict
from orchestrator.job.request.fleets import fleet_choices
from orchestrator.job.request.submission import checkpoint_prefix

START = 1_800_000_000.0
PRICES = {"ml.g5.xlarge": 1.4, "ml.g5.12xlarge": 7.1, "ml.m5.large": 0.6}
FAILURES = {
    "node-lost": f"AlgorithmError: {Verdict('node-lost', 'algo-2 is gone').failure_text()}, exit code: 1",
    "killed": "AlgorithmError: , exit code: 137",
    "gpu-fault": f"AlgorithmError: {Verdict('gpu-fault', 'Xid 79').failure_text()}, exit code: 1",
    "internal-error": "InternalServerError: We encountered an internal error.",
    "user-code": f"AlgorithmError: {Verdict('user-exception', 'rank 1 on algo-2: KeyError').failure_text()}",
    "script-quota": f"AlgorithmError: {Verdict('quota', 'rank 0 on algo-1: ResourceLimitExceeded').failure_text()}",
    "unknown": "ClientError: Please use an instance type with more memory",
}


class Died(BaseException):
    """Ends a process without running any of its handlers for errors."""


class Clock:
    """Runs greenlets in the order of their virtual times."""

    def __init__(self):
        self.now = START
        self._due, self._order, self._main = [], itertools.count(), getcurrent()

    def spawn(self, function, after=0):
        def run():
            with suppress(Died):
                function()

        heapq.heappush(self._due, (self.now + after, next(self._order), greenlet(run, self._main)))

    def sleep(self, seconds):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), getcurrent()))
        self._main.switch()

    def run(self, until):
        """Run until nothing is left to do. Return False if `until` came first."""
        while self._due and self._due[0][0] < until:
            self.now, _, process = heapq.heappop(self._due)
            process.switch()
        return not self._due


class Job:
    """One training job, which lives out a fate that the account's dice choose."""

    def __init__(self, account, request):
        self.account, self.request, self.name, self.clock = account, request, request["TrainingJobName"], account.clock
        self.created, self.visible = self.clock.now, self.clock.now + account.dice.choice([0, 0, 0, 2, 20])
        self.status, self.phases, self.fields = "InProgress", [], {}
        self.fate, self.stopped_by, self.stopped_at, self.ended = None, None, None, None
        self.waiting_since, self.seconds, self.dollars = self.created, 0, 0
        self.spot = request.get("EnableManagedSpotTraining", False)
        self.fleet = account.dice.choice(fleet_choices(request["ResourceConfig"]))
        self.price = sum(PRICES[name] * count for name, count in self.fleet.items()) / 3600
        self.pool_until, self._waits = None, []
        self.lines = []
        self._enter("Starting" if self.spot else "Pending")

    def describe(self):
        resources = dict(self.request["ResourceConfig"])
        if "InstancePreferences" in resources and self.seconds:
            ((resources["SelectedInstanceType"], resources["SelectedInstanceCount"]),) = self.fleet.items()
        pool = {} if not self.pool_until else {"Status": "Available" if self.has_pool else "Terminated"}
        if self.has_pool and self.clock.now < self.ended + 8:
            pool = {"Status": "InUse"}
        times = {"CreationTime": _date(self.created), "LastModifiedTime": self.phases[-1]["StartTime"]}
        status = {
            "TrainingJobStatus": self.status,
            "SecondaryStatus": self.phases[-1]["Status"],
            "WarmPoolStatus": pool,
        }
        steps = {"SecondaryStatusTransitions": list(self.phases)}
        return {**self.request, "ResourceConfig": resources, **times, **status, **steps, **self.fields}

    @property
    def has_pool(self):
        return (self.pool_until or 0) > self.clock.now

    @property
    def waits(self):
        """The start and the end of each period without instances."""
        return self._waits + ([(self.waiting_since, float("inf"))] if self.waiting_since else [])

    @property
    def cost(self):
        return self.dollars + (self.pool_until - self.ended) * self.price if self.pool_until else self.dollars

    def stop(self, by):
        self.status, self.stopped_by, self.stopped_at = "Stopping", by, self.clock.now

    def live(self):
        dice = self.account.dice
        ending = self._wait_for_instances() or self._train()
        if self.stopped_by:
            if not self.seconds and dice.random() < 0.3:  # it may go on starting for minutes
                self._pass(dice.uniform(0, 400))
                self._enter("Downloading")
            self._enter("Stopping")
            if dice.random() < 0.1:
                ending, self.fields = "Failed", {"FailureReason": FAILURES["killed"]}
        if self.seconds and ending != "Failed":
            self._pass(dice.uniform(5, 200), is_billed=True)  # the grace, and the upload
            self._enter("Uploading")
        if self.stopped_by and ending != "Failed":
            ending = "Stopped"
        self._enter(ending)
        self.status, self.ended = ending if ending in ("Completed", "Failed") else "Stopped", self.clock.now
        billed = int(self.seconds * (dice.uniform(0.2, 1) if self.spot else 1))
        self.dollars = billed * self.price
        if self.seconds:
            self.fields |= {"TrainingTimeInSeconds": int(self.seconds), "BillableTimeInSeconds": billed}
            if keep := self.request["ResourceConfig"].get("KeepAlivePeriodInSeconds"):
                self.pool_until = self.ended + keep
        self.account.on_end(self)

    def _wait_for_instances(self):
        dice, limits = self.account.dice, self.request["StoppingCondition"]
        is_short = dice.random() < self.account.shortage
        wait = dice.choice([600, 2500, 6000]) if is_short else dice.uniform(30, 300)
        is_accelerated = any(name.startswith("ml.g") for name in self.fleet)
        while self.clock.now < self.waiting_since + wait:
            if self.stopped_by:
                return "Stopped"
            waited = self.clock.now - self.created
            if is_accelerated and waited >= limits.get("MaxPendingTimeInSeconds", 1e9):
                self.fate = "capacity"
                return dice.choice(["Stopped", "MaxWaitTimeExceeded"])  # AWS does not say which
            if self.spot and waited >= limits["MaxWaitTimeInSeconds"]:
                self.fate = "max_wait"
                return "MaxWaitTimeExceeded"
            self._pass(min(45, wait))
        if self.stopped_by:
            return "Stopped"
        if is_short and not self.spot and dice.random() < 0.6:
            self.fate, self.fields = "capacity", {"FailureReason": "CapacityError: Unable to provision the capacity"}
            return "Failed"
        self._waits.append((self.waiting_since, self.clock.now))
        self.waiting_since = None
        self._enter("Downloading")
        self._enter("Training")
        return None

    def _train(self):
        account, dice, limits = self.account, self.account.dice, self.request["StoppingCondition"]
        work = account.saved_work
        while work < account.work:
            if self.stopped_by:
                return "Stopped"
            if self.seconds >= limits["MaxRuntimeInSeconds"]:
                self.fate = "max_runtime"
                return "MaxRuntimeExceeded"
            work += self._pass(min(60, limits["MaxRuntimeInSeconds"] - self.seconds), is_billed=True)
            if work - account.saved_work >= account.save_every:
                self._save(work)
            if self.stopped_by or dice.random() >= account.fault_rate:
                continue
            fault = dice.choice([*account.faults, "restart", *["interruption"] * self.spot])
            if fault == "restart":
                data = {"verdict": Verdict("rank-stalled", "rank 1 is stuck").to_dict(), "restart": True}
                self.lines.append(Event("verdict", "run", "algo-1", 0, len(self.lines), self.clock.now, data))
            elif fault == "interruption":
                self._enter("Interrupted")
                self._enter("Starting")
                self.waiting_since, work = self.clock.now, account.saved_work
                if ending := self._wait_for_instances():
                    return ending
            else:
                self.fate, self.fields = fault, {"FailureReason": FAILURES[fault]}
                return "Failed"
        return "Completed"

    def _save(self, work):
        self.account.saved_work, number = work, int(work)
        files = {"last.pt": SavedFile(8, number, save=number, key="last.pt")}
        manifest = Manifest(number, "last.pt", number, self.clock.now, files)
        key = checkpoint_prefix(self.request).split("/", 3)[3]
        for old in [name for name in self.account.objects if name.startswith(key)]:
            del self.account.objects[old]
        self.account.put_object("", key + "last.pt", bytes(8))
        self.account.put_object("", key + manifest.key, json.dumps(manifest.to_dict()).encode())

    def _pass(self, seconds, is_billed=False):
        self.clock.sleep(seconds)
        self.seconds += seconds * is_billed
        return seconds

    def _enter(self, phase):
        self.phases.append({"Status": phase, "StartTime": _date(self.clock.now)})


class VirtualAccount:
    """The services' state, with one method for each operation, and a record of what was done to it."""

    def __init__(self, dice):
        self.dice, self.clock = dice, Clock()
        self.jobs, self.objects, self.published = {}, {}, []
        self.on_end = self.on_create = self.on_put = self.on_stop = lambda *_: None
        self.work, self.saved_work, self.save_every = 2000, 0, 400  # seconds of training
        self.faults, self.fault_rate, self.shortage = ["node-lost"], 0, 0
        self.quota_used = []  # periods
        self.trouble = defaultdict(float)  # the chance in each call of `throttle`, `error`, `lose`, `die` and `pause`
        self._etags = itertools.count()

    @contextmanager
    def installed(self):
        """Give this thread virtual time, and the product this account in place of botocore's clients."""
        thread, services = threading.get_ident(), {}

        def only_here(virtual, real):
            return lambda *arguments: (virtual if threading.get_ident() == thread else real)(*arguments)

        def client(_, service, region=None):
            return services.setdefault(service, clients.Client(_Connection(self, service)))

        with ExitStack() as stack:
            for name in ("time", "monotonic", "sleep"):
                virtual = self.clock.sleep if name == "sleep" else lambda: self.clock.now
                stack.enter_context(patch.object(time, name, only_here(virtual, getattr(time, name))))
            stack.enter_context(patch.object(clients.Aws, "client", client))
            for limiters in (clients._LOG_LIMITERS, clients._TRAINING_LIMITERS):  # their locks know no greenlets
                stack.enter_context(patch.dict(limiters, clear=True))
            yield self

    def create_training_job(self, **request):
        name, count = request["TrainingJobName"], request["ResourceConfig"]["InstanceCount"]
        # A twin's job holds the quota, and SageMaker may check that before the name.
        is_twin = name in self.jobs and not self.jobs[name].ended and self.dice.random() < 0.3
        if is_twin or any(start <= self.clock.now < end for start, end in self.quota_used):
            raise refusal(
                "ResourceLimitExceeded",
                f"The account-level service limit 'x for training job usage' is {count} Instances, with current "
                f"utilization of {count} Instances and a request delta of {count} Instances.",
            )
        if name in self.jobs:
            raise refusal("ResourceInUse")
        job = Job(self, request)
        self.on_create(job)
        for other in self.jobs.values():
            if other.has_pool and other.fleet == job.fleet and not job.spot:
                other.pool_until = self.clock.now
        self.jobs[name] = job
        self.clock.spawn(job.live)

    def describe_training_job(self, TrainingJobName):
        return self._job(TrainingJobName).describe()

    def stop_training_job(self, TrainingJobName):
        if (job := self._job(TrainingJobName)).status != "InProgress":
            raise refusal("ValidationException", f"The request was rejected because the job is {job.status}.")
        self.on_stop(job)
        job.stop("product")

    def update_training_job(self, TrainingJobName, ResourceConfig):
        job = self._job(TrainingJobName)
        job.pool_until = min(job.pool_until, self.clock.now + self.dice.uniform(0, 10))

    def get_object(self, Bucket, Key):
        if Key not in self.objects:
            raise refusal("NoSuchKey", status=404)
        body, etag, _ = self.objects[Key]
        return {"Body": io.BytesIO(body), "ETag": etag, "ContentLength": len(body)}

    def put_object(self, Bucket, Key, Body, IfMatch=None, IfNoneMatch=None):
        etag = self.objects[Key][1] if Key in self.objects else None
        if (IfNoneMatch and etag) or (IfMatch and IfMatch != etag):
            raise refusal("PreconditionFailed", status=412)
        self.objects[Key] = Body, str(next(self._etags)), _date(self.clock.now)
        self.on_put(Key, Body)

    def delete_object(self, Bucket, Key):
        self.objects.pop(Key, None)

    def list_objects_v2(self, Bucket, Prefix, MaxKeys):
        found = [(key, *entry) for key, entry in self.objects.items() if key.startswith(Prefix)]
        return {"Contents": [{"Key": key, "Size": len(body), "LastModified": at} for key, body, _, at in found]}

    def filter_log_events(self, logStreamNamePrefix, startTime, endTime, **_):
        job = self.jobs[logStreamNamePrefix.rstrip("/")]
        stream = {"logStreamName": f"{job.name}/algo-1-1", "eventId": ""}
        lines = [line for line in job.lines if startTime <= line.time * 1000 <= endTime]
        return {"events": [{**stream, "timestamp": line.time * 1000, "message": line.to_line()} for line in lines]}

    def publish(self, TopicArn, Subject, Message):
        self.published.append((self.clock.now, Subject, Message))

    def _job(self, name):
        if name not in self.jobs or self.clock.now < self.jobs[name].visible:
            raise refusal("ValidationException", "Requested resource not found.")
        return self.jobs[name]


class _Connection:
    """Stands where a botocore client would."""

    def __init__(self, account, service):
        self._account = account
        self.meta = SimpleNamespace(
            service_model=SimpleNamespace(signing_name=service), method_to_api_mapping=defaultdict(str)
        )

    def __getattr__(self, operation):
        account, dice = self._account, self._account.dice

        def happens(trouble):
            return dice.random() < account.trouble[trouble]

        def call(**parameters):
            # The client's timeouts bound the way there. Afterwards a process may pause for long, as a laptop does.
            account.clock.sleep(dice.uniform(1, 35) if happens("pause") else dice.uniform(0.01, 0.3))
            if happens("die"):
                raise Died
            if happens("throttle"):
                raise refusal("ThrottlingException", "Rate exceeded")
            if happens("error"):
                raise refusal("InternalFailure", status=500)
            answer = getattr(account, operation)(**parameters)
            account.clock.sleep(dice.choice([5, 60, 200, 700]) if happens("pause") else dice.uniform(0.01, 0.3))
            if happens("die"):
                raise Died
            if happens("lose"):
                raise ReadTimeoutError(endpoint_url="virtual")
            return answer

        return call


def refusal(code, message="", status=400):
    return ClientError(
        {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}, ""
    )


def _date(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc)
