"""An ONNX model as a PyTorch module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stretto.frontends.onnx.interpreter import OnnxRoutine
from stretto.frontends.onnx.program import Program
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.interpreter import Values
from stretto.frontends.translation.module import TranslatedModule
from stretto.frontends.translation.values import Known, as_tensor
from stretto.targets.pytorch.library import REQUIRE


@dataclass(frozen=True)
class Promises:
    """What calls must keep to, beyond the ranges of their inputs. Each call checks it."""

    values: Mapping[str, Known] = field(default_factory=dict)
    """The inputs that decide an axis or the like, and so are fixed."""
    limits: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The largest sizes of some outputs. They bound the sizes that data decides."""


class _Body:
    """The program's ops, between the checks of what was promised."""

    def __init__(self, program: Program, promises: Promises) -> None:
        self.routine = OnnxRoutine(program.body)
        self.free = self.routine.free
        self.program, self.promises = program, promises

    def __call__(self, outer: Values, arguments: Sequence[Any], device: torch.device) -> list[Any]:
        given = dict(zip(self.program.inputs, arguments, strict=True))
        results = self.routine(outer, list((given | dict(self.promises.values)).values()), device)
        for name, result in zip(self.program.outputs, results, strict=True):
            if name in self.promises.limits:
                _limit(name, result.shape, self.promises.limits[name])
        for name, fixed in self.promises.values.items():
            problem = (
                f"Input '{name}' decides an axis or the like, so the model was compiled for its values in the example, "
                f"{list(fixed.items)}. Pass those, or compile again with these."
            )
            results[0] = _required(as_tensor(results[0], device), (given[name] == fixed.tensor(device)).all(), problem)
        return results


def _required(result: Any, holds: torch.Tensor, problem: str) -> Any:
    if isinstance(result, list):
        return [_required(item, holds, problem) for item in result]
    return REQUIRE(result, holds, problem)


def _limit(name: str, shape: Sequence[Any], limits: Sequence[int]) -> None:
    if len(shape) != len(limits):
        raise ValueError(f"`shapes` gives the output '{name}' {len(limits)} dimensions, but it has {len(shape)}")
    for size, limit in zip(shape, limits, strict=True):
        torch._check(size <= limit, lambda: f"The output '{name}' is larger than `shapes` allows, {list(limits)}")


class OnnxModule(TranslatedModule):
    def __init__(self, program: Program, promises: Promises | None = None) -> None:
        inputs = {
            name: Type(declared.dtype, tuple(n if isinstance(n, int) else -1 for n in declared.shape or ()))
            for name, declared in program.inputs.items()
        }
        body: Any = _Body(program, promises or Promises())
        super().__init__(inputs, body, dict(program.known), program.weights)
        self.program = program

    def check_input(self, name: str, declared: Type, dtype: torch.dtype, shape: Sequence[int]) -> None:
        any_rank = self.program.inputs[name].shape is None
        super().check_input(name, Type(declared.dtype, (-1,) * len(shape)) if any_rank else declared, dtype, shape)
