"""The agent that runs on every node. It uses the standard library only, and never imports torch.

Start at `entrypoint.py`, then `agent.py` and `peer.py`. The first node is the leader: `leader/job.py` takes the job
from start to end by giving the orders of `orders.py`. Every node, the leader too, carries them out in
`follower/work.py`, which starts the ranks through `rank/`.
"""
