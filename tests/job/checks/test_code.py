"""Warnings that come from reading a job's code."""

import pytest

from tests.support.jobs import submission_of, write_files, write_job

FILES = {
    ".gitignore": "data/\nlocal.*",
    "data/loader.py": "",
    "local.yaml": "",
    "run.sh": "python ./train.py",
    "model/__init__.py": "from . import layers",
    "model/layers.py": "from ..data import loader",
    "model/local.py": "",
    "src/acme/__init__.py": "",
    "../above.yaml": "",
}


def warnings(folder, script, *overrides):
    file = write_job(folder)
    write_files(folder / "src", {**FILES, "train.py": script})
    return submission_of(file, *overrides).warnings


@pytest.mark.parametrize(
    ("script", "overrides", "expected"),
    [
        ("import data.loader", [], "train.py imports data, but data/loader.py is ignored"),
        ("from data import loader", [], "add !data/ to .orchestratorignore"),
        ("import model", [], "model/layers.py imports data, but data/loader.py is ignored"),
        ("", ["finalize=-m data.loader"], "finalize: it runs data, but data/loader.py is ignored"),
        ("", ["train=train.py --config=local.yaml"], "local.yaml is ignored"),
        ("", ["train=train.py ../above.yaml"], "../above.yaml is outside source"),
        ("from acme.nets import Net", [], "train.py imports acme, which Python will not find in src/"),
        ("", ["train=-m acme.train"], "will not find in src/"),
    ],
)
def test_a_file_that_the_code_needs_and_will_not_find(tmp_path, script, overrides, expected):
    [warning] = warnings(tmp_path, script, *overrides)
    assert expected in warning


@pytest.mark.parametrize(
    ("script", "overrides"),
    [
        ("import os, torch.nn, train", []),
        ("try:\n    import data.loader\nexcept ImportError:\n    pass", []),
        ("", ["train=train.py --out data/ --log new.json " + "x" * 300 + ".json"]),
        ("", ["prepare=train.py local.yaml", "train=train.py local.yaml"]),
        ("import sys; sys.path.append('src'); import acme", []),
        ("import acme", ["env.PYTHONPATH=src:${env.PYTHONPATH}"]),
    ],
)
def test_a_file_that_may_not_be_needed(tmp_path, script, overrides):
    assert warnings(tmp_path, script, *overrides) == []


@pytest.mark.parametrize(
    ("script", "override", "unused"),
    [
        ("", "nodes=1", "batch-size, lr"),
        ("print(os.environ['SM_HPS'])", "nodes=1", "batch-size, lr"),
        ("", "train=train.py --lr ${hp.lr}", "batch-size"),
        ("size = os.environ['SM_HP_BATCH_SIZE']", "nodes=1", "lr"),
        ("", "train=train.py ${hyperparameters:assign}", None),
        ("", "prepare=train.py ${hyperparameters_file}", None),
        ("settings = json.loads(os.environ['SM_HPS'])", "nodes=1", None),
        ("open('/opt/ml/input/config/hyperparameters.json')", "nodes=1", None),
        ("size = os.environ['SM_HP_BATCH_SIZE']", "train=bash run.sh", "lr"),
        ("", "train=bash -c 'python train.py $SM_HP_LR ${hp.batch-size}'", None),
    ],
)
def test_hyperparameters_that_reach_no_step(tmp_path, script, override, unused):
    found = warnings(tmp_path, script, "hyperparameters={lr: 0.1, batch-size: 8, no: null, sagemaker_x: 1}", override)
    assert [warning.partition(";")[0] for warning in found] == [f"hyperparameters: no step is given {unused}"] * bool(
        unused
    )
