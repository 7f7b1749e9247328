"""The model class for Triton's Python back end. It can be imported only inside that server.

Tensors pass through DLPack: beside NumPy 2, Triton 2.51 silently garbles those that pass as arrays.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as triton
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from stretto.compiled import load, runner_of
from stretto.errors import StrettoError
from stretto.program.ports import as_call, input_ports, leaves_from, named_outputs

Tensors = dict[str, torch.Tensor]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        allowed = config.get("parameters", {}).get("allow_ops", {}).get("string_value", "")
        device = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        file = Path(args["model_repository"], args["model_version"], "model.stretto")
        self._model = load(file, device=device, allow_ops=allowed.replace(",", " ").split())
        self._signature = runner_of(self._model).program.signature
        self._ports = input_ports(self._signature)
        self._batching = int(config.get("max_batch_size", 0)) > 0

    def execute(self, requests: list[Any]) -> list[Any]:
        """Requests that differ only in their first dimension run as one batch."""
        inputs = list(map(self._read, requests))
        groups: defaultdict[Any, list[int]] = defaultdict(list)
        for index, tensors in enumerate(inputs):
            groups[tuple(x.shape[1:] for x in tensors.values()) if self._batching else index].append(index)
        responses: dict[int, Any] = {}
        for group in groups.values():
            responses |= dict(zip(group, self._answer([inputs[index] for index in group]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _read(self, request: Any) -> Tensors:
        given = {port: triton.get_input_tensor_by_name(request, port.name).to_dlpack() for port in self._ports}
        return {port.name: from_dlpack(capsule).to(port.dtype, copy=True) for port, capsule in given.items()}

    def _answer(self, group: list[Tensors]) -> list[Any]:
        joined = group[0] if len(group) == 1 else {name: torch.cat([x[name] for x in group]) for name in group[0]}
        try:
            args, kwargs = as_call(self._signature, leaves_from(self._signature, joined))
            outputs = named_outputs(self._model(*args, **kwargs))
        except StrettoError as error:
            if len(group) > 1:  # One request's fault must not fail the others.
                return [response for tensors in group for response in self._answer([tensors])]
            return [triton.InferenceResponse(output_tensors=[], error=triton.TritonError(str(error)))]
        rows = [len(next(iter(tensors.values()))) for tensors in group] if len(group) > 1 else None
        parts = {name: x.split(rows) if rows else [x] for name, x in outputs.items()}
        return [
            triton.InferenceResponse([_tensor(name, part[i]) for name, part in parts.items()])
            for i in range(len(group))
        ]


def _tensor(name: str, x: torch.Tensor) -> Any:
    x = x.to(torch.float32 if x.dtype == torch.bfloat16 else x.dtype, copy=True, memory_format=torch.contiguous_format)
    return triton.Tensor.from_dlpack(name, to_dlpack(torch.atleast_1d(x)))
