"""Finds a fused kernel that never writes one of its results (`LOST_COPY`).

Only the plan shows it. It lists each kernel's arguments as text, and holds the kernel's source.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from stretto.errors import BuildError
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor
from stretto.targets.tensorrt.quirks.fences import fence

_CALL = re.compile(rb"function=\{ name=\S+ fqn=(\S+) args=\{([^}]*)\}[^\n]*? output_args=\{([^}]*)\}")
_SOURCE = re.compile(rb'extern "C" __global__ void (\w+)\(([^)]*)\)([^\0]*)')


def _matches(pattern: re.Pattern[bytes], start: bytes, plan: bytes) -> Iterator[re.Match[bytes]]:
    """As `finditer`, which would take seconds to pass over the weights."""
    place = -1
    while (place := plan.find(start, place + 1)) >= 0:
        if found := pattern.match(plan, place):
            yield found


def _unwritten(call: re.Match[bytes], source: re.Match[bytes]) -> set[bytes]:
    """The results for later kernels that this one never names. One that it updates in place is an argument twice."""
    arguments, parameters = call[2].split(), re.findall(rb"(\w+)\s*(?:,|$)", source[2])
    if len(arguments) != len(parameters):
        return set()
    words = set(re.findall(rb"\w+", source[3]))
    used = {argument for argument, name in zip(arguments, parameters, strict=True) if name in words}
    return {result for result in call[3].split() if result.startswith(b'"__myln_k_arg') and result not in used}


def loses_a_copy(plan: bytes) -> bool:
    calls = {call[1]: call for call in _matches(_CALL, b"function={ name=__myl_", plan)}
    sources = _matches(_SOURCE, b'extern "C" __global__ void ', plan)
    return any(b"move_" in x[3] and x[1] in calls and _unwritten(calls[x[1]], x) for x in sources)


def _with_inputs_copied(graph: Graph) -> Graph:
    """`graph`, reading copies of its inputs, whose layout TensorRT can choose and so need not change."""
    made: list[Layer] = []
    copies: dict[Tensor, Tensor] = {}
    for layer in graph.layers:
        for x in layer.inputs:
            if x in graph.inputs and x.rank > 1 and x not in copies:
                made += fence(x, layer.origin)
                copies[x] = made[-1].outputs[0]
        made.append(replace(layer, inputs=tuple(copies.get(x, x) for x in layer.inputs)))
    return replace(graph, layers=tuple(made))


def with_no_lost_copy(build: Callable[[Graph], bytes], graph: Graph) -> bytes:
    if not loses_a_copy(plan := build(graph)):
        return plan
    del plan
    try:
        if not loses_a_copy(plan := build(_with_inputs_copied(graph))):
            return plan
    except BuildError as error:
        raise BuildError(str(error)) from None  # Its layer is counted in the other graph.
    raise BuildError("it makes a kernel that leaves one of its results unwritten")
