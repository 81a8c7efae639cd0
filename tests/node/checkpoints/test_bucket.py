import os

from orchestrator.node.checkpoints.bucket import FolderBucket
from tests.support.jobs import write_files


def test_a_folder_that_another_node_empties_during_a_listing_is_left_out(tmp_path, monkeypatch):
    write_files(tmp_path, {"kept/a": "", "gone/b": ""})
    bucket, scan = FolderBucket(tmp_path), os.scandir

    def delete_first(folder):
        if os.path.basename(str(folder)) == "gone":
            bucket.delete("gone/b")
        return scan(folder)

    monkeypatch.setattr(os, "scandir", delete_first)
    assert bucket.keys("") == ["kept/a"]
