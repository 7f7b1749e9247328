"""Stretto's own GPU kernels. Triton is optional, and a build process has no PyTorch, so neither is imported here."""

from importlib.util import find_spec


def is_available() -> bool:
    """Whether Triton is installed and the current GPU is sm_80 or later."""
    import torch  # noqa: PLC0415

    on_cuda = torch.version.cuda is not None and torch.cuda.is_available()
    return on_cuda and torch.cuda.get_device_capability() >= (8, 0) and find_spec("triton") is not None
