"""The node's log: the agent's own lines, and those of the programs that it starts. Start at `console.py`."""
