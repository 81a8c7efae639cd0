"""The places where a job can run: `sagemaker`, `local` and `compose`.

Start with `base.py`, the protocol that all three implement. `machine/` is what `local` and `compose` share.
"""

from typing import TYPE_CHECKING

from orchestrator.contract.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.backends.base import Backend


def backend_named(name: str, region: str | None = None) -> "Backend":
    """Import and make a backend, so that a command waits for no other's imports. Only SageMaker uses the region."""
    match name:
        case "sagemaker":
            from orchestrator.backends.sagemaker import SageMakerBackend

            return SageMakerBackend(region)
        case "local":
            from orchestrator.backends.local import LocalBackend

            return LocalBackend()
        case "compose":
            from orchestrator.backends.compose import ComposeBackend

            return ComposeBackend()
    raise UsageError(f"there is no backend {name!r}; choose from sagemaker, local, compose")
