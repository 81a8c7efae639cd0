"""The job file: its YAML, its keys and their values. Start at `model.py`."""
