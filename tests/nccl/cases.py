"""The scenarios that run on the NCCL rig, each with what must come of it. CI runs those marked `ci`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.loopback import run_job
from tests.support.rig import NEW_TORCH, OLD_TORCH, rig

SCENARIOS = Path(__file__).with_name("scenarios")
HANG_TIMEOUT = 10
NONE_MISSING_TIMEOUT = 120  # for ranks that all wait on NCCL, which slow GPU work can look like


@dataclass(frozen=True)
class Completes:
    """The job completes without a verdict, and was watched unless a warning says otherwise."""

    warning: str | None = None

    def __str__(self):
        return f"completes, with the warning {self.warning}" if self.warning else "completes"

    def misses(self, outcome):
        if not outcome.completed or outcome.verdict:
            yield "it did not complete at the first attempt"
        if self.warning and self.warning not in outcome.warnings:
            yield f"there is no warning {self.warning}"
        if self.warning != "rank-unwatched":
            if "rank-unwatched" in outcome.warnings:
                yield "a rank was not watched"
            if not any(event.data.get("collectives") for event in outcome.events("usage")):
                yield "no collective was counted"


@dataclass(frozen=True)
class Ends:
    """The job fails with this verdict. None stands for any cause, or any ranks."""

    cause: str | None
    ranks: list[int] | None
    says: tuple[str, ...] = ()
    after: float = 0  # seconds from joining, at least
    before: float | None = None  # seconds that it had hung, at most

    def __str__(self):
        parts = [self.cause or "ended", self.ranks, *self.says]
        parts += [f"after {self.after} s" if self.after else None, f"before {self.before} s" if self.before else None]
        return " ".join(str(part) for part in parts if part is not None)

    def misses(self, outcome):
        if not (verdict := outcome.verdict):
            yield "there is no verdict"
            return
        event = outcome.events("verdict")[0]
        if set(outcome.exit_codes) != {1}:
            yield f"the nodes' exit codes are {outcome.exit_codes}"
        if self.cause not in (None, verdict.cause):
            yield f"the cause is not {self.cause}"
        if self.ranks not in (None, verdict.ranks):
            yield f"the ranks are not {self.ranks}"
        for text in self.says:
            if not re.search(rf"{re.escape(text)}\b", verdict.summary):
                yield f"the summary lacks {text}"
        if event.time - outcome.joined_at < self.after:
            yield f"it was ended sooner than {self.after} s"
        if self.before and event.data["stalled_seconds"] >= self.before:
            yield f"it was left to hang for {self.before} s"


class FallsBack:
    """The hang is said first, then the transports are tested, and the job completes without peer-to-peer."""

    def __str__(self):
        return "a verdict, transport tests, and completes"

    def misses(self, outcome):
        if not outcome.completed:
            yield "it did not complete"
        tests = [(event.data["setting"], event.data["works"]) for event in outcome.events("transport")]
        if tests != [("the default", False), ("NCCL_P2P_DISABLE=1", True)]:
            yield f"the transport tests were {tests}"
        if "transport-fallback" not in outcome.warnings:
            yield "there is no warning transport-fallback"
        earlier = outcome.logs[0].partition("transport test")[0].splitlines()
        said = [line for line in earlier if line.startswith("[orchestrator]") and "suspected hang" not in line]
        if not (outcome.verdict and any(outcome.verdict.summary in line for line in said)):
            yield "the verdict is not in the log before the first transport test"


@dataclass(frozen=True)
class Case:
    train: str
    expected: Completes | Ends | FallsBack | None
    env: dict[str, str] = field(default_factory=dict)
    ranks: int = 2
    hang_timeout: float | None = HANG_TIMEOUT
    restarts: int = 0
    torch: str = NEW_TORCH
    time_limit: float = 90  # seconds from joining, after which the job counts as never ended
    ci: bool = False

    @property
    def name(self):
        words = [self.train.replace(".py", ""), *(f"{name}={value}" for name, value in self.env.items())]
        words += [f"ranks={self.ranks}"] * (self.ranks != 2) + ["hang_timeout=off"] * (self.hang_timeout is None)
        return " ".join(words + ["torch=2.2"] * (self.torch == OLD_TORCH))

    def run(self):
        with rig(self.torch, self.ranks) as (python, variables):
            shape = {"nodes": 2, "procs": self.ranks // 2, "gpus": True, "env": {**variables, **self.env}}
            plan = {"hang_timeout": self.hang_timeout, "restarts": self.restarts}
            return run_job(python, SCENARIOS, self.train.split(), time_limit=self.time_limit, **shape, **plan)


def line_of(script, text):
    lines = (SCENARIOS / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{script}:{number}"


def healthy(train, warning=None, **options):
    return Case(train, Completes(warning), **options)


def chain(*trains, **options):
    return healthy(" ".join(["chain.py", *trains]), time_limit=60 + 45 * len(trains), ci=True, **options)


def mismatch(train, *calls, **options):
    """Proof, so it needs no hang_timeout. `calls` are parts of the lines that the verdict must point to."""
    lines = tuple(line_of(train.split()[0], call) for call in calls)
    named = [3] if options.get("ranks") == 4 else [0, 1]
    return Case(train, Ends("collective-mismatch", named, lines), **{"hang_timeout": None, **options})


def stalled(train, **options):
    return Case(train, Ends("rank-stalled", [options.get("ranks", 2) - 1], after=HANG_TIMEOUT), **options)


def left(train, **options):
    """Proof, so it needs no hang_timeout."""
    return Case(train, Ends("rank-exited-early", [1]), hang_timeout=None, **options)


def none_missing(train, expected_ranks, **options):
    return Case(train, Ends(None, expected_ranks, after=NONE_MISSING_TIMEOUT), time_limit=220, **options)


def falls_back(train, env, **options):
    return Case(train, FallsBack(), env, ranks=4, restarts=1, time_limit=360, **options)


EAGER, BUFFERED = {"EAGER": "1"}, {"RIG_BUFFERED": "1"}
BROADCAST, USUAL = "dist.broadcast", "the usual call"

# The longest come first, so that they do not hold up the end of a parallel run.
CASES = [
    none_missing("steps.py", [], env={"RIG_FAULT": "network", "RIG_FAULT_AFTER": "10", "RIG_SPIN": "10"}, ci=True),
    falls_back("first.py none", {**EAGER, "RIG_FAULT": "p2p-init", "RIG_SPIN": "10"}),
    chain("overlap.py", "uneven.py busy", "slow_gpu.py", "posted.py cpu", "pipeline.py compute", "again.py none"),
    chain("coalesced.py none", "busy.py gpu", "posted.py gpu both batch", "run_ahead.py", env={**EAGER, **BUFFERED}),
    chain("ddp.py none", "tensor_parallel.py none", "fsdp.py none"),
    chain("groups.py none", "pipeline.py none", "pipeline.py none batch", env=EAGER, ranks=4),
    none_missing("pipeline.py deadlock", None),
    none_missing("pipeline.py deadlock batch", None),
    falls_back("first.py none", {"RIG_FAULT": "p2p-kernel"}),
    falls_back("first.py ddp", {"RIG_FAULT": "p2p-init"}),
    # Healthy jobs, one at a time
    healthy("overlap.py"),
    healthy("overlap.py", hang_timeout=None, ci=True),
    healthy("uneven.py busy"),
    healthy("slow_gpu.py"),
    healthy("slow_gpu.py", env={"RIG_SPIN": "0"}),
    healthy("slow_gpu.py", env={"TORCH_NCCL_ENABLE_TIMING": "1"}),
    healthy("busy.py cpu"),
    healthy("busy.py gpu"),
    healthy("busy.py cpu", env=EAGER),
    healthy("run_ahead.py"),
    healthy("pipeline.py none", ranks=4),
    healthy("pipeline.py none batch", ranks=4),
    healthy("pipeline.py compute"),
    healthy("pipeline.py compute batch"),
    healthy("pipeline.py compute", env={**EAGER, **BUFFERED}),
    healthy("posted.py cpu"),
    healthy("posted.py gpu"),
    healthy("posted.py cpu both batch"),
    healthy("posted.py gpu both", env=EAGER),
    healthy("uneven_batches.py", env=BUFFERED, ranks=4),
    healthy("coalesced.py none"),
    healthy("groups.py none", ranks=4),
    healthy("again.py none"),
    healthy("again.py none", env=EAGER),
    healthy("ddp.py none"),
    healthy("ddp.py slow", "straggler"),
    healthy("tensor_parallel.py none", ranks=4),
    healthy("fsdp.py none"),
    # Different collectives
    mismatch("mismatch.py operation", BROADCAST, USUAL, ci=True),
    mismatch("mismatch.py operation", BROADCAST, USUAL, hang_timeout=HANG_TIMEOUT),
    mismatch("mismatch.py operation", BROADCAST, USUAL, ranks=4),
    mismatch("mismatch.py size", "all_reduce(mine)"),
    mismatch("mismatch.py gather", "all_gather_into_tensor"),
    mismatch("coalesced.py size", "_coalescing_manager", ci=True),
    mismatch("uneven.py mismatch", BROADCAST, USUAL),
    Case("groups.py order", Ends("collective-mismatch", [3], after=HANG_TIMEOUT), ranks=4, time_limit=110),
    # A rank that does not come
    stalled("absent.py item", ci=True),
    stalled("absent.py item", env={"RIG_SPIN": "100"}),
    stalled("absent.py item", env={"RIG_SPIN": "0"}),
    stalled("absent.py synchronize", env=EAGER),
    stalled("absent.py barrier"),
    stalled("absent.py ahead"),
    stalled("absent.py log"),
    stalled("absent.py empty_cache"),
    stalled("pipeline.py absent"),
    stalled("pipeline.py absent batch", ci=True),
    stalled("pipeline.py absent", env=BUFFERED),
    stalled("pipeline.py absent", ranks=4),
    stalled("uneven.py absent"),
    stalled("coalesced.py absent"),
    stalled("groups.py absent", ranks=4),
    stalled("groups.py new", ranks=4),
    stalled("first.py absent"),
    stalled("again.py absent"),
    stalled("ddp.py absent"),
    stalled("tensor_parallel.py absent"),
    stalled("fsdp.py absent"),
    # A rank that leaves
    Case("leaves.py raise", Ends("user-exception", [1], (line_of("leaves.py", "raise ValueError"),))),
    left("leaves.py exit", ci=True),
    left("leaves.py exit", env={"RIG_FAULT": "remote-error"}),
    left("leaves.py destroy"),
    left("destroy.py extra"),
    left("first.py exit"),
    Case("pipeline.py exit", Ends("rank-exited-early", [1], after=HANG_TIMEOUT)),
    # Hangs inside NCCL
    Case("first.py none", Ends("collective-timeout", [], before=NONE_MISSING_TIMEOUT), {"RIG_FAULT": "network"}),
    Case("destroy.py none", Ends(None, None, ("destroy_process_group",)), {"RIG_FAULT": "destroy"}, time_limit=220),
    # Torch's own timeout comes first. The variable shortens the minute for which torch lingers after it.
    Case(
        "absent.py item",
        Ends("rank-stalled", [1]),
        {"TIMEOUT": "14", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"},
        hang_timeout=None,
    ),
    # No record
    healthy("busy.py cpu", "rank-unwatched", env={"TORCH_FR_BUFFER_SIZE": "0"}, ci=True),
    healthy("busy.py cpu", "rank-unwatched", env={"TORCH_DIST_USE_NCCL2": "1"}),
    # Torch 2.2
    healthy("busy.py cpu", torch=OLD_TORCH, ci=True),
    healthy("slow_gpu.py", torch=OLD_TORCH),
    healthy("pipeline.py compute", torch=OLD_TORCH),
    # Dumping the record of 2.2 after one of these would crash the rank.
    healthy("uneven.py busy", "rank-unwatched", torch=OLD_TORCH),
    healthy("pipeline.py compute batch", "rank-unwatched", torch=OLD_TORCH),
    stalled("pipeline.py absent", torch=OLD_TORCH),
    stalled("absent.py item", torch=OLD_TORCH, ci=True),
    mismatch("mismatch.py operation", torch=OLD_TORCH),
]
