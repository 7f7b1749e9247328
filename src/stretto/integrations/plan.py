"""A model that is one engine, as that engine's plan and a description of its tensors."""

from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.conditions import in_words
from stretto.program.ports import dims, input_ports, output_names, ranges
from stretto.program.signature import dtype_name
from stretto.program.steps import Program
from stretto.program.tree import LEAF
from stretto.runtime.store import current_gpu
from stretto.targets.interface import Slot
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.build.network import input_name, output_name
from stretto.targets.tensorrt.layers.graph import Tensor
from stretto.targets.tensorrt.step import EngineStep


def obstacle(program: Program) -> str | None:
    """Why one plan cannot stand for the model, if it cannot."""
    variant = program.variants[0]
    if program.report.fallbacks:
        ops = ", ".join(dict.fromkeys(fallback.op for fallback in program.report.fallbacks))
        return f"PyTorch runs some of its ops ({ops})"
    if len(program.variants) > 1:
        return "it has different engines for different sizes"
    if program.state or variant.writes or variant.tree.kind == "effects":
        return "it updates its buffers or inputs in place"
    if len(variant.steps) != 1 or not isinstance(variant.steps[0], EngineStep):
        return "not all of it is in one engine"
    dtypes = [getattr(leaf, "dtype", None) for leaf in (*program.signature.inputs, *variant.outputs)]
    if any(dtype and dtype.is_complex for dtype in dtypes):
        return "it takes or returns complex numbers"
    if any(isinstance(leaf, Slot) and leaf.index not in variant.steps[0].outputs for leaf in variant.outputs):
        return "it returns an input as it is"
    return None


def only_engine(program: Program) -> EngineStep:
    if reason := obstacle(program):
        raise StrettoError(f"The model is more than one plan: {reason}. Serve the saved file itself, or use --triton.")
    step = program.variants[0].steps[0]
    assert isinstance(step, EngineStep)
    return step


def _tensor(name: str, tensor: Tensor) -> dict[str, Any]:
    formulas = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return {"name": name, "dtype": str(tensor.dtype), "shape": dims(tensor.shape), "sizes": formulas}


def describe(program: Program) -> dict[str, Any]:
    """What a program that loads the plan must know. `dtype` is the plan's, `model_dtype` the model's."""
    step, variant = only_engine(program), program.variants[0]
    ports = {port.index: port for port in input_ports(program.signature)}
    inputs = []
    for index, (slot, tensor) in enumerate(zip(step.inputs, step.graph.inputs, strict=True)):
        # With no argument, it is an empty tensor whose first dimension tells the engine a size.
        port = None if slot is None else ports[slot]
        meaning = {"argument": port and port.name, "model_dtype": port and dtype_name(port.dtype)}
        inputs.append(_tensor(input_name(index), tensor) | meaning | ranges(tensor.shape))
    outputs, others = [], {}
    for name, leaf in zip(output_names(variant.tree), variant.outputs, strict=True):
        if isinstance(leaf, Slot):
            index = step.outputs.index(leaf.index)
            meaning = {"result": name, "model_dtype": dtype_name(leaf.dtype)}
            outputs.append(_tensor(output_name(index), step.graph.outputs[index]) | meaning)
        else:
            others[name] = str(leaf)
    return {
        "tensorrt": program.report.tensorrt,
        "model_inputs": program.report.inputs,
        "valid_where": None if sizes.known(variant.condition) else in_words(variant.condition),
        "inputs": inputs,
        "outputs": outputs,
        "other_results": others,
    }


def _own_names(program: Program, description: dict[str, Any]) -> dict[str, str]:
    """By the plan's usual name. A name from a model's file keeps its slashes and colons."""
    signature, tree = program.signature, program.variants[0].tree
    exact = {("argument", port.name): signature.inputs[port.index].name for port in input_ports(signature)}
    exact = {port: name for port, name in exact.items() if name in signature.arguments}
    if tree.kind == "mapping" and all(child.kind == LEAF.kind for child in tree.children):
        exact |= {("result", name): str(key) for name, key in zip(output_names(tree), tree.keys, strict=True)}
    names: dict[str, str] = {}
    for role, side in (("argument", "inputs"), ("result", "outputs")):
        for tensor in description[side]:
            name = exact.get((role, tensor[role]), tensor[role]) or tensor["name"]
            while name in names.values():  # A plan has one set of names for its inputs and outputs.
                name += "_"
            names.setdefault(tensor["name"], name)
    return names


def with_own_names(program: Program) -> tuple[bytes, dict[str, Any]]:
    """A plan whose tensors are named as in the model, and its description. No plan can be renamed, so it is built."""
    step, description = only_engine(program), describe(program)
    if step.left_out:
        raise StrettoError(
            "The plan must be built again to name its tensors, and this file holds no layers. "
            "Save the model without `portable=False`, or keep the usual names."
        )
    names, tensorrt = _own_names(program, description), library.choose(torch.cuda.is_available())
    for tensor in (*description["inputs"], *description["outputs"]):
        tensor["name"] = names[tensor["name"]]
    built = processes.build(step.graph, tensorrt, current_gpu(), names)
    return built, description | {"tensorrt": library.load(tensorrt).name}
