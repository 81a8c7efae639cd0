"""A run's state, rebuilt from its events. Nothing here does I/O or reads a clock.

Start at `RunState.apply` in run.py, which gives each kind of event its meaning. payloads.py types the events, node.py
holds one node's part of the state, and checkpoint.py finds the newest checkpoint.
"""

from orchestrator.contract.state.run import RunState

__all__ = ["RunState"]
