"""Every scenario on the NCCL rig: what is expected, against what came of it."""

import argparse

from benchmarks.batches import Trial, add_options, run_batch
from tests.nccl.cases import CASES, HANG_TIMEOUT, Case
from tests.support.rig import NEW_TORCH, OLD_TORCH, lacking


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nccl", description=__doc__)
    parser.add_argument("only", nargs="*", help="run just the cases whose names start with one of these")
    parser.add_argument("--list", action="store_true", help="print the table, and run nothing")
    add_options(parser, "out/nccl")
    by_hand = parser.add_argument_group("one scenario by hand, which inherits the rig's variables")
    by_hand.add_argument("--run", metavar="'SCRIPT ARGS'", help="run this, and print its logs")
    by_hand.add_argument("--ranks", type=int, choices=(2, 4, 6, 8), default=2)
    by_hand.add_argument("--hang-timeout", type=float, default=HANG_TIMEOUT, metavar="SECONDS", help="0 is off")
    by_hand.add_argument("--restarts", type=int, default=0)
    by_hand.add_argument("--time-limit", type=float, default=90, metavar="SECONDS", help="then the job is killed")
    by_hand.add_argument("--old-torch", action="store_true", help="torch 2.2")
    options = parser.parse_args()

    if options.run:
        plan = {"hang_timeout": options.hang_timeout or None, "restarts": options.restarts}
        torch = OLD_TORCH if options.old_torch else NEW_TORCH
        cases = [Case(options.run, None, ranks=options.ranks, torch=torch, time_limit=options.time_limit, **plan)]
    else:
        cases = [case for case in CASES if case.name.startswith(tuple(options.only or [""]))]
    if not cases:
        parser.error("no case has such a name; --list shows them")
    if options.list:
        print(*(f"{'ci' if case.ci else '  '} {case.name} | {case.expected}" for case in cases), sep="\n")
    elif reason := next(filter(None, (lacking(case.torch) for case in cases)), None):
        parser.error(reason)
    elif options.run:
        outcome = cases[0].run()
        outcome.show()
        print(f"{outcome.describe()} | {outcome.seconds:.0f} s, {outcome.cpu_seconds:.0f} s of CPU")
    else:
        run_batch([_trial(case) for case in cases], options.parallel, options.logs)


def _trial(case: Case) -> Trial:
    kind = getattr(case.expected, "cause", None) or type(case.expected).__name__.lower()
    return Trial(case.name, kind, str(case.expected), case.run, case.expected.misses)


if __name__ == "__main__":
    main()
