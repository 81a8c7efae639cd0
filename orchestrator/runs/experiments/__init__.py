"""Many runs at once: sweeps, comparing and removing.

Start at launch.py, which makes a sweep of ordinary runs, and sweep.py, the handle on one. `relaunch/sweeps.py` is what
starts each run in its turn.
"""
