"""Which PyTorch ops a saved file may call."""

from collections.abc import Collection
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph.aten import IN_PLACE

ANY_OP = "*"
_TORCHVISION = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_ALLOWED = (
    "stretto",
    *(f"torchvision.{name}" for name in _TORCHVISION),
    "aten.copy_.default",
    *map(str, IN_PLACE.values()),
)

_PLAIN_TYPES = {"Tensor", "int", "float", "complex", "number", "bool", "Device", "Generator"}
# Text that only picks among fixed behaviours. Any other may be a file's name, as in `aten.from_file`.
_CHOICES = {
    *("UPLO", "activation", "approximate", "driver", "equation", "indexing", "interpolation", "mode", "norm"),
    *("ord", "p", "pad_mode", "padding", "padding_mode", "padding_side", "reduce", "reduction", "rounding_mode"),
    "side",
}


def _element(kind: Any) -> str:
    return _element(kind.getElementType()) if hasattr(kind, "getElementType") else str(kind)


def only_computes(op: compat.OpOverload) -> bool:
    """Whether `op` is PyTorch's own, and takes and gives nothing but tensors, numbers and choices."""
    schema = compat.schema(op)
    return (
        op.namespace in ("aten", "prims")
        and not schema.is_mutable
        and bool(schema.returns)
        and all(_element(result.type) in _PLAIN_TYPES for result in schema.returns)
        and all(
            _element(argument.type) in _PLAIN_TYPES or (_element(argument.type) == "str" and argument.name in _CHOICES)
            for argument in schema.arguments
        )
    )


def find_op(name: str, allowed: Collection[str]) -> compat.OpOverload:
    """The op called `name`, as in "aten.add.Tensor". `allowed` adds ops or namespaces to the allow-list."""
    namespace, packet, overload = name.split(".")
    if namespace == "stretto":
        import stretto.graph.experts  # noqa: PLC0415
        import stretto.targets.pytorch.library  # noqa: PLC0415
        import stretto.targets.pytorch.nms  # noqa: F401, PLC0415 (registering it is slow, and few files need it)
    op = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
    registered = isinstance(op, compat.OpOverload)
    named = ANY_OP in allowed or any(f"{name}.".startswith(f"{prefix}.") for prefix in (*_ALLOWED, *allowed))
    if not named and not (isinstance(op, compat.OpOverload) and only_computes(op)):
        if registered or namespace not in ("aten", "prims"):
            raise StrettoError(
                f"it calls {name!r}, which is not on the allow-list of ops. If you trust the file and the op, "
                f"pass `allow_ops=[{f'{namespace}.{packet}'!r}]`."
            )
        raise StrettoError(f"it calls {name!r}, which PyTorch {torch.__version__} lacks. Compile the model again.")
    if not isinstance(op, compat.OpOverload):
        raise StrettoError(f"it calls {name!r}, which is not registered. Import the package that defines it first.")
    return op
