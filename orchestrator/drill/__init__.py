"""Fault drills: the user's own job on this machine, once without a fault and then once with each."""
