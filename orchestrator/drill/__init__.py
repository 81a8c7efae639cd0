"""Fault drills: the user's own job on this machine, once without a fault and then once with each.

Start at trials.py, which runs the job and injects the faults of faults.py. judging.py decides each outcome.
"""
