"""A file's graph as a PyTorch module."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.interpreter import OpError, Routine, Values
from stretto.frontends.translation.values import Known, as_tensor, is_small, numbers
from stretto.program.outputs import Outputs
from stretto.runtime.arguments import from_numpy


class TranslatedModule(torch.nn.Module):
    """Takes the model's inputs by position or name. Returns its output, or a tuple if it has several."""

    other_inputs = "export the model for other inputs"
    """The way to a file that takes what this one refuses."""
    output_names: tuple[str, ...] = ()

    def __init__(
        self, inputs: dict[str, Type], routine: Routine, constants: Values, weights: dict[int, tuple[str, torch.Tensor]]
    ) -> None:
        """`constants` and the named `weights` are what `routine` reads besides its arguments."""
        super().__init__()
        self.inputs, self._routine, self._constants = inputs, routine, constants
        self.weights = torch.nn.Module()
        self._names: dict[int, str] = {}
        for value in filter(weights.__contains__, routine.free):
            saved_as, weight = weights[value]
            if is_small(weight.shape) and weight.dtype in (torch.int32, torch.int64):  # Perhaps a shape.
                self._constants[value] = Known(weight.dtype, tuple(numbers(weight)), weight.ndim)
                continue
            name = re.sub(r"\W|^(?=\d|$)", "_", saved_as)
            while hasattr(self.weights, name):
                name += "_"
            self.weights.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
            self._names[value] = name
        self.eval()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {declared}" for name, declared in self.inputs.items())

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(list(self.inputs), args, kwargs)
        inputs = [from_numpy(x) if isinstance(x, np.ndarray) else x for x in given.values()]
        for (name, declared), x in zip(self.inputs.items(), inputs, strict=True):
            if not isinstance(x, torch.Tensor):
                raise StrettoError(f"Input '{name}' is a {type(x).__name__}. Pass a tensor or a NumPy array.")
            self.check_input(name, declared, x.dtype, [size if isinstance(size, int) else -1 for size in x.shape])
        weights = {value: getattr(self.weights, name) for value, name in self._names.items()}
        device = next((x.device for x in (*weights.values(), *inputs)), torch.device("cpu"))
        try:
            outputs = as_tensor(self._routine(self._constants | weights, inputs, device), device)
        except OpError as error:
            if torch.compiler.is_exporting():  # As any model fails, so that only these sizes are refused.
                raise RuntimeError(str(error)) from error
            raise
        if not torch.compiler.is_exporting():  # An output is no view of an input or a weight.
            outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
        return outputs[0] if len(outputs) == 1 else Outputs.of(outputs, self.output_names)

    def check_input(self, name: str, declared: Type, dtype: torch.dtype, shape: Sequence[int]) -> None:
        if (
            dtype != declared.dtype
            or len(shape) != len(declared.shape)
            or any(size not in (-1, actual) for size, actual in zip(declared.shape, shape, strict=True))
        ):
            raise StrettoError(
                f"Input '{name}' is {Type(dtype, tuple(shape))}, but the model was saved for {declared}, where -1 is a "
                f"size that varies. Give that dtype, rank and fixed sizes, or {self.other_inputs}."
            )


def by_name(names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, in the model's order."""
    if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
        raise StrettoError(
            f"The model's inputs are {names}, but it is given {len(args)} by position and {list(kwargs)} by name. "
            "Give each once."
        )
    return dict(zip(names, (*args, *(kwargs[name] for name in names[len(args) :])), strict=True))
