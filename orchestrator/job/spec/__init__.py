"""The job file's format: its YAML, its keys and their values.

Start at `model.py`, which lists the keys. A file becomes a `Job` through `document.py`, `overrides.py` and
`validation.py`, in that order.
"""
