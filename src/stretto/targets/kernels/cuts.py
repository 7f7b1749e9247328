"""Finds what is left to TensorRT around a part of a layer graph that Stretto's own kernels take."""

from collections.abc import Callable, Collection, Iterable, Sequence

from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, needed_layers


def can_be_cut(graph: Graph) -> bool:
    is_plain = len({*graph.inputs, *graph.outputs}) == len(graph.inputs) + len(graph.outputs)
    return is_plain and not graph.has_control_flow


def downstream(graph: Graph, tensors: Iterable[Tensor]) -> set[Tensor]:
    found = set(tensors)
    for layer in graph.layers:
        if not found.isdisjoint(layer.inputs):
            found.update(layer.outputs)
    return found


def left_over(
    graph: Graph, inside: Collection[Tensor], is_written: Callable[[Tensor], bool]
) -> tuple[set[Tensor], list[Layer]]:
    """The layers from the tensors that the kernels can write to the outputs, and first, all that those read."""
    wanted, after = set(graph.outputs), []
    for layer in reversed(graph.layers):
        if any(x in wanted and x in inside and not is_written(x) for x in layer.outputs):
            after.append(layer)
            wanted.update(layer.inputs)
    return wanted, after


def _part(graph: Graph, given: Iterable[Tensor], outputs: Sequence[Tensor]) -> Graph:
    """The layers that make `outputs` from those of the `given` tensors that they need."""
    known = dict.fromkeys(given)
    kept = needed_layers([layer for layer in graph.layers if not all(x in known for x in layer.outputs)], outputs)
    read = {tensor for layer in kept for tensor in layer.inputs} - {x for layer in kept for x in layer.outputs}
    return Graph(tuple(tensor for tensor in known if tensor in read), kept, tuple(outputs))


def around(
    graph: Graph, inside: set[Tensor], read: Collection[Tensor], wanted: Collection[Tensor], written: Sequence[Tensor]
) -> tuple[Graph, Graph]:
    """The graphs before and after the kernels. Either may have no layers."""
    live = downstream(graph, graph.inputs) - inside
    before = [x for layer in graph.layers for x in layer.outputs if x in read or (x in wanted and x in live)]
    ready = [*graph.inputs, *before, *written]
    return _part(graph, graph.inputs, before), _part(graph, ready, [x for x in graph.outputs if x not in ready])
