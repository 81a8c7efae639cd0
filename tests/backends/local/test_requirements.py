import importlib.util
import json
import socket

import pytest

from orchestrator.backends.local.requirements import environment_key
from tests.support.command import leftovers, orchestrator, write_job
from tests.support.scripted import said, scripted_run
from tests.support.wheels import write_locked_project, write_wheel

AGENT = """
    import tiny, yaml
    print(json.dumps({"prefix": sys.prefix, "tiny": tiny.__file__, "yaml": yaml.__file__}))
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def test_two_runs_at_once_install_what_is_missing_once_and_never_into_the_callers_environment(tmp_path, source):
    write_wheel(source)
    (source / "requirements.txt").write_text("--no-index\n--find-links .\ntiny\nPyYAML\n")
    runs = [scripted_run(tmp_path, AGENT, requirements="requirements.txt") for _ in range(2)]
    assert [run.wait().state for run in runs] == ["completed", "completed"]

    lines = [text for run in runs for text in said(run)]
    seen = [json.loads(text) for text in lines if text.startswith("{")]
    assert sum("Successfully installed tiny" in text for text in lines) == 1
    assert len({node["prefix"] for node in seen}) == 4
    assert all(node["tiny"].startswith(str(tmp_path / "cache")) for node in seen)
    assert {node["yaml"] for node in seen} == {importlib.util.find_spec("yaml").origin}
    assert not importlib.util.find_spec("tiny")


def test_requirements_that_cannot_be_installed_fail_the_run_with_pips_reason(tmp_path, source):
    (source / "requirements.txt").write_text("--no-index\ntiny\n")
    verdict = scripted_run(tmp_path, AGENT, requirements="requirements.txt").wait().verdict
    assert verdict.cause == "step-failed" and "No matching distribution found for tiny" in verdict.summary


def test_a_stop_breaks_off_an_install(tmp_path, source):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (source / "requirements.txt").write_text(f"--no-index\nhttp://127.0.0.1:{silent.getsockname()[1]}/t.tar.gz\n")
        run = scripted_run(tmp_path, AGENT, requirements="requirements.txt")
        silent.settimeout(120)
        with silent.accept()[0]:
            run.stop()
            assert run.wait(60).state == "stopped"
    assert not leftovers()


def test_the_key_changes_only_with_what_would_be_installed(source):
    def key(text, base="numpy==2.0\n", encoding="utf-8"):
        (source / "requirements.txt").write_text(text, encoding=encoding)
        (source / "base.txt").write_text(base)
        return environment_key(source, "requirements.txt")

    plain = key("-r base.txt\ntiny\n")
    (source / "train.py").write_text("edited")
    assert key("# why\r\ntiny  # pinned\r\n\r\n-r base.txt", encoding="utf-16") == plain
    assert key("-r base.txt\ntiny\n", base="numpy==2.1\n-r requirements.txt") != plain
    write_wheel(source, "one")
    with_wheel = key("-r base.txt\ntiny\n")
    write_wheel(source, "another")
    assert len({plain, with_wheel, key("-r base.txt\ntiny\n")}) == 3


@pytest.mark.heavy
@pytest.mark.thorough(brief=0)  # CI installs the same project into an image
@pytest.mark.parametrize(("file", "version"), [("uv.lock", "1.0"), ("pyproject.toml", "2.0")])
def test_a_project_is_installed_with_its_dependencies_and_the_torch_that_is_there(
    tmp_path, source, monkeypatch, file, version
):
    write_locked_project(source)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(source / "wheels"))
    script = "import acme, torch; print('found', acme.__file__, acme.tiny.VERSION, torch.__file__)"
    printed = orchestrator("submit", write_job(tmp_path, script, requirements=file), "--on", "local").stdout
    assert f"/code/src/acme/__init__.py {version} {importlib.util.find_spec('torch').origin}" in printed
    assert "keeping torch" in printed
