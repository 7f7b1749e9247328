"""Tells the model's own lines from those of PyTorch and Stretto."""

import contextlib
import linecache
from pathlib import Path
from types import FrameType

import torch

from stretto import compat

_LIBRARIES = (*(str(Path(file).parent) + "/" for file in (torch.__file__, compat.__file__)), contextlib.__file__)


def is_users(filename: str) -> bool:
    return not filename.startswith((*_LIBRARIES, "<"))


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the model's that led to `frame`, as `file:number: code`."""
    while frame and frame.f_code.co_name != "call_with":  # Beyond `Source.call_with` lies the caller of `compile`.
        if is_users(file := frame.f_code.co_filename) or file in ("<string>", "<stdin>"):
            return f"{file}:{frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}".rstrip(": ")
        frame = frame.f_back
    return ""
