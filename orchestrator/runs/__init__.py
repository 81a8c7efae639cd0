"""The Python API, and everything that is derived from a run's logs.

Start at api.py and run.py, which users call. The modules below them take a `RunJobs` (jobs.py): launch.py starts a run,
following.py follows it, and status.py, diagnosis.py, report/ and checkpoints/ answer questions about it.
"""
