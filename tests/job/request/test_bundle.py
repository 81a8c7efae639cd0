import gc
import io
import os
import shutil
import subprocess
import tarfile
import tracemalloc

import pytest

from orchestrator.job.request.bundle import BIG_BUNDLE, all_files, is_excluded, size_warning, source_files, write_bundle
from orchestrator.job.request.uploads import content_hash, source_upload
from tests.support.jobs import write_files


def bundle_of(folder):
    output = io.BytesIO()
    write_bundle(source_files(folder), output)
    return output.getvalue()


def test_ignore_rules_agree_with_git(tmp_path):
    names = [
        "a.py",
        "a.log",
        "keep.log",
        "top.txt",
        "sub/top.txt",
        "sub/b.log",
        "sub/b.tmp",
        "out/keep.log",
        "deep/out",
        "deep/x/y.pt",
        "é.py",
    ]
    write_files(tmp_path / "src", dict.fromkeys(names, ""))
    rules = {".gitignore": "*.pt\n", "src/.gitignore": "*.log\n!keep.log\n/top.txt\nout/\n"}
    write_files(tmp_path, rules | {"src/sub/.gitignore": "!b.log\r\n*.tmp\r\n"})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    tracked = subprocess.run(listing, cwd=tmp_path / "src", capture_output=True, text=True, check=True).stdout

    files = source_files(tmp_path / "src")
    assert set(files) == set(tracked.split("\0")[:-1])
    assert {name for name in names if not is_excluded(tmp_path / "src", name)} == set(files) & set(names)


def test_a_file_that_git_tracks_is_sent_although_gitignore_matches_it(tmp_path):
    tracked = ["data/loader.py", "data/é b.py", "data/notes.md", "data/deleted.py", ".env"]
    source = tmp_path / "src"
    write_files(source, dict.fromkeys([*tracked, "data/big.bin"], "") | {".orchestratorignore": "*.md\n.*ignore"})
    write_files(tmp_path, {".gitignore": "data/\n.env"})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    subprocess.run(["git", "add", "--force", *tracked], cwd=source, check=True)
    (source / "data/deleted.py").unlink()
    subprocess.run(["git", "config", "core.fsmonitor", f"touch {tmp_path}/ran; :"], cwd=source, check=True)

    assert list(source_files(source)) == ["data/loader.py", "data/é b.py"]
    assert [is_excluded(source, f"data/{name}") for name in ("loader.py", "notes.md", "big.bin")] == [False, True, True]
    assert not (tmp_path / "ran").exists()


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
def test_an_ignored_file_whose_edits_git_overlooks_is_not_sent(tmp_path, flag):
    write_files(tmp_path, {"keys.yaml": "key: TODO", "train.py": "", ".gitignore": "keys.yaml"})
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", ".")
    git(tmp_path, "update-index", flag, "keys.yaml", "train.py")
    write_files(tmp_path, {"keys.yaml": "key: secret"})
    assert list(source_files(tmp_path)) == [".gitignore", "train.py"]


