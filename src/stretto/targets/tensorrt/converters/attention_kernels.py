"""The kernels behind `scaled_dot_product_attention`, which a decomposed graph names directly."""

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.targets.tensorrt.builder.value import Value
from stretto.targets.tensorrt.converters.attention import attention
from stretto.targets.tensorrt.converters.registry import aten, converts

Results = list[Value | None]


def _results(
    q: Value, k: Value, v: Value, mask: Value | None, dropout_p: float, causal: bool, scale: float | None,
    out: tuple[Var, ...],
) -> Results:  # fmt: skip
    """Only the backward pass reads the results after the first."""
    return [attention(q, k, v, mask, dropout_p, causal, scale), *[None] * (len(out) - 1)]


@converts(aten._scaled_dot_product_flash_attention.default)
def flash(
    q: Value, k: Value, v: Value, dropout_p: float, causal: bool, debug: bool, scale: float | None,
    *, out: tuple[Var, ...],
) -> Results:  # fmt: skip
    if causal and not sizes.known(sizes.apply("eq", q.shape[-2], k.shape[-2])):
        raise Unsupported("this kernel aligns a causal mask its own way; call `scaled_dot_product_attention`")
    return _results(q, k, v, None, dropout_p, causal, scale, out)


@converts(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_for_cpu(
    q: Value, k: Value, v: Value, dropout_p: float, causal: bool, mask: Value | None, scale: float | None,
    *, out: tuple[Var, ...],
) -> Results:  # fmt: skip
    return _results(q, k, v, mask, dropout_p, causal, scale, out)


@converts(aten._scaled_dot_product_efficient_attention.default)
def efficient(
    q: Value, k: Value, v: Value, bias: Value | None, keep_sums: bool, dropout_p: float, causal: bool,
    scale: float | None, *, out: tuple[Var, ...],
) -> Results:  # fmt: skip
    return _results(q, k, v, bias, dropout_p, causal, scale, out)


@converts(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(
    q: Value, k: Value, v: Value, bias: Value | None, keep_sums: bool, dropout_p: float, causal: bool,
    debug: bool, scale: float | None, *, out: tuple[Var, ...],
) -> Results:  # fmt: skip
    return _results(q, k, v, bias, dropout_p, causal, scale, out)
