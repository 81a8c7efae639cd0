"""A run's stored checkpoints. Start at stored.py, which finds a complete one for download.py and copying.py."""
