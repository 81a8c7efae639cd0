"""Keeps what torch's Flight Recorder holds in the middle of a scenario on the rig, for test_records.py.

    python -m tests.nccl.record 2.14 'absent.py item' [RANKS]

It uses the interpreter that ORCHESTRATOR_TEST_CUDA_PYTHON names, and files the record under the given release.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

from tests.nccl.cases import SCENARIOS
from tests.support.loopback import REPOSITORY, run_bare
from tests.support.rig import NEW_TORCH, rig

RECORDS = Path(__file__).with_name("records")


def record_path(release, train):
    return RECORDS / f"{release}-{train.replace('.py', '').replace(' ', '-')}.json.gz"


def main(release, train, ranks="2"):
    with tempfile.TemporaryDirectory() as folder, rig(NEW_TORCH, int(ranks)) as (python, variables):
        own = {"RECORDS": folder, "REPOSITORY": str(REPOSITORY), "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
        words = ["recorded.py", *train.split()]
        outcome = run_bare(python, SCENARIOS, words, ranks=int(ranks), time_limit=60, env={**variables, **own})
        assert outcome.completed, outcome.log
        records = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(int(ranks))]
    record_path(release, train).write_bytes(gzip.compress(json.dumps(records).encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
