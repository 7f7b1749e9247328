"""Plans on the GPU: an engine for its whole range, or one of its buckets with the weights that buckets share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from stretto import weights
from stretto.graph import sizes
from stretto.graph.sizes import Expr, Point
from stretto.runtime.store import Store, load_plan
from stretto.targets.tensorrt.execution import Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.padding.capacity import capacity, narrowed
from stretto.targets.tensorrt.step import EngineStep, Ranges, SharedWeight


class DeviceWeights:
    """A model's weights on the GPU, each there once however many engines and buckets read it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[object, torch.Tensor] = {}

    def __getitem__(self, weight: SharedWeight) -> torch.Tensor:
        constant = weight.constant
        if (key := (constant.digest, constant.dtype, constant.shape, weight.order)) not in self._held:
            flat = torch.from_numpy(constant.data).to(self._device).view(getattr(torch, constant.dtype))
            self._held[key] = flat.view(constant.shape).permute(weight.order).contiguous()
            weights.release(constant.data)
        return self._held[key]


@dataclass(eq=False)
class Plan:
    graph: Graph
    loaded: LoadedPlan
    spare: list[Context]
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

    def context(self) -> Context:
        """One that nobody else has."""
        try:
            return self.spare.pop()
        except IndexError:
            return self._new_context()

    def add_spare(self) -> None:
        self.spare.append(self._new_context())

    def _new_context(self) -> Context:
        context = Context(self.loaded)
        context.bind(len(self.graph.inputs) + 1, [weight.data_ptr() for weight in self.weights], self.weights)
        return context

    def shapes(self, point: Point) -> list[tuple[int, ...]]:
        """Those of the plan's own inputs and outputs in a call at `point`."""
        tensors, bucket = (*self.graph.inputs, *self.graph.outputs), narrowed(self.ranges)
        if self.true_sizes:
            return [tuple(capacity(sizes.substitute(size, bucket)) for size in tensor.shape) for tensor in tensors]
        return [sizes.evaluate_shape(tensor.shape, point) for tensor in tensors]
