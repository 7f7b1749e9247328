"""From a model over whole sequences to the layer graph that a decoder is read from. No engine is built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from stretto.compiler.decompose import Decomposer
from stretto.compiler.lowering import lower
from stretto.errors import StrettoError
from stretto.frontends.torch.capture import capture
from stretto.frontends.torch.source import prepare
from stretto.frontends.torch.trace import without_autocast
from stretto.graph.aten import Node, Var
from stretto.graph.experts import EXPERTS
from stretto.graph.passes.experts import find_experts
from stretto.graph.passes.schedule import fuse, optimize
from stretto.targets.kernels.decoding.decoder import Decoder, read_decoder
from stretto.targets.kernels.decoding.mixture import Mixture
from stretto.targets.kernels.decoding.residents import with_residents
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, needed_layers

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Unbound:
    """It holds none of the model's plain parameters, so it serves whatever values those have."""

    graph: Graph
    parameters: tuple[str, ...]
    """The names of its last inputs."""

    def bind(self, model: torch.nn.Module, device: torch.device) -> Decoder:
        count, given = len(self.parameters), plain_parameters(model)
        inputs = self.graph.inputs[len(self.graph.inputs) - count :]
        weights = {tensor: given[name] for tensor, name in zip(inputs, self.parameters, strict=True)}
        return read_decoder(with_residents(self.graph, weights, device))


def plain_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: x for name, x in named if type(x) is torch.nn.Parameter and x.dtype in _FLOATS}


def trace_decoder(
    model: torch.nn.Module, examples: Mapping[str, torch.Tensor], shapes: list[str], half: torch.dtype | None
) -> Unbound:
    """The model takes a dict of tensors with the tokens first, and gives their logits."""
    captured = capture(prepare(model, (dict(examples),), None, None, shapes))
    if len(captured.paths) > 1 or captured.refusals:
        raise StrettoError("it does not do the same at all lengths")
    graph = captured.paths[0].graph
    if graph.writes or captured.changes_python or captured.kept or captured.tested:
        raise StrettoError("it keeps state outside its cache, or tests its weights in Python")
    named = plain_parameters(model)
    weights = list(dict.fromkeys(var for node in graph.walk() for var in node.inputs if var.name in named))
    for var in weights:
        var.data = None
    inputs = [*(var for var in graph.inputs if isinstance(var, Var)), *weights]
    with torch.no_grad(), without_autocast():
        graph = fuse(optimize(find_experts(replace(graph, inputs=tuple(inputs))), half, lambda node: False))
        lowered = lower(graph, Decomposer())
    for constant in lowered.borrowed:
        constant.own()
    tensors = {var: tensor for tensor, var in lowered.received.items()} | lowered.computed

    def tensor_of(var: Var) -> Tensor:
        return tensors.setdefault(var, Tensor(DType(str(var.dtype).removeprefix("torch.")), var.shape))

    def as_layer(node: Node) -> Layer:
        if node.op is not EXPERTS:
            raise StrettoError(f"it uses {node.op}, and {node.refusal}")
        x, up, down, up_bias, down_bias, choices, shares, *gate = node.args
        operands = [x, choices, shares, up, down, *filter(None, (up_bias, down_bias))]
        if any(var.data is not None for var in operands) or bool(up_bias) != bool(down_bias):
            raise StrettoError("its experts' weights are not plain parameters")
        return Layer(
            Mixture(tuple(gate)), tuple(map(tensor_of, operands)), (tensor_of(*node.outputs),), node.origin.name
        )

    layers = [step if isinstance(step, Layer) else as_layer(step) for step in lowered.steps]
    result = tensor_of(graph.outputs[0])
    whole = Graph(tuple(map(tensor_of, inputs)), needed_layers(layers, [result]), (result,))
    return Unbound(whole, tuple(var.name for var in weights))
