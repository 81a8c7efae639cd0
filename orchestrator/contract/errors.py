"""Errors that a user can act on. Each message gives the cause and the next step."""


class OrchestratorError(Exception):
    """The base class of orchestrator's errors. Raised directly, it means that a tool or an AWS call failed."""

    exit_code = 1
    transient = False  # whether the same call may well work later


class UsageError(OrchestratorError):
    """A mistake in the command line or the job file."""

    exit_code = 2


class NoSuchRunError(OrchestratorError):
    """No backend knows a run of this name."""

    exit_code = 102
