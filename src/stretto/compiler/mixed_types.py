"""Refuses a model whose examples have the wrong float type for its weights. Tracing lets most such calls pass."""

from collections.abc import Iterable
from typing import Any

import torch

from stretto.errors import StrettoError, summarize
from stretto.graph import sizes
from stretto.graph.aten import Node, Var, map_leaves, run_op
from stretto.program.signature import Signature, dtype_name

_CPU = torch.device("cpu")
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "dot", "einsum", "tensordot"}
"""Ops that mix no two float types on any device. Others may mix float32 and half types only on a GPU."""


def check_float_types(signature: Signature, nodes: Iterable[Node]) -> None:
    tried = set()
    for node in nodes:
        dtypes = tuple(var.dtype for var in node.inputs if var.dtype.is_floating_point)
        if len(set(dtypes)) < 2 or getattr(node.op, "namespace", "") != "aten" or node.random:
            continue
        key = node.op, dtypes
        if key in tried or not (torch.float64 in dtypes or str(node.op).split(".")[1] in _PRODUCTS):
            continue
        tried.add(key)
        if (error := _failure(node, None)) and not _failure(node, torch.float32):
            names = " and ".join(dict.fromkeys(map(dtype_name, dtypes)))
            raise StrettoError(
                f"The model cannot run on ({'; '.join(map(str, signature.inputs))}): {node.op} gets both {names} "
                f"({node.origin.source or summarize(error)}). Give the examples the dtype of the model's weights, "
                "as with `.float()`; NumPy makes float64 by default."
            )


def _failure(node: Node, floats: torch.dtype | None) -> Exception | None:
    """What PyTorch raises for the op on zeros, with all `floats` of one type if that is given."""

    def zeros(leaf: Any) -> Any:
        if not isinstance(leaf, Var):
            return sizes.evaluate(leaf, point)
        dtype = floats if floats and leaf.dtype.is_floating_point else leaf.dtype
        return torch.zeros(sizes.evaluate_shape(leaf.shape, point), dtype=dtype, device=_CPU)

    symbols = sizes.symbols([node.args, [var.shape for var in node.inputs]])
    point = {symbol.name: min(max(symbol.low, 2), symbol.high) for symbol in symbols}
    try:
        run_op(node.op, map_leaves(zeros, node.args), _CPU)
    except Exception as error:
        return error
    return None
