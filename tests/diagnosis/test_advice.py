import pytest

from orchestrator.diagnosis.advice import fit_advice
from orchestrator.diagnosis.evidence import RankState, blame
from orchestrator.diagnosis.exits import explain_exception, explain_exit

HYDRA = [
    "no viable alternative at input '{\"width\"'",
    "See https://hydra.cc/docs/1.2/advanced/override_grammar/basic for details",
]
HINT = "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace."


def verdict_of(cause, error, gpus=1):
    return fit_advice(blame(cause, [RankState(0, "algo-1")], f"rank 0 {error}"), gpus=gpus, in_src=["acme"])


@pytest.mark.parametrize(
    ("error", "gpus", "words"),
    [
        (
            "ValueError: You set `devices=1` and `num_nodes=1` in Lightning, but the product (1 * 1) does not",
            1,
            "${nodes}",
        ),
        ("ModuleNotFoundError: No module named 'acme'", 1, "acme is in src/"),
        ("ModuleNotFoundError: No module named 'einops'", 1, "Add it to `requirements`"),
        ("AssertionError: insufficient CUDA devices for DDP command", 0, "nodes have none"),
        ("AssertionError: insufficient CUDA devices for DDP command", 4, "LOCAL_RANK"),
    ],
)
def test_the_advice_for_an_exception_fits_the_job(error, gpus, words):
    assert words in verdict_of(*explain_exception(error, [error]), gpus).advice


def test_hydras_own_error_is_the_reason_and_not_its_hint():
    verdict = verdict_of(*explain_exit(1, [*HYDRA, "", HINT], False))
    assert verdict.cause == "bad-arguments" and "no viable" in verdict.summary and "dotted" in verdict.advice
    assert explain_exit(1, ["Something else went wrong", "", HINT], False)[1].endswith("Something else went wrong")
