"""Stretto's own GPU kernels. Triton is optional, so only the modules that define kernels import it."""

from importlib.util import find_spec

import torch


def is_available() -> bool:
    """Whether Triton is installed and the current GPU is sm_80 or later."""
    on_cuda = torch.version.cuda is not None and torch.cuda.is_available()
    return on_cuda and torch.cuda.get_device_capability() >= (8, 0) and find_spec("triton") is not None
