"""The probe, which runs inside every Python process of the `train` command and reports to the node's agent.

This package stands alone: the agent copies it, as `_orchestrator_probe`, into a folder beside its socket, and puts that
folder on PYTHONPATH. Start reading at `startup.py`.
"""

import os

SITE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
AGENT_FOLDER = os.path.dirname(SITE_FOLDER)
