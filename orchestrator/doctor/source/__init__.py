"""The job that `doctor --job` submits."""
