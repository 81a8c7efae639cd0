"""The probe, which runs inside every Python process of the `train` command and reports to the node's agent.

Read `startup.py`, then `connection.py`, which lists the messages. What they report comes from `recorder.py` and
`positions.py` (the collectives), `stacks.py` (the main thread) and `endings.py` (how the script ended).
`hooks.py` wraps `init_process_group`, which is how a process is known to be a rank. Python gets to `startup.py`
through `sitecustomize.py`, or failing that through `run.py`. The agent's side is `node/rank/monitor.py`.

This package stands alone: the agent copies it, as `_orchestrator_probe`, into a folder beside its socket, and puts that
folder on PYTHONPATH. An import inside a function keeps a slow module out of the start of every Python process.
"""

import os

SITE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
AGENT_FOLDER = os.path.dirname(SITE_FOLDER)
