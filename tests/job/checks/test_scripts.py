"""A step's script is refused only if it cannot start, and warned of if it may not."""

import subprocess
import sys

import pytest

from tests.support.jobs import mistakes, submission_of, write_files, write_job

STEPS = ["prepare", "train", "finalize"]
BOM = b"\xef\xbb\xbf"


def job_with(folder, content, mode=0o755, name="run.sh"):
    file = write_job(folder)
    (folder / "src" / name).write_bytes(content)
    (folder / "src" / name).chmod(mode)
    return file


def starts(script):
    try:
        return subprocess.run([script], capture_output=True).returncode == 0
    except OSError:
        return False


@pytest.mark.parametrize(
    ("content", "mode", "expected"),
    [
        (b"#!/bin/sh\ntrue\n", 0o644, "is not executable; run `chmod +x ./run.sh`, or write `bash ./run.sh`"),
        (b"#!/usr/bin/env bash\r\ntrue\r\n", 0o755, "Windows line endings"),
        (b"#!/bin/sh\r\n", 0o755, "Windows line endings"),
        (BOM + b"#!/bin/sh\n", 0o755, "byte order mark"),
        (b"true\n", 0o755, "does not say what runs it"),
        (b"\n#!/bin/sh\n", 0o755, "does not say what runs it"),
        (b"#!\ntrue\n", 0o755, "does not say what runs it"),
        ("#!/bin/sh\n".encode("utf-16"), 0o755, "is UTF-16"),
    ],
)
def test_what_linux_cannot_start_is_refused_in_every_step(tmp_path, content, mode, expected):
    file = job_with(tmp_path, content, mode)
    assert not starts(tmp_path / "src/run.sh")
    for step in STEPS:
        [line] = mistakes(file, f"{step}=./run.sh")
        assert line.startswith(f"--set {step}: ./run.sh ") and expected in line


@pytest.mark.parametrize(
    "content",
    [
        b"#!/bin/sh\n",
        b"#! /bin/bash -e\n",
        b"#!/usr/bin/env -S bash -e\nprintf 'a\r'\n",
        b"#!/usr/bin/env python3\nx = 1\r\n",
    ],
)
def test_what_linux_can_start_passes_without_warnings(tmp_path, content):
    file = job_with(tmp_path, content)
    assert starts(tmp_path / "src/run.sh")
    assert submission_of(file, *(f"{step}=./run.sh" for step in STEPS)).warnings == []


@pytest.mark.parametrize(
    ("content", "mode", "overrides", "expected"),
    [
        (b"true\n", 0o644, ["train=bash -eu run.sh"], None),
        (b"\x7fELF\0\r\n", 0o755, ["train=./run.sh"], None),
        (b"#!/usr/bin/env python3\r\n", 0o755, ["train=./run.sh"], None),
        (BOM + b"x = 1\r\n", 0o644, ["finalize=python run.sh"], None),
        (b"#!/bin/sh\n", 0o644, ["train=./run.sh", "prepare=chmod +x run.sh"], None),
        (b"#!/bin/sh\n", 0o644, ["train=./run.sh", "prepare=make"], "is not executable"),
        (b"#!/bin/sh\n", 0o644, ["train=run.sh", "image=mine:1"], "is not executable"),
        (b"#!/bin/sh\n", 0o644, ["train=bash -c 'chmod +x *.sh'", "finalize=./run.sh"], "is not executable"),
        (b"", 0o644, ["finalize=bash -e written_by_train.sh"], None),
        (b"", 0o644, ["train=bash -e on_the_images_path.sh", "image=mine:1"], None),
        (b"#!/bin/sh\r\ntrue\r\n", 0o644, ["prepare=bash -e run.sh"], "Windows line endings"),
        (b"#!/usr/bin/env -S bash\r\n", 0o755, ["train=./run.sh"], "Windows line endings"),
        (b"#!/Users/me/venv/bin/python\n", 0o755, ["train=./run.sh"], "is run by /Users/me/venv/bin/python"),
        (b"#!/usr/bin/env zsh\n", 0o755, ["train=./run.sh"], "is run by zsh"),
        (b"#!/usr/bin/env zsh\n", 0o755, ["train=./run.sh", "image=mine:1"], None),
        (b"def f(:\n", 0o644, ["train=python run.sh", "image=mine:1"], "run.sh:1 is not valid Python"),
    ],
)
def test_what_may_work_is_never_refused(tmp_path, content, mode, overrides, expected):
    warnings = submission_of(job_with(tmp_path, content, mode), *overrides).warnings
    assert [expected in warning for warning in warnings] == [True] * bool(expected)


def test_a_bare_name_and_a_shells_options_are_checked_too(tmp_path):
    file = job_with(tmp_path, b"#!/usr/bin/env python3\r\n", 0o644)
    assert "write `python run.sh`" in mistakes(file, "train=run.sh")[0]
    assert "Windows line endings" in mistakes(file, "finalize=run.sh")[1]
    assert "did you mean run.sh?" in mistakes(file, "train=bash -e rnu.sh")[0]


def test_a_syntax_error_is_refused_where_no_newer_python_could_accept_it(tmp_path, monkeypatch):
    file = job_with(tmp_path, b"if True:\npass\n", name="export.py")
    assert "finalize: export.py:2 is not valid Python" in mistakes(file, "finalize=export.py", "image=mine:1")[0]
    write_files(tmp_path, {"src/train.py": "def f(:"})
    monkeypatch.setattr("orchestrator.job.checks.scripts._AMAZON_LINUX_PYTHON", sys.version_info[:2])
    assert "train: train.py:1 is not valid Python" in mistakes(file)[0]
    monkeypatch.setattr("orchestrator.job.checks.scripts._AMAZON_LINUX_PYTHON", (3, sys.version_info.minor + 1))
    assert "unless the image's is newer" in submission_of(file).warnings[0]


def test_the_advice_for_an_ignored_script_works(tmp_path):
    file = write_job(tmp_path)
    write_files(tmp_path, {"src/tools/x/export.py": "", "src/.gitignore": "tools/"})
    [line] = mistakes(file, "finalize=tools/x/export.py")
    write_files(tmp_path, {"src/.orchestratorignore": line.split("; add ")[1].split()[0]})
    assert submission_of(file, "finalize=tools/x/export.py")
