"""Programs that the agent copies out and starts, so they import nothing of it. Start at `parent.py`."""
