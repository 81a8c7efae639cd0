"""`doctor`: `readiness.py` only reads the account, and `running.py` runs the job of `doctor --job` in it."""

from orchestrator.doctor.readiness import Check, Readiness, examine

__all__ = ["Check", "Readiness", "examine"]
