"""The leader's decisions about checkpoints. Start at `manager.py`."""
