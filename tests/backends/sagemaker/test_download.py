import io
import random
import tarfile

import pytest

from orchestrator import OrchestratorError
from orchestrator.contract.progress import no_progress


def archive(*members):
    """Each is a name and bytes, or a name, a type and a link's target."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, *rest in members:
            member = tarfile.TarInfo(name)
            if isinstance(rest[-1], bytes):
                member.size = len(rest[0])
                tar.addfile(member, io.BytesIO(rest[0]))
            else:
                member.type, member.linkname = rest
                tar.addfile(member)
    return packed.getvalue()


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def download(account, backend, tmp_path):
    job = account.add_job("job")
    job.enter("Completed")

    def fetch(progress=no_progress, **archives):
        for part, data in archives.items():
            account.s3.put_object(Bucket=account.bucket, Key=f"results/job/output/{part}.tar.gz", Body=data)
        return backend.download("job", tmp_path / "in" / "here", progress)

    return fetch


def test_model_and_output_arrive_with_progress(download, tmp_path):
    model = archive((".", tarfile.DIRTYPE, ""), ("./a/é.pt", b"w"), ("b", tarfile.LNKTYPE, "./a/é.pt"))
    output = archive(("latest", tarfile.SYMTYPE, "algo-1/log"), ("algo-1/log", b"text"))
    seen = []
    assert download(lambda *call: seen.append(call), model=model, output=output) == []
    expected = {"model/a/é.pt": b"w", "model/b": b"w", "output/algo-1/log": b"text", "output/latest": b"text"}
    assert files(tmp_path / "in/here") == expected
    assert ("Downloading model", len(model), len(model)) in seen
    assert download() == [] and files(tmp_path / "in/here") == expected


def test_nothing_is_written_or_linked_outside_the_folder(download, tmp_path):
    (tmp_path / "mine").write_bytes(b"kept")
    (tmp_path / "in/here/model").mkdir(parents=True)
    (tmp_path / "in/here/model/old").symlink_to(tmp_path)
    (note,) = download(
        model=archive(
            ("../../../mine", b"x"),
            ("up", tarfile.SYMTYPE, "../../.."),
            ("up/mine", b"inside"),
            ("old/mine", b"inside"),
            ("absolute", tarfile.SYMTYPE, str(tmp_path / "mine")),
            ("dot", tarfile.SYMTYPE, "."),
            ("chain", tarfile.SYMTYPE, "dot/.."),
            ("dot/link", tarfile.SYMTYPE, "good"),
            ("loop", tarfile.SYMTYPE, "loop"),
            ("hard", tarfile.LNKTYPE, "../../../mine"),
            ("pipe", tarfile.FIFOTYPE, ""),
            ("x" * 300, b"x"),
            ("/rooted", b"inside"),
            ("good", b"inside"),
            ("good/below", b"x"),
        )
    )
    assert "left out of model/" in note
    inside = {f"in/here/model/{name}": b"inside" for name in ("up/mine", "old/mine", "rooted", "good")}
    assert files(tmp_path) == {"mine": b"kept", **inside}
    assert [path.name for path in tmp_path.rglob("*") if path.is_symlink()] == ["dot"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5000],
        lambda data: data[:9000] + b"flip" + data[9004:],
        lambda data: b"",
        lambda _: b"<html>",
    ],
)
def test_a_damaged_archive_leaves_what_was_there(download, tmp_path, damage):
    download(model=archive(("model.pt", b"earlier")))
    with pytest.raises(OrchestratorError, match="damaged"):
        download(model=damage(archive(("small", b"x"), ("model.pt", random.Random(0).randbytes(50_000)))))
    assert files(tmp_path) == {"in/here/model/model.pt": b"earlier"}


def test_ctrl_c_leaves_no_partial_file(download, tmp_path):
    def interrupt(label, done, total):
        if done > 1 << 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(interrupt, model=archive(("model.pt", random.Random(0).randbytes(3 << 20))))
    assert files(tmp_path) == {}


@pytest.mark.parametrize(("phase", "why"), [("Completed", "saved nothing"), ("Failed", "failed before")])
def test_a_missing_model_is_explained_and_the_output_still_comes(account, download, tmp_path, phase, why):
    account.jobs["job"].enter(phase)
    (note,) = download(output=archive(("algo-1/log", b"text")))
    assert "no model" in note and why in note
    assert files(tmp_path / "in/here") == {"output/algo-1/log": b"text"}


def test_a_running_job_has_no_model_yet(account, backend, tmp_path):
    account.add_job("job").enter("Training")
    with pytest.raises(OrchestratorError, match="still running"):
        backend.download("job", tmp_path, no_progress)


def test_uncompressed_results(account, backend, tmp_path):
    config = {"S3OutputPath": f"s3://{account.bucket}", "CompressionType": "NONE"}
    account.add_job("job", OutputDataConfig=config).enter("Completed")
    stored = {"model/a/b.pt": b"w", "output/log": b"text"}
    for name, data in stored.items():
        account.s3.put_object(Bucket=account.bucket, Key=f"job/output/{name}", Body=data)
    assert backend.download("job", tmp_path, no_progress) == []
    assert files(tmp_path) == stored
