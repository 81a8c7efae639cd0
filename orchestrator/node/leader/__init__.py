"""What only the first node does: it decides, and gives the orders. Start at `job.py`."""
