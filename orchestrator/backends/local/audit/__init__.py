"""The folder of `sitecustomize.py`, which comes first on the PYTHONPATH of nodes that can see each other's files."""
