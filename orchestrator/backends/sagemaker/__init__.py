"""Runs jobs on Amazon SageMaker, and reads any training job there, whoever made it.

Start with `backend.py`, whose methods lead to the other files.
"""

from orchestrator.backends.sagemaker.backend import SageMakerBackend

__all__ = ["SageMakerBackend"]
