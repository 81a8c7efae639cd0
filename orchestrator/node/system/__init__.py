"""The operating system as the agent needs it: time, processes, files and hardware. Start at `processes.py`."""
