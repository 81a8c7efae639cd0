"""A script under the probe sees and does exactly what it would without."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from orchestrator.node.rank.command import install_probe

PRINT_SURROUNDINGS = """
import os, sys, __main__, select, threading
print(threading.active_count())
print(sys.argv, __name__, __file__, sys.path, sorted(vars(__main__)), __main__.__dict__ is globals(), __package__)
print(__spec__ and __spec__.name, sys.modules["sitecustomize"].__file__, select.MINE)
print(os.environ.pop("PYTHONPATH").rpartition("/site:")[2], sorted(os.environ.items()))
"""
SPAWN = """
import multiprocessing
def double(x): return 2 * x
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
"""


@pytest.fixture
def run(tmp_path):
    """Run a script plainly or under the probe, and return its output and the probe's last message."""
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as agent:
        site = install_probe(Path(short))
        Path(short, "settings.json").write_text(json.dumps({"log_folder": short, "store_port": 0, "job": None}))
        agent.bind(f"{short}/agent")
        agent.listen()
        (tmp_path / "own").mkdir()
        (tmp_path / "own/sitecustomize.py").touch()

        def run(text, target=("train.py",), how=None):
            (tmp_path / "train.py").write_text(text)
            path = [*([str(site)] if how else []), str(tmp_path / "own")]
            before = [str(site / "run.py")] if how == "main" else []
            env = {**os.environ, "LOCAL_RANK": "0", "PYTHONPATH": os.pathsep.join(path)}
            command = [sys.executable, *before, *target, "a b", "-m"]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            last_message = None
            if how:
                with agent.accept()[0] as connection:
                    last_message = json.loads(connection.makefile().readlines()[-1])
            return (done.returncode, done.stdout, done.stderr), last_message

        yield run


@pytest.mark.parametrize(("target", "how"), [(["train.py"], "main"), (["-m", "train"], "main"), (["train.py"], "site")])
def test_the_script_sees_no_difference(run, tmp_path, target, how):
    (tmp_path / "socket.py").write_text("MINE = True")
    text = PRINT_SURROUNDINGS.replace("select", "socket")
    plain, _ = run(text, target)
    assert plain[0] == 0
    assert run(text, target, how)[0] == plain


@pytest.mark.parametrize("how", ["main", "site"])
@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("pass", set()),
        ("raise SystemExit(0)", set()),
        (SPAWN, set()),
        ("import os, sys\nif os.fork(): os.wait(); sys.exit(4)", {"exit"}),
        ("import sys; sys.exit('no data')", {"exit"}),
        ("def f(): 1 / 0\nf()", {"raised"}),
        ("def broken(:", {"raised"}),
        ("import socket; socket.socket().recv(1)", {"raised"}),  # through functions that the probe wraps
        ("import os; os.waitpid(1, 0)", {"raised"}),
    ],
)
def test_it_ends_as_it_would_and_the_probe_tells_how(run, text, fields, how):
    watched, last_message = run(text, how=how)
    assert watched == run(text)[0]
    assert last_message.keys() & {"exit", "raised"} == fields
    assert last_message["final"] == (how == "main")


def test_a_probe_that_cannot_reach_its_agent_lets_the_script_run(tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    command = [sys.executable, install_probe(tmp_path) / "run.py", tmp_path / "train.py"]
    assert subprocess.check_output(command, env={**os.environ, "LOCAL_RANK": "0"}, text=True) == "trained\n"