def test_a_file_that_a_submodule_tracks_and_ignores_is_sent(tmp_path):
    write_files(tmp_path, {"lib/a.cfg": "", "lib/b.cfg": "", "lib/.gitignore": "*.cfg\n.gitignore"})
    git(tmp_path / "lib", "init")
    git(tmp_path / "lib", "add", "--force", "a.cfg")
    git(tmp_path / "lib", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--no-gpg-sign", "-m", "a")
    git(tmp_path, "init")
    git(tmp_path, "submodule", "add", "./lib", "lib")
    assert list(source_files(tmp_path)) == [".gitmodules", "lib/a.cfg"]


def test_a_partial_clones_settings_run_no_program(tmp_path):
    git(tmp_path, "init")
    git(tmp_path, "update-index", "--add", "--info-only", "--cacheinfo", f"100644,{'1' * 40},.gitignore")
    git(tmp_path, "update-index", "--skip-worktree", ".gitignore")
    for name, value in {"url": tmp_path, "promisor": "true", "uploadpack": f"touch {tmp_path}/ran; false"}.items():
        git(tmp_path, "config", f"remote.origin.{name}", value)
    assert source_files(tmp_path) == {} and not (tmp_path / "ran").exists()


def test_what_is_always_left_out_and_what_orchestratorignore_changes(tmp_path):
    left_out = [".git/HEAD", ".env", "sub/.env", ".env.local", "any/pyvenv.cfg", "any/lib/a.py", "conda/conda-meta/a"]
    write_files(tmp_path, dict.fromkeys([*left_out, "__pycache__/a.pyc", "notes.md", "weights.pt", "env/game.py"], ""))
    write_files(tmp_path, {".gitignore": "*.pt", ".orchestratorignore": "\ufeff*.md\n!weights.pt\n.*ignore"})
    assert list(source_files(tmp_path)) == ["env/game.py", "weights.pt"]


def test_a_source_that_its_repository_ignores_is_still_sent(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "build/\nbuild/**", "build/train.py": ""})
    assert list(source_files(tmp_path / "build")) == ["train.py"]


def test_links_are_followed_and_loops_pipes_and_broken_links_are_not(tmp_path):
    write_files(tmp_path, {"src/a.py": "", "library/b.py": "shared"})
    for name, target in {"library": "../library", "loop": ".", "up": "..", "broken": "gone", "self": "self"}.items():
        (tmp_path / "src" / name).symlink_to(target)
    os.mkfifo(tmp_path / "src/pipe")
    with tarfile.open(fileobj=io.BytesIO(bundle_of(tmp_path / "src"))) as archive:
        assert archive.getnames() == ["a.py", "library/b.py"]
        assert archive.extractfile("library/b.py").read() == b"shared"


def test_the_bundle_depends_on_names_contents_and_the_executable_bit_alone(tmp_path):
    write_files(tmp_path / "a", {"z.py": "1", "b/c.sh": "2"})
    write_files(tmp_path / "b", {"b/c.sh": "2", "z.py": "1"})
    os.utime(tmp_path / "b/z.py", (1, 1))
    (tmp_path / "b/z.py").chmod(0o600)
    assert bundle_of(tmp_path / "a") == bundle_of(tmp_path / "b")
    (tmp_path / "b/b/c.sh").chmod(0o700)
    with tarfile.open(fileobj=io.BytesIO(bundle_of(tmp_path / "b"))) as archive:
        assert [member.mode for member in archive] == [0o755, 0o644]


def test_a_big_bundle_is_streamed_to_a_file_that_goes_with_its_upload(tmp_path):
    (tmp_path / "weights.bin").write_bytes(os.urandom(8_000_000))
    tracemalloc.start()
    upload = source_upload(source_files(tmp_path), "acme")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [path] = upload.files.values()
    assert path.stat().st_size > 8_000_000 > 2 * peak
    del upload
    gc.collect()
    assert not path.exists()


def test_a_big_source_names_its_largest_files(tmp_path):
    write_files(tmp_path, {"a.py": "", "video.mp4": ""})
    assert size_warning(source_files(tmp_path)) is None
    os.truncate(tmp_path / "video.mp4", BIG_BUNDLE)
    assert "largest files are video.mp4 (50.0 MB), a.py" in size_warning(source_files(tmp_path))


@pytest.mark.parametrize("changed", [{"a": "2", "b/c": "3"}, {"a": "1", "b/d": "3"}, {"a": "13", "b/c": ""}])
def test_a_data_set_is_hashed_by_names_and_contents(tmp_path, changed):
    write_files(tmp_path / "data", {"a": "1", "b/c": "3"})
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    write_files(tmp_path / "changed", changed)
    data, copy, other = (content_hash(all_files(tmp_path / name)) for name in ("data", "copy", "changed"))
    assert data == copy != other
