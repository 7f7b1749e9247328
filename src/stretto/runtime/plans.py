"""Plans on the GPU: an engine for its whole range, or one of its buckets with the weights that buckets share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

import torch

from stretto import weights
from stretto.graph import sizes
from stretto.graph.sizes import Expr, Point
from stretto.runtime.store import Store, load_plan
from stretto.targets.kernels.blocks.weights import as_tensor
from stretto.targets.tensorrt.execution import Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.library import Library
from stretto.targets.tensorrt.padding.capacity import capacity, narrowed
from stretto.targets.tensorrt.step import EngineStep, Ranges, SharedWeight


class DeviceWeights:
    """A model's weights on the GPU, each there once however many engines and buckets read it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: WeakValueDictionary[object, torch.Tensor] = WeakValueDictionary()
        self._recent: list[torch.Tensor] = []

    def get(self, key: object, make: Callable[[torch.device], torch.Tensor]) -> torch.Tensor:
        if (tensor := self._held.get(key)) is None:
            self._recent.append(tensor := self._held.setdefault(key, make(self._device)))
        return tensor

    def __getitem__(self, weight: SharedWeight) -> torch.Tensor:
        def make(device: torch.device) -> torch.Tensor:
            tensor = as_tensor(weight.constant, device).permute(weight.order).contiguous()
            weights.release(weight.constant.data)
            return tensor

        return self.get((*weight.constant.identity(), weight.order), make)

    def release_unused(self) -> None:
        """Let go of those that no plan reads."""
        self._recent.clear()


class Loaded(Protocol):
    scratch_bytes: int
    library: Library


class Runnable(Protocol):
    """One set of shapes and addresses for a plan."""

    def set_shapes(self, shapes: Sequence[Sequence[int]]) -> None: ...

    def capturable(self, stream: int) -> bool: ...

    def launch(self, inputs: Sequence[int], outputs: Sequence[int], scratch: tuple[int, int], stream: int) -> None: ...


@dataclass(eq=False)
class Plan:
    graph: Graph
    loaded: Loaded
    spare: list[Runnable]
    """Contexts that nobody has taken yet. The first is the one that compiled its kernels."""
    ranges: Ranges = ()
    true_sizes: tuple[Expr, ...] = ()
    weights: Sequence[torch.Tensor] = ()
    dtypes: list[torch.dtype] = field(init=False)

    def __post_init__(self) -> None:
        self.dtypes = [getattr(torch, tensor.dtype) for tensor in (*self.graph.inputs, *self.graph.outputs)]
        self.pads = any(low < top for _, low, top in self.ranges) or any(
            isinstance(sizes.substitute(size, narrowed(self.ranges)), Expr) for size in self.true_sizes
        )

    @classmethod
    def general(cls, step: EngineStep, tensorrt: str, device: torch.device, store: Store | None) -> "Plan":
        loaded, context = load_plan(step, tensorrt, device.index, store)
        return cls(step.graph, loaded, [context])

    @classmethod
    def of_bucket(cls, step: EngineStep, ranges: Ranges, loaded: LoadedPlan, held: DeviceWeights) -> "Plan":
        assert step.padding
        plan = cls(step.graph, loaded, [], ranges, step.padding.sizes, [held[w] for w in step.padding.weights])
        plan.add_spare()
        return plan

    @property
    def contexts(self) -> int:
        """How many of TensorRT's it takes in each workspace."""
        return 1

    def context(self) -> Runnable:
        """One that nobody else has."""
        try:
            return self.spare.pop()
        except IndexError:
            return self._new_context()

    def add_spare(self) -> None:
        self.spare.append(self._new_context())

    def _new_context(self) -> Runnable:
        assert isinstance(self.loaded, LoadedPlan)
        context, first = Context(self.loaded), len(self.graph.inputs) + bool(self.true_sizes)
        context.bind(first, [weight.data_ptr() for weight in self.weights], self.weights)
        return context

    def shapes(self, point: Point) -> list[tuple[int, ...]]:
        """Those of the plan's own inputs and outputs in a call at `point`."""
        tensors, bucket = (*self.graph.inputs, *self.graph.outputs), narrowed(self.ranges)
        if self.true_sizes:
            return [tuple(capacity(sizes.substitute(size, bucket)) for size in tensor.shape) for tensor in tensors]
        return [sizes.evaluate_shape(tensor.shape, point) for tensor in tensors]
