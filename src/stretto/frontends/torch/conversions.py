"""Points a model's calls of `len`, `int`, `math.sqrt` and their kin at stand-ins, while it is traced.

Python insists that these give plain numbers, so no traced size can stay dynamic through them. Replacing the names
themselves would break `type(n) is int` and `dtype=float`. So the functions get copies of their code in which only
the calls load another name, and only in the files where such a call was seen to fix a size.
"""

import builtins
import dis
import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from stretto.frontends.torch.arithmetic import STAND_INS
from stretto.frontends.torch.library import is_replaced
from stretto.frontends.torch.lines import is_users

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MAX_NAMES = 128
"""What one byte of `LOAD_GLOBAL` can index. Past that, a call stays as it is, and so fixes its size."""


def _as_class(module: Any) -> type:
    found = {name: STAND_INS[id(value)] for name, value in vars(module).items() if id(value) in STAND_INS}
    return type(module.__name__, (), {name: staticmethod(function) for name, function in found.items()})


_MODULES = {id(module): _as_class(module) for module in (math, np)}
_ALL: dict[int, Any] = STAND_INS | _MODULES
_NAMES = {key: f"__stretto_{index}__" for index, key in enumerate(_ALL)}


def _calls(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[dis.Instruction, Any]]:
    """Each instruction that loads one of the functions, or its module, in order to call it, with what it loads."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "LOAD_GLOBAL" or step.arg is None:
            continue
        value = scope.get(step.argval, vars(builtins).get(step.argval))
        if after.opname in _ATTRIBUTE_LOADS:
            if id(value) in _MODULES and id(vars(value).get(after.argval)) in STAND_INS:
                yield step, value
        elif id(value) in STAND_INS and (step.arg & 1 or (before.opname, before.argval) == ("LOAD_GLOBAL", "map")):
            yield step, value  # The lowest bit says that a call follows.


def _redirected(code: CodeType, scope: dict[str, Any]) -> CodeType:
    names, steps = list(code.co_names), bytearray(code.co_code)
    for step, value in _calls(code, scope):
        names += [_NAMES[id(value)]] * (_NAMES[id(value)] not in names)
        if (index := names.index(_NAMES[id(value)])) < _MAX_NAMES:
            steps[step.offset + 1] = index << 1 | steps[step.offset + 1] & 1
    inner = tuple(_redirected(c, scope) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_code=bytes(steps), co_names=tuple(names), co_consts=inner)


class Conversions:
    """The functions whose calls are redirected. Traces add to them as they find more."""

    def __init__(self) -> None:
        self._files: set[int] = set()
        self._codes: dict[FunctionType, CodeType] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def learn(self, stack: Iterable[tuple[FrameType, int]]) -> bool:
        """Take in the file of the model's innermost line in `stack`, if it is new and that line has such a call."""
        for frame, line in stack:
            code, scope = frame.f_code, frame.f_globals
            if not (is_users(code.co_filename) or code.co_filename.startswith("<")):
                continue
            if str(scope.get("__name__")).partition(".")[0] == "numpy":
                continue
            here = [value for step, value in _calls(code, scope) if step.positions and step.positions.lineno == line]
            if id(scope) in self._files or all(value is isinstance for value in here):
                return False
            self._files.add(id(scope))
            functions = (f for f in gc.get_referrers(scope) if type(f) is FunctionType and f.__globals__ is scope)
            # One that has an equivalent holds Stretto's code for now, and must not be left with it.
            own = (function for function in functions if not is_replaced(function))
            self._codes |= {function: _redirected(function.__code__, scope) for function in own}
            return True
        return False

    @contextmanager
    def redirected(self) -> Iterator[None]:
        if self:  # The names stay, for a closure that outlives the trace or a call in another thread.
            vars(builtins).update({name: _ALL[key] for key, name in _NAMES.items()})
        originals = {function: function.__code__ for function in self._codes}
        try:
            for function, code in self._codes.items():
                function.__code__ = code
            yield
        finally:
            for function, code in originals.items():
                function.__code__ = code
