"""Calls to AWS, with one file for each service or task.

Start with `clients.py`, through which every call goes, and `errors.py`. `training.py` creates and describes jobs, and
`logs.py`, `following.py` and `streams.py` read their logs.
"""
