import pytest

from orchestrator.contract.errors import UsageError
from orchestrator.job.loading import for_backend, load_job
from tests.support.jobs import mistakes, write_files, write_job

WITH_LOCAL = """
    nodes: 5
    inputs: {train: {from: "s3://acme/parts/", mode: FastFile}, extra: "s3://acme/extra/"}
    hyperparameters: {epochs: 250, lr: 0.1}
    local: {nodes: 2, inputs: {train: ./sample, extra: null}, hyperparameters: {epochs: 1}}
"""


@pytest.mark.parametrize("on", ["local", "compose"])
def test_local_overrides_apply_on_this_machine_only(tmp_path, on):
    write_files(tmp_path, {"sample/a": ""})
    job = load_job(write_job(tmp_path, WITH_LOCAL))
    here, there = for_backend(job, on), for_backend(job, "sagemaker")
    assert (here.nodes, here.hyperparameters) == (2, {"epochs": "1", "lr": "0.1"})
    assert {name: (data.folder, data.mode) for name, data in here.inputs.items()} == {
        "train": (tmp_path / "sample", "File")
    }
    assert (there.nodes, there.inputs["train"].uri) == (5, "s3://acme/parts/")


def test_set_wins_over_local(tmp_path):
    write_files(tmp_path, {"sample/a": ""})
    file = write_job(tmp_path, WITH_LOCAL)
    job = load_job(file, ["nodes=3", "hyperparameters.epochs=7", "local.hyperparameters.lr=0.5"], on="local")
    assert (job.nodes, job.hyperparameters) == (3, {"epochs": "7", "lr": "0.5"})


def test_set_wins_within_a_value_that_local_replaces_entirely(tmp_path):
    write_files(tmp_path, {"sample/a": "", "other/a": ""})
    text = """
        inputs: {a: "s3://acme/a/"}
        hyperparameters: {optim: {lr: 1, eps: 1}}
        local: {inputs: {a: sample}, hyperparameters: {optim: {lr: 2, eps: 2}}}
    """
    job = load_job(write_job(tmp_path, text), ["hyperparameters.optim.lr=3", "inputs.a.from=other"], on="local")
    assert (job.hyperparameters, job.inputs["a"].folder) == ({"optim": '{"lr": 3, "eps": 2}'}, tmp_path / "other")


def test_a_folder_that_only_local_names_does_not_block_sagemaker(tmp_path):
    job = load_job(write_job(tmp_path, WITH_LOCAL))
    assert for_backend(job, "sagemaker").nodes == 5
    with pytest.raises(UsageError, match=r"job.yaml:8: local.inputs.train: there is no folder"):
        for_backend(job, "local")


def test_only_sagemaker_needs_an_instance(tmp_path):
    file = write_job(tmp_path, "name: a\ntrain: -m b", head="")
    assert load_job(file, on="local").instance == []
    assert "instance: is required" in mistakes(file)[0]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("hyperparameters.a=b=c", {"a": "b=c"}),
        ("hyperparameters.a=x: y # z", {"a": "x: y # z"}),
        ("hyperparameters.a=", {"a": ""}),
        ("hyperparameters.a=null", {"a": None}),
        ("hyperparameters.a='null'", {"a": "null"}),
        ('hyperparameters.a={"b":[1,"2"]}', {"a": '{"b": [1, "2"]}'}),
        ("hyperparameters.a=[0-9]+[a]", {"a": "[0-9]+[a]"}),
        ("hyperparameters.model.depth=3", {"model.depth": "3"}),
        ("hyperparameters.optim.lr=1e-3", {"optim": '{"lr": 1e-3, "eps": 0.10}'}),
    ],
)
def test_set_keeps_text_as_typed(tmp_path, override, expected):
    job = load_job(write_job(tmp_path, "hyperparameters: {optim: {lr: 1, eps: 0.10}}"), [override])
    assert job.hyperparameters == {"optim": '{"lr": 1, "eps": 0.10}', **expected}


def test_set_reaches_into_short_forms_and_removes_entries(tmp_path):
    file = write_job(tmp_path, "inputs: {a: 's3://acme/a/'}\nenv: &same {A: b}\ntags: *same")
    job = load_job(file, ["inputs.a.mode=FastFile", "env.A=null", 'env.B={"c": 1}', "instance=[ml.a.b, ml.c.d]"])
    assert (job.inputs["a"].uri, job.inputs["a"].mode) == ("s3://acme/a/", "FastFile")
    assert (job.env, job.tags, job.instance) == ({"B": '{"c": 1}'}, {"A": "b"}, ["ml.a.b", "ml.c.d"])


def test_overrides_from_python(tmp_path):
    job = load_job(write_job(tmp_path), {"nodes": 4, "hyperparameters.lr": 0.5, "inputs.a": tmp_path})
    assert (job.nodes, job.hyperparameters, job.inputs["a"].folder) == (4, {"lr": "0.5"}, tmp_path)


def test_a_set_path_is_sought_beside_the_file_and_then_here(tmp_path, monkeypatch):
    write_files(tmp_path, {"job/both/a": "", "both/a": "", "here/a": ""})
    monkeypatch.chdir(tmp_path)
    job = load_job(write_job(tmp_path / "job"), ["inputs.a=both", "inputs.b=here"])
    assert [data.folder for data in job.inputs.values()] == [tmp_path / "job/both", tmp_path / "here"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("nodes", "--set nodes: must be KEY=VALUE"),
        ("nodez=2", "--set nodez: unknown key; did you mean nodes?"),
        ("name.first=a", "--set name.first: is inside something that is not a map"),
        ("instance=[]", "--set instance: is required"),
    ],
)
def test_mistakes_in_set_are_blamed_on_it(tmp_path, override, expected):
    [line] = mistakes(write_job(tmp_path), override)
    assert line.startswith(expected)
