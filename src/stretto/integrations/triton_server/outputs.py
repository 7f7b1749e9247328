"""The types and shapes of a compiled model's outputs, worked out without running it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Var
from stretto.integrations import plan
from stretto.program.ports import Port, output_names
from stretto.program.steps import Program
from stretto.targets.interface import Slot

_NUMBERS: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_VARIES = sizes.Symbol("varies", 0, 2**31 - 1, 1)


def output_ports(program: Program, graphs: Sequence[AtenGraph]) -> list[Port]:
    """`graphs` is the model's trace, if the file holds it. Sizes that differ between paths are dynamic."""
    if graphs:
        paths = [graph.outputs for graph in graphs]
    elif not plan.obstacle(program):
        step = plan.only_engine(program)
        shapes = {slot: tensor.shape for slot, tensor in zip(step.outputs, step.graph.outputs, strict=True)}
        leaves = program.variants[0].outputs
        paths = [tuple(Var(x.dtype, shapes[x.index]) if isinstance(x, Slot) else x for x in leaves)]
    else:
        raise StrettoError("The file does not hold the shapes of its outputs. Compile it again with `portable=True`.")
    found: dict[str, Port] = {}
    for variant, outputs in zip(program.variants, paths, strict=True):
        ports = {}
        for index, (name, leaf) in enumerate(zip(output_names(variant.tree), outputs, strict=False)):
            if isinstance(leaf, Var):
                ports[name] = Port(name, leaf.dtype, leaf.shape, index)
            elif isinstance(leaf, int | float | sizes.Expr):
                ports[name] = Port(name, _NUMBERS[sizes.kind_of(leaf)], (), index)
        kinds = [
            [(port.name, port.dtype, len(port.shape)) for port in side.values()] for side in (found or ports, ports)
        ]
        if kinds[0] != kinds[1]:
            raise StrettoError(
                "The model's outputs differ in kind from size to size, and Triton's cannot. Narrow its ranges."
            )
        for name, port in ports.items():
            pairs = zip(found.get(name, port).shape, port.shape, strict=True)
            found[name] = replace(port, shape=tuple(a if a == b else _VARIES for a, b in pairs))
    return list(found.values())
