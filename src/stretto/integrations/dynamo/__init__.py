"""`torch.compile(model, backend="stretto")`, which PyTorch finds by entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from stretto.integrations.dynamo.dispatch import Dispatcher


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Take one of Dynamo's graphs. It is compiled when first called, where errors reach the user unwrapped."""
    return Dispatcher(graph, examples, dict(options or {}), mode)
