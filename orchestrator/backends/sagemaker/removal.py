"""Which prefixes are one run's alone, and their deletion."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from orchestrator.aws import training
from orchestrator.aws.clients import PARALLEL_CALLS, Aws
from orchestrator.aws.errors import AwsError
from orchestrator.aws.s3 import as_folder, delete_object, list_objects
from orchestrator.backends.base import Description, Place
from orchestrator.job.request.submission import checkpoint_prefix

_LATE_SECONDS = 900  # for an upload that completes after its job's recorded end


def places(aws: Aws, run: Description, jobs: Sequence[str]) -> list[Place]:
    """Return the run's prefixes. Only those that we derived from its name are its own: a raw field can name any."""
    results = as_folder(run.request["OutputDataConfig"]["S3OutputPath"])
    own = {f"{results}{job}/": rf"runs/{job}/" for job in jobs}
    if checkpoints := checkpoint_prefix(run.request):
        own[checkpoints] = rf"checkpoints/{run.name}/([0-9a-f]+/)?"
    found = []
    for prefix, pattern in own.items():
        if not re.fullmatch(f"s3://[^/]+/orchestrator/{pattern}", prefix):
            found.append(Place(prefix, why_kept="the job file chose it, so it may hold other files"))
        elif objects := list(list_objects(aws, prefix)):
            is_in_use = max(one.modified for one in objects) > (run.ended or 0) + _LATE_SECONDS
            why_kept = "something has written there since the run ended" if is_in_use else None
            found.append(Place(prefix, len(objects), sum(one.size for one in objects), why_kept))
    return found


def remove(aws: Aws, own: Sequence[Place], jobs: Sequence[str]) -> list[str]:
    """Delete the files first and the run's first job last, so that an interrupted removal can be repeated."""
    with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
        for place in own:
            uris = [place.location + one.name for one in list_objects(aws, place.location)]
            list(pool.map(partial(delete_object, aws), uris))
    try:
        for job in reversed(jobs):
            training.delete_job(aws, job)
    except AwsError as error:
        return [f"SageMaker still lists {job}: {error}"]
    return []
