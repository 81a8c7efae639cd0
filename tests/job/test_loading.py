import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.contract.errors import UsageError
from orchestrator.job.loading import for_backend, load_job
from orchestrator.job.spec.model import Job
from tests.support.jobs import mistakes, submission_of, write_files, write_job


def test_all_mistakes_come_at_once_with_file_line_and_key(tmp_path):
    text = """
        name: parts
        source: src
        nodez: 2
        train: trian.py ${modeldir}
        max_runtime: 12
        name: again
        inputs: {train: ./nowhere}
        env:
        \tA: b
        local: {nodes: many}
        sagemaker: {RetryStrategy: {MaximumRetryAttempts: 31}}
    """
    assert mistakes(write_job(tmp_path, text, head=""), "spot=perhaps") == [
        "--set spot: must be true or false",
        "job.yaml:1: instance: is required on SageMaker; add one such as ml.g5.xlarge, or rehearse with --on local",
        "job.yaml:3: nodez: unknown key; did you mean nodes?",
        "job.yaml:4: train: unknown placeholder ${modeldir}; did you mean ${model_dir}?",
        "job.yaml:4: train: there is no file src/trian.py; did you mean train.py?",
        "job.yaml:5: max_runtime: '12' is not a duration; write a number and a unit, such as 90s, 5m, 1h30m or 2d",
        "job.yaml:6: name: repeats the key of line 1; keep one of the two",
        "job.yaml:7: inputs.train: there is no folder nowhere; paths are relative to the job file",
        "job.yaml:9: A: is indented with a tab, which YAML forbids; use spaces",
        "job.yaml:10: local.nodes: must be a whole number",
        "job.yaml:11: sagemaker.RetryStrategy.MaximumRetryAttempts: is 31, and SageMaker allows at most 30",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("instance_count: 2", "instance_count: unknown key; did you mean nodes?"),
        ("resume: {from: a, arg: b}", "resume.arg: unknown key; did you mean args?"),
        ("resume: {args: b}", "resume.from: is required"),
        ("resume: {from: '${checkpoint_dir}/a'}", "resume.from: must be a glob relative"),
        ("nodes: 0", "nodes: must be greater than or equal to 1"),
        ("procs_per_node: 0", "procs_per_node: must be auto, or a whole number"),
        ("version: 2", "version: is newer than this release reads"),
        ("hang_timeout: 300", "hang_timeout: '300' is not a duration"),
        ("volume_size: big", "volume_size: must be a size in gigabytes"),
        ("model_from: everyone", "model_from: must be 'leader' or 'all'"),
        ("prepare: a && b", "prepare: no shell runs a step"),
        ("prepare: echo ${checkpoint}", "prepare: ${checkpoint} is known only in resume.args"),
        ("prepare: echo --x=${hyperparameters}", "must stand alone"),
        ("prepare: echo ${nodes", "is not closed"),
        ("prepare: echo ${hp.a}\nhyperparameters: {a: null}", "that hyperparameter is null"),
        ("finalize: python export.py", "finalize: there is no file src/export.py"),
        ("requirements: ../r.txt", "requirements: ../r.txt is outside source"),
        ("env: {A-B: c}", "env.A-B: must be a variable's name"),
        ("env: {A: [1]}", "env.A: must be one value"),
        ("env: {A: b}\nsecrets: {A: 'ssm:/a'}", "env.A: is also under secrets"),
        ("metrics: {loss: 'loss=.*'}", "metrics.loss: needs parentheses"),
        ("metrics: {loss: '('}", "metrics.loss: is not a regular expression"),
        ("inputs: {a: 'gs://b/c'}", "inputs.a: must be s3://bucket/prefix/ or a local folder"),
        ("inputs: {orchestrator-plan: 's3://b/c'}", "not orchestrator-*"),
        ("inputs: {a: {efs: fs-0123456789, directory: /a}}", "inputs.a: a file system can be reached only from"),
        ("inputs: {a: {fsx: fs-0123456789, directory: /a, mode: FastFile}}", "neither FastFile nor sharded"),
        ("image: {dockerfile: Dockerfile}", "image.dockerfile: there is no file Dockerfile"),
        ("role: arn:aws:sts::123456789012:assumed-role/a/b", "role: must be an IAM role's ARN"),
        ("network_isolation: true\nsecrets: {A: 'ssm:/a'}", "secrets: cannot be read under network_isolation"),
        ("sagemaker: {StoppingCondition: {MaxRuntimeInSeconds: null}}", "MaxRuntimeInSeconds: cannot be removed"),
        ("sagemaker: {Environment: null}", "sagemaker.Environment.ORCHESTRATOR_NONCE: cannot be removed"),
        ("local: {nodez: 2}", "local.nodez: unknown key; did you mean nodes?"),
    ],
)
def test_one_mistake_gets_one_line(tmp_path, text, expected):
    [line] = mistakes(write_job(tmp_path, text))
    assert line.startswith(("job.yaml:5: ", "job.yaml:6: "))
    assert expected in line


