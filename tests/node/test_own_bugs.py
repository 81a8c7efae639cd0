"""Bugs planted in real agents on loopback, and bytes that no agent would send."""

import asyncio
import json
import os
import socket
import sys
import textwrap

import pytest

from orchestrator.node.checkpoints.messages import WaitForChange
from orchestrator.node.link import wire
from orchestrator.node.link.calls import CallChannel
from orchestrator.node.log.bugs import BugReporter
from orchestrator.node.log.console import Console
from orchestrator.node.messages import NodeReport, NumberedOrder
from tests.support.interruptions import TORCHLESS
from tests.support.loopback import REPOSITORY, run_job

TRAIN = """
import os, pathlib, time
print("joining at", time.time())
pathlib.Path(os.environ["SM_MODEL_DIR"], "model.pt").write_text("weights")
"""
AGENT = """#!{python}
import itertools, os, sys
from orchestrator.diagnosis import silence
from orchestrator.node import entrypoint, messages, outcome
from orchestrator.node.follower import loop as follower, work
from orchestrator.node.leader import job as leader
from orchestrator.node.leader import cluster
from orchestrator.node.rank import monitor, worker_group

def plant(owner, name, when=lambda *_: True):
    real = getattr(owner, name)
    def planted(*args, **kwargs):
        if when(*args):
            open("struck", "w").close()
            raise KeyError("planted")
        return real(*args, **kwargs)
    setattr(owner, name, planted)

def once(calls=itertools.count()):
    return not next(calls)

plant(outcome.Outcome, "declare", lambda _, layout, console: console.info(f"model: {{os.listdir(layout.model)}}"))
{bug}
del sys.argv[1:3]
entrypoint.main()
"""


@pytest.fixture
def run(tmp_path):
    def run(bug, script="", nodes=1, **plan):
        (tmp_path / "train.py").write_text(TRAIN + textwrap.dedent(script))
        (agent := tmp_path / "agent").write_text(AGENT.format(python=sys.executable, bug=bug))
        agent.chmod(0o755)
        env = {"PYTHONPATH": os.pathsep.join([TORCHLESS["PYTHONPATH"], str(REPOSITORY)])}
        outcome = run_job(str(agent), tmp_path, ["train.py"], nodes=nodes, procs=1, time_limit=90, env=env, **plan)
        outcome.show()
        return outcome

    return run


def assert_shown_once(outcome):
    (said,) = [line for line in outcome.log.splitlines() if ": [unknown] the agent" in line and "failed: " not in line]
    assert said.endswith("KeyError: 'planted'")
    assert 'raise KeyError("planted")' in outcome.log


@pytest.mark.parametrize(
    ("bug", "nodes"),
    [
        ("plant(cluster.Cluster, 'on_message', lambda _, host, report: host == 'algo-2' and once())", 2),
        ("plant(follower.Follower, 'on_message', lambda *_: os.environ['ORCHESTRATOR_ROOT'][-1] == '2' and once())", 2),
        ("plant(monitor.ProcessMonitor, 'note_exit')", 1),
        ("plant(monitor.ProcessMonitor, 'on_message')", 1),
        ("plant(monitor.ProcessMonitor, 'on_connect')", 1),
        ("plant(work.UsageReporter, 'report')", 1),
    ],
    ids=["leader's link", "follower's link", "exit", "probe's message", "probe's hello", "usage"],
)
def test_a_bug_in_a_handler_is_shown_and_the_job_completes(run, bug, nodes):
    outcome = run(bug, nodes=nodes)
    assert_shown_once(outcome)
    assert outcome.completed and "model: ['model.pt']" in outcome.logs[0]


@pytest.mark.parametrize("kind", ["NodeReport", "NumberedOrder"])
def test_a_malformed_message_of_a_peer_is_shown_and_the_job_completes(run, kind):
    bug = f"real = messages.{kind}.to_dict; messages.{kind}.to_dict = lambda its: {{'x': 1}} if once() else real(its)"
    outcome = run(bug, nodes=2)
    assert outcome.completed and outcome.log.count("warning: [unknown] the agent") == 1
    assert "could not understand algo-" in outcome.log


def test_a_crash_that_cannot_be_explained_still_fails_the_job(run):
    outcome = run("plant(monitor.ProcessMonitor, 'explain')", "os._exit(3)")
    assert_shown_once(outcome)
    assert outcome.verdict.summary == "rank 0 on algo-1 exited with code 3"


