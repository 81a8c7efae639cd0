"""Errors that a user can act on. Each message gives the cause and the next step."""

from typing import Literal

# Why a job was not created: other jobs use the quota, the quota is too low, AWS has no instances, the call may work
# later or for another caller, or it never will.
RefusalKind = Literal["quota-in-use", "quota-too-low", "capacity", "later", "never"]


class OrchestratorError(Exception):
    """The base class of orchestrator's errors. Raised directly, it means that a tool or an AWS call failed."""

    exit_code = 1
    transient = False  # whether the same call may well work later
    refusal: RefusalKind | None = "never"  # if it was to create a job; None if that job may exist all the same


class UsageError(OrchestratorError):
    """A mistake in the command line or the job file."""

    exit_code = 2


class NoSuchRunError(OrchestratorError):
    """No backend knows a run of this name."""

    exit_code = 102