def test_a_mistake_brings_no_false_ones_after_it(tmp_path):
    text = "nme: a\nsorce: src\ninstanse: b\ninputs: {a: {form: c}}\ntrain: train.py ${inputs.a}"
    keys = [line.split(": ")[1] for line in mistakes(write_job(tmp_path, text, head=""))]
    assert keys == ["nme", "sorce", "instanse", "inputs.a.form"]


def test_torchrun_is_refused_with_the_reason(tmp_path):
    [line] = mistakes(write_job(tmp_path), "train=torchrun --nnodes 2 train.py")
    assert "orchestrator runs torchrun itself" in line


def test_a_secret_in_the_wrong_place_is_not_repeated(tmp_path):
    [line] = mistakes(write_job(tmp_path, "secrets: {TOKEN: hf_abc123}"))
    assert "secrets.TOKEN" in line
    assert "hf_abc123" not in line


def test_a_script_must_reach_the_node(tmp_path):
    file = write_job(tmp_path)
    assert "add source" in mistakes(file, "source=null")[0]
    assert load_job(file, ["source=null", "image=mine:1"], on="sagemaker").train == ["train.py"]
    assert load_job(file, ["prepare=git clone URL tool", "train=tool/train.py"]).train == ["tool/train.py"]
    write_files(tmp_path, {"src/.gitignore": "train*"})
    assert "train.py is ignored" in mistakes(file)[0]


@pytest.mark.parametrize(
    ("requirements", "allowed"),
    [
        ("numpy", False),
        ("--no-index\n-f wheels\nnumpy", True),
        ("# ours\n./wheels/a.whl", True),
        ("https://a/b.whl", False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_isolation_refuses_requirements_that_need_an_index(tmp_path, requirements, allowed, encoding):
    file = write_job(tmp_path, "requirements: r.txt\nnetwork_isolation: true")
    (tmp_path / "src" / "r.txt").write_text(requirements, encoding)
    write_files(tmp_path, {"src/wheels/a.whl": ""})
    if allowed:
        assert submission_of(file).request["EnableNetworkIsolation"] is True
    else:
        assert "needs a package index" in mistakes(file)[0]


@pytest.mark.parametrize(
    "typed",
    ["1.10", "1e-5", "NO", "007", "12:30", "0x1F", "1_000", "2026-01-02", "True", "two words", "it's", "-1", "é"],
)
def test_scalars_keep_their_spelling(tmp_path, typed):
    file = write_job(tmp_path, f"hyperparameters:\n  a: {typed}\nenv:\n  A: {typed}\nprepare:\n- echo\n- {typed}")
    submission = submission_of(file, f"hyperparameters.b={typed}")
    assert submission.request["HyperParameters"] == {"a": typed, "b": typed}
    assert (submission.request["Environment"]["A"], submission.plan.prepare) == (typed, ["echo", typed])


def test_lists_maps_nulls_and_quoted_values(tmp_path):
    text = """hyperparameters: {a: [1.10, 1e-5, .5, NO, 007, '3', True, null], b: {c: "d\\"e"}, f: ~, g: '12', h: ''}"""
    submission = submission_of(write_job(tmp_path, text))
    assert submission.request["HyperParameters"] == {
        "a": '[1.10, 1e-5, 0.5, "NO", "007", "3", true, null]',
        "b": '{"c": "d\\"e"}',
        "g": "12",
        "h": "",
    }
    assert (submission.plan.text_hyperparameters, submission.plan.null_hyperparameters) == (["g", "h"], ["f"])


def test_a_job_made_in_python(tmp_path, monkeypatch):
    write_job(tmp_path)
    monkeypatch.chdir(tmp_path)
    job = Job(name="a", source="src", train="train.py -x 'y z'", hyperparameters={"n": 3, "on": True, "l": [1, 0.5]})
    job = for_backend(job, "local")
    assert (job.source, job.train) == (tmp_path / "src", ["train.py", "-x", "y z"])
    assert job.hyperparameters == {"n": "3", "on": "true", "l": "[1, 0.5]"}


KEYS = [
    *Job.key_names(),
    "from",
    "dockerfile",
    "pytorch",
    "subnets",
    "ResourceConfig",
    "InputDataConfig",
    "Tags",
    "Key",
]
WORDS = st.sampled_from([*KEYS, "", "2", "true", "1h", "s3://b/", "${", "a\0", "<uri>", "x" * 5000])
ANYTHING = st.recursive(
    st.none() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from([*Job.key_names(), *["sagemaker", "local"] * 4]), ANYTHING, max_size=2))
def test_any_values_give_a_job_or_a_usage_error(tmp_path, values):
    file = write_job(tmp_path, json.dumps({"name": "a", "train": "true", "instance": "ml.m5.large"} | values), head="")
    for on in ("sagemaker", "local"):
        with contextlib.suppress(UsageError):
            job = load_job(file, on=on)
            assert for_backend(job, on) == job
