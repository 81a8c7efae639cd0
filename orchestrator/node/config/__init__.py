"""What is fixed about the job on this node. Start at `node.py`."""
