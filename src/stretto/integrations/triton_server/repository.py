"""Writes a model repository for Triton Inference Server.

Triton's TensorRT back end loads only plans of classic TensorRT. Every other model goes to its Python
back end, which runs the saved file through Stretto.
"""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stretto.archive.atomic import replacing, unfinished_in
from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Symbol
from stretto.integrations import plan
from stretto.program.ports import Port, dims, input_ports
from stretto.program.signature import dtype_name
from stretto.program.steps import Program
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build.network import input_name, output_name

_TYPES = {
    torch.bool: "BOOL", torch.uint8: "UINT8", torch.int8: "INT8", torch.int16: "INT16", torch.int32: "INT32",
    torch.int64: "INT64", torch.float16: "FP16", torch.bfloat16: "BF16", torch.float32: "FP32", torch.float64: "FP64",
}  # fmt: skip

_MODEL_PY = '''"""Runs the compiled model beside this file. Triton's Python needs Stretto installed."""

from stretto.serving.triton_model import TritonPythonModel  # noqa: F401
'''


def is_native(program: Program) -> bool:
    """Whether Triton can run the plan with no check, cast, size or reshape that only Stretto would supply."""
    if program.tensorrt != library.CLASSIC or plan.obstacle(program):
        return False
    described = plan.describe(program)
    ports = (*described["inputs"], *described["outputs"])
    exact = all(port["dtype"] == port["model_dtype"] and port["shape"] and 0 not in port["shape"] for port in ports)
    steps = [sizes.linear(size) for spec in program.signature.inputs for size in spec.shape]
    return exact and not described["valid_where"] and all(form is None or form[1] == 1 for form in steps)


def _max_batch(ports: Sequence[Port]) -> int:
    batch = ports[0].shape[0] if ports[0].shape else None
    for port in ports:
        leads = isinstance(batch, Symbol) and batch.low <= 1 and port.shape[:1] == (batch,)
        if not leads or any(symbol == batch for symbol in sizes.symbols(port.shape[1:])):
            raise StrettoError(
                f"Triton cannot batch '{port.name}': every input and output must begin with one size that goes "
                "down to 1, as with `batch=1..8`, and have it nowhere else. Compile so, or leave --batching out."
            )
    return int(sizes.bounds(ports[0].shape[0])[1])


def _entry(side: str, port: Port, batching: bool) -> str:
    if port.dtype not in _TYPES:
        raise StrettoError(f"Triton has no {dtype_name(port.dtype)}, which '{port.name}' is. Convert it in the model.")
    # Triton takes neither a size of 0 nor a rank of 0, and an empty `reshape` only beside a batch.
    shape = [size or -1 for size in dims(port.shape[batching:])]
    reshape = "  reshape { shape: [] }\n" if batching and not shape else ""
    return (
        f'{side} {{\n  name: "{port.name}"\n  data_type: TYPE_{_TYPES[port.dtype]}\n  dims: {shape or [1]}\n{reshape}}}'
    )


def _config(name: str, backend: str, inputs: Sequence[Port], outputs: Sequence[Port], batching: bool) -> str:
    lines = [f'name: "{name}"', f'backend: "{backend}"']
    lines.append(f"max_batch_size: {_max_batch([*inputs, *outputs]) if batching else 0}")
    lines += [_entry("input", port, batching) for port in inputs]
    lines += [_entry("output", port, batching) for port in outputs]
    lines += ["dynamic_batching {}"] * batching + ["instance_group { kind: KIND_GPU }"]
    return "\n".join(lines) + "\n"


def _plan_ports(program: Program) -> tuple[list[Port], list[Port]]:
    graph = plan.only_engine(program).graph
    return (
        [Port(input_name(i), getattr(torch, t.dtype), t.shape, i) for i, t in enumerate(graph.inputs)],
        [Port(output_name(i), getattr(torch, t.dtype), t.shape, i) for i, t in enumerate(graph.outputs)],
    )


def _for_numpy(ports: Sequence[Port]) -> list[Port]:
    return [replace(port, dtype=torch.float32) if port.dtype == torch.bfloat16 else port for port in ports]


def write(
    repository: Path,
    name: str,
    file: Path,
    program: Program,
    outputs: Sequence[Port],
    batching: bool,
    allow_ops: Sequence[str],
) -> dict[str, Any]:
    """Add the model to a repository, as the version after any that are there. Returns what was written."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise StrettoError(f"Triton cannot call a model '{name}'. Give a --name of letters, digits, '_', '.' and '-'.")
    native = is_native(program)
    backend = "tensorrt" if native else "python"
    ports = _plan_ports(program) if native else (_for_numpy(input_ports(program.signature)), _for_numpy(outputs))
    config, folder = _config(name, backend, *ports, batching), repository / name
    if allow_ops:
        config += f'parameters {{ key: "allow_ops" value {{ string_value: {json.dumps(" ".join(allow_ops))} }} }}\n'
    config_file = folder / "config.pbtxt"
    if config_file.exists() and config_file.read_bytes() != config.encode():
        raise StrettoError(
            f"'{config_file}' exists and differs from this model's config. Move it away, or give another --name."
        )
    folder.mkdir(parents=True, exist_ok=True)
    version = 1 + max((int(path.name) for path in folder.iterdir() if path.name.isdecimal()), default=0)
    # A server may be polling the repository, so the version appears whole.
    (staged := unfinished_in(folder)).mkdir()
    try:
        if native:
            (staged / "model.plan").write_bytes(plan.only_engine(program).plan)
        else:
            shutil.copyfile(file, staged / "model.stretto")
            (staged / "model.py").write_text(_MODEL_PY)
        with replacing(config_file) as written:
            written.write(config.encode())
        staged.rename(folder / str(version))
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    names = [[port.name for port in side] for side in ports]
    return {"folder": str(folder), "version": version, "backend": backend, "inputs": names[0], "outputs": names[1]}
