"""The job's configuration on this node, read from SageMaker's files and the command line.

Start at `node.py` for what is fixed, and `attempt.py` for what can change. `node/entrypoint.py` calls the readers.
"""
