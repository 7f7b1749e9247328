"""What each layer means, written in PyTorch: a strict specification, not a fast path."""

import importlib
import pkgutil

from stretto.targets.tensorrt.reference.evaluator import evaluate

__all__ = ["evaluate"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
