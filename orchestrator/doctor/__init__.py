"""`doctor`. Start at readiness.py, which only reads the account, or at running.py, which runs `doctor --job`.

That job is in source/ and only records. gathering.py turns it into facts.py, which the pure checks/ judge.
"""

from orchestrator.doctor.readiness import Check, Readiness, examine

__all__ = ["Check", "Readiness", "examine"]
