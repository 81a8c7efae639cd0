import zipfile

import pytest

from orchestrator.drill.models import differing_files
from tests.support.jobs import write_files


def test_files_that_differ_or_are_missing_are_named(tmp_path):
    write_files(tmp_path / "one", {"config.json": "{}", "shards/a": "1", "shards/b": "2", "best": "3"})
    write_files(tmp_path / "other", {"config.json": "{}", "shards/a": "1", "shards/b": "3", "last-v1": "3"})
    assert differing_files(tmp_path / "one", tmp_path / "other") == ["best", "last-v1", "shards/b"]
    assert differing_files(tmp_path / "absent", tmp_path / "absent too") == []


def test_the_dates_in_a_zip_do_not_count(tmp_path):
    for year, (folder, values) in enumerate({"one": "1", "same": "1", "other": "2"}.items(), 2001):
        (tmp_path / folder).mkdir()
        with zipfile.ZipFile(tmp_path / folder / "weights.npz", "w") as archive:
            archive.writestr(zipfile.ZipInfo("layer.npy", (year, 1, 1, 0, 0, 0)), values)
    assert [differing_files(tmp_path / "one", tmp_path / name) for name in ("same", "other")] == [[], ["weights.npz"]]


@pytest.mark.heavy
def test_of_what_torch_saved_only_the_tensors_count(tmp_path):
    import torch

    for folder, weight in {"one": 1.0, "same": 1.0, "other": 2.0}.items():
        (tmp_path / folder).mkdir()
        torch.save({"weight": torch.tensor(weight), "run": folder}, tmp_path / folder / "model.pt")
    assert [differing_files(tmp_path / "one", tmp_path / name) for name in ("same", "other")] == [[], ["model.pt"]]
