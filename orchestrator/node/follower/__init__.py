"""What every node does, the leader's included: it carries out orders. Start at `work.py`."""
