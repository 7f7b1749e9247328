"""Tells the model's own lines from those of PyTorch and Stretto."""

import contextlib
import linecache
import os
from types import FrameType

import torch

from stretto import compat
from stretto.errors import short_path

_LIBRARIES = (
    *(os.path.join(os.path.dirname(file), "") for file in (torch.__file__, compat.__file__)),
    contextlib.__file__,
)


def is_users(filename: str) -> bool:
    return not filename.startswith((*_LIBRARIES, "<"))


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the model's that led to `frame`, as `file:number: code`."""
    while frame and frame.f_code.co_name != "call_with":  # Beyond `Source.call_with` lies the caller of `compile`.
        if is_users(file := frame.f_code.co_filename) or file in ("<string>", "<stdin>"):
            return f"{short_path(file)}:{frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}".rstrip(
                ": "
            )
        frame = frame.f_back
    return ""
