"""`relaunch`, `budget`, `max_pending`, `training_plan` and `notify`, as people type them."""

import pytest

from orchestrator.job.loading import load_job
from tests.support.jobs import mistakes, submission_of, write_job

TOPIC = "arn:aws:sns:us-east-1:123456789012:team"
SECRETS = "\nsecrets: {HOOK: 'ssm:/hook'}"


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("relaunch: 2", "relaunch: {times: 2}"),
        ("relaunch: off", "relaunch: 0"),
        ("relaunch: {when: max-runtime}", "relaunch: {when: [max_runtime]}"),
        ("relaunch: {when: [Node_Lost]}", "relaunch: {when: [node-lost]}"),
        ("relaunch: {fallback: {nodes: 2}}", "relaunch: {fallback: [{nodes: 2}]}"),
        ("budget: $1,500", "budget: 1500"),
        ("budget: 12.50 USD", "budget: 12.5"),
        (f"notify: {TOPIC}", f"notify: ['sns:{TOPIC}']"),
        (f"notify: [webhook: HOOK]{SECRETS}", f"notify: ['webhook:HOOK']{SECRETS}"),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, typed, plain):
    assert load_job(write_job(tmp_path, typed)).model_dump() == load_job(write_job(tmp_path, plain)).model_dump()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("relaunch: true", "relaunch: must be a number of new jobs"),
        ("relaunch: {fallback: ml.g5.12xlarge}", "needs a list of maps as its fallback"),
        ("fallback: [{nodes: 2}]", "it belongs under relaunch"),
        ("relaunch: 100", "relaunch.times: must be less than 100"),
        ("relaunch: {time: 3}", "did you mean times?"),
        ("relaunch: {when: [user-exception]}", "relaunch.when[0]: must be 'node-lost'"),
        ("relaunch: {fallback: [{image: other}]}", "relaunch.fallback[0].image: cannot be in a fallback"),
        ("relaunch: {fallback: [{nodes: 2}, {nodes: none}]}", "relaunch.fallback[1].nodes: must be a whole number"),
        ("spot: true\nrelaunch: {fallback: [{warm_pool: 5m}]}", "fallback[0].warm_pool: cannot be combined with spot"),
        ("training_plan: a\nrelaunch: {fallback: [{spot: true}]}", "fallback[0]: with this entry and those before"),
        *(
            (f"budget: {amount}", "budget: must be an amount of US dollars")
            for amount in ("0", "-5", ".inf", "1,5", "€5")
        ),
        ("budget: 1.500", "could mean thousands or cents"),
        ("max_pending: 5m", "max_pending: must be from 30m to 28d"),
        ("training_plan: my plan", "training_plan: must be a training plan's name or ARN"),
        ("training_plan: mine\nspot: true", "cannot be combined with spot"),
        ("notify: webhook:HOOK", "notify[0]: names no entry of secrets"),
        ("notify: ['webhook:https://hooks.example.com/s3cret']", "never an address"),
        ("notify: https://hooks.example.com/s3cret", "never an address"),
        ("budget: 5\nenv: {ORCHESTRATOR_MANIFEST: x}", "is set by orchestrator"),
    ],
)
@pytest.mark.parametrize("on", ["sagemaker", "local"])
def test_each_mistake_gets_one_line(tmp_path, text, expected, on):
    (line,) = mistakes(write_job(tmp_path, text), on=on)
    assert expected in line and "s3cret" not in line


def test_set_reaches_into_the_short_form(tmp_path):
    job = load_job(write_job(tmp_path, "relaunch: 2"), ["relaunch.when=[max_runtime]"])
    assert (job.relaunch.times, job.relaunch.when) == (2, ["max_runtime"])


def test_a_fallback_may_leave_the_training_plan(tmp_path):
    file = write_job(tmp_path, "training_plan: mine\nrelaunch: {fallback: [{training_plan: null}]}")
    choices = submission_of(file).policy.choices
    assert ["TrainingPlanArn" in choice.request["ResourceConfig"] for choice in choices] == [True, False]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("relaunch: 3\ncheckpoints: {sync: off}", "each relaunch starts the training from nothing"),
        ("relaunch: {when: max_runtime}", "replaces the default list"),
        ("relaunch: {times: 1, fallback: [{nodes: 2}, {nodes: 3}]}", "before it has tried each fallback"),
        ("spot: true\nmax_wait: 2d\nrelaunch: {fallback: {spot: false}}", "Without max_pending"),
        ("relaunch: {fallback: {procs_per_node: 4}}", "Under fallback 1: procs_per_node is 4"),
    ],
)
def test_warnings(tmp_path, text, warning):
    (found,) = submission_of(write_job(tmp_path, text)).warnings
    assert warning in found
