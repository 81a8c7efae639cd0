"""The formats, names and paths that the client and the node agent share.

This code runs on the node too, so it uses the standard library only. Start at `plan.py` (what the client sends),
`layout.py` (where files are), and `events.py` and `verdict.py` (what comes back).
"""
