"""Replaces a verdict's general advice where a fact about the job says what the fix is. No I/O."""

import re
from collections.abc import Collection
from dataclasses import replace

from orchestrator.contract.verdict import Verdict


def fit_advice(verdict: Verdict, *, gpus: int, in_src: Collection[str]) -> Verdict:
    """Fit the advice to a job whose nodes have this many GPUs, and whose src/ folder holds these names."""
    module = match[1] if (match := re.search(r"No module named '?(\w+)", verdict.summary)) else None
    if verdict.cause == "missing-module" and module in in_src:
        advice = (
            f"{module} is in src/, where Python does not look. Set `requirements: pyproject.toml`, which installs the "
            'project, or add env: {PYTHONPATH: "src:${env.PYTHONPATH}"}.'
        )
    elif verdict.cause == "invalid-device" and not gpus:
        advice = (
            "The script needs a GPU, and the job's nodes have none. Run it on a GPU `instance`. To rehearse on CPUs, "
            "let the script use the CPU and Gloo when torch.cuda.is_available() is false."
        )
    else:
        return verdict
    return replace(verdict, advice=advice)
