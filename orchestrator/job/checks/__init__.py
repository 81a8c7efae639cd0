"""Checks that find a job's mistakes before it starts.

`loading.py` runs those that refuse a job: start at `keys.py`, then read `files.py` and `request.py`. `assemble.py` adds
those that only warn: `key_warnings.py`, `launchers.py` and `code.py`.
"""
