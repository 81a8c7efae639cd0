"""A run that outlives its jobs: relaunches, the budget, the wait for capacity, and notifications.

Start at `decide` in decision.py, a pure function of the run's manifest (manifest.py). decider.py gathers its facts and
carries out its answer. Three kinds of process run a decider, any number of them at once: the supervisor function on
Lambda (function.py), a client that follows the run (jobs.py), and one for each run on this machine (local.py).
"""