def test_a_bug_as_a_rank_starts_fails_the_attempt(run):
    outcome = run("plant(worker_group.WorkerGroup, '_relay')")
    assert_shown_once(outcome)
    assert outcome.exit_codes == [1]


def test_a_bug_of_the_leaders_ends_all_nodes_with_the_model_in_place(run):
    outcome = run("plant(leader.CheckpointManager, 'collect_after_training')", nodes=2)
    assert_shown_once(outcome)
    assert outcome.exit_codes == [1, 1] and "model: ['model.pt']" in outcome.logs[0]


@pytest.mark.parametrize(
    "bug", ["plant(leader.model_files, 'last_warnings')", "plant(leader.CheckpointManager, 'finish')"]
)
def test_a_bug_in_the_leaders_last_checks_leaves_the_job_completed(run, bug):
    outcome = run(bug)
    assert_shown_once(outcome)
    assert outcome.completed and "model: ['model.pt']" in outcome.logs[0]


@pytest.mark.parametrize(
    "bug",
    [
        "plant(leader.Leader, '_after_failure')",
        "plant(work.NodeWork, 'ranks', lambda *_: os.path.exists('saved'))",
    ],
    ids=["leader", "follower"],
)
def test_a_bug_that_ends_the_orders_still_places_the_artifacts(run, bug):
    script = "open('best.pt', 'w').write('weights'); open('saved', 'w').close(); os._exit(3)"
    outcome = run(bug, script, artifacts=["best.pt"])
    assert_shown_once(outcome)
    assert outcome.exit_codes == [1] and "'best.pt'" in outcome.logs[0] and "'model.pt'" in outcome.logs[0]


def test_a_report_that_never_gets_through_does_not_hang_the_job(run):
    bug = "plant(messages.NodeReport, 'urgent_part', lambda its: any(r.node == 'algo-2' and r.gone for r in its.ranks))"
    impatient = "silence.Contact.is_lost = lambda its, *_: os.path.exists('struck') and its.silent_for > 3"
    script = "while os.environ['RANK'] == '1' and not os.path.exists('../algo-1/model/model.pt'): time.sleep(0.1)"
    outcome = run(f"{bug}\n{impatient}", script, nodes=2)
    assert_shown_once(outcome)
    assert outcome.exit_codes == [1, 1] and "model: ['model.pt']" in outcome.logs[0]


def test_foreign_bytes_on_the_ranks_socket_harm_nothing(run):
    script = """
        import socket, _orchestrator_probe as probe
        again = b'{"role": "parent", "local_rank": 0, "pid": %d, "parent": %d}' % (os.getpid(), os.getppid())
        for line in (b"\\xff", b"[]", b'{"role": 1}', b'{"role": "probe", "worker": [9]}', again):
            with socket.socket(socket.AF_UNIX) as agent:
                agent.connect(f"{probe.AGENT_FOLDER}/agent")
                agent.sendall(line + b"\\n")
                agent.recv(1)
    """
    outcome = run("", script)
    assert outcome.completed and not outcome.warnings


@pytest.mark.parametrize("message", [NumberedOrder(), NodeReport()])
def test_a_malformed_message_raises_only_a_protocol_error(message):
    good = json.loads(json.dumps(message.to_dict()))
    lines = [b"\xff", b"[]", b"[" * 100_000, json.dumps({**good, "other": 1}).encode()]
    for name in good:
        wrong_values = (1.5, [[]], [{"rank": 0}]) if name != "result" else ()  # whose type only the order knows
        lines += [json.dumps({**good, name: value}).encode() for value in wrong_values]
        lines += [json.dumps({other: good[other] for other in good if other != name}).encode()]
    assert message.from_dict(good) == message
    for line in lines:
        with pytest.raises(wire.ProtocolError):
            message.from_dict(wire.decode(line + b"\n"))


def test_an_answer_that_cannot_be_sent_is_a_failure_and_no_silence():
    async def answer(call):
        return {"files": {"a set"}}

    async def call(bugs):
        leaders_end, nodes_end = socket.socketpair()
        serving = asyncio.create_task(CallChannel("algo-2", answer, None, bugs).serve("algo-1", nodes_end))
        reader, writer = await asyncio.open_connection(sock=leaders_end)
        writer.write(wire.encode(WaitForChange(after=0).to_message()))
        reply = await asyncio.wait_for(wire.receive(reader), 60)
        writer.close()
        await serving
        return reply

    reply = asyncio.run(call(BugReporter(Console("run"), "algo-2")))
    assert "algo-2 could not answer WaitForChange: TypeError" in reply["failure"]["summary"]
