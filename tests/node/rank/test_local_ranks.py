"""What the end of an attempt kills, with real processes."""

import subprocess
import sys

import pytest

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
