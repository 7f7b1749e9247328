"""Every exported Triton repository imports its model class from here, so this path must stay."""

from stretto.integrations.triton_server.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
