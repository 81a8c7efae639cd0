"""Runs the agent as `python -m orchestrator.node`."""

from orchestrator.node.entrypoint import main

main()
