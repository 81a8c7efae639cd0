"""The job that `doctor --job` submits: job.yaml, and its steps in script.py."""
