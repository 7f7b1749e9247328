"""What each layer means, written in PyTorch: a strict specification, not a fast path."""

import stretto.reference.layers  # noqa: F401 (registers them)
from stretto.reference.evaluator import evaluate

__all__ = ["evaluate"]
