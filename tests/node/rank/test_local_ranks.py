"""What the end of an attempt kills, and how long a transport test may take."""

import asyncio
import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from orchestrator.diagnosis.transports import TransportTestResult
from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.rank.local_ranks import LocalRanks
from orchestrator.node.system.clock import Clock
from tests.support.simulation import VirtualLoop

# In a process of its own, as the agent reaps and kills all its descendants.
AGENT = """
import asyncio
from orchestrator.node.system.processes import ProcessManager
from orchestrator.node.rank.local_ranks import LocalRanks

async def main():
    processes = ProcessManager()
    rank = processes.start(["sleep", "60"])
    upload = asyncio.create_task(processes.capture(["sh", "-c", "sleep 0.3; echo uploaded"], None, is_own=True))
    ranks = LocalRanks(None, processes, None, None, None, None)
    survivors = await ranks.kill(servers_too=False)  # the upload starts meanwhile
    print(survivors, await rank.exited, await upload)

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_an_upload_that_starts_while_the_ranks_are_killed_is_spared():
    output = subprocess.run([sys.executable, "-c", AGENT], capture_output=True, text=True, check=True).stdout
    assert output == "[] -9 (0, 'uploaded\\n')\n"


@pytest.mark.parametrize(("importing", "joining", "stage"), [(100, 100, "done"), (130, 1, "start"), (1, 130, "start")])
def test_a_transport_test_may_take_two_minutes_to_import_and_two_more_to_join(tmp_path, importing, joining, stage):
    async def ranks():
        for seconds, reached in ((importing, "start"), (joining, "done")):
            await asyncio.sleep(seconds)
            (tmp_path / "stage-0").write_text(json.dumps({"stage": reached}))

    async def main():
        config = SimpleNamespace(procs=1, topology=SimpleNamespace(hosts=["algo-1"]))
        local_ranks = LocalRanks(config, None, None, Clock(), None, None)
        local_ranks._new_group = lambda *_, **__: SimpleNamespace(folder=tmp_path, states=list)
        local_ranks._start = lambda *_: asyncio.sleep(0)
        return (await asyncio.gather(local_ranks.test_transport("gloo", AttemptConfig()), ranks()))[0]

    with contextlib.closing(VirtualLoop()) as loop:
        assert loop.run_until_complete(main()) == [TransportTestResult(stage)]
