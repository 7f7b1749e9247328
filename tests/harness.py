"""Compiles a function to real engines and compares it with eager PyTorch.

With a GPU the engines run; without one, the reference evaluator runs their layers.
"""

import contextlib
import copy

import torch
from torch.utils import _pytree as pytree

import stretto
from tests.spoiling import is_dynamic, left_out, spoiled_padding

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]

# Relative and absolute: a few roundings of each type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# On a GPU, float32 products round their operands to 10 bits.
TF32 = 4e-3 if GPU else TOLERANCE[torch.float32]


class Fn(torch.nn.Module):
    """A module whose forward is the given function."""

    def __init__(self, function):
        super().__init__()
        self.forward = function
        self.eval()


def sample(*shape, dtype=torch.float32):
    """Random elements of both signs, where the dtype has them."""
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) > 0.5
    return torch.randint(-9 * dtype.is_signed, 10, shape).to(dtype)


def assert_same(actual, expected, float32=None):
    """Same structure, types and shapes; integers equal, floats within their dtype's tolerance."""
    (got, got_tree), (want, want_tree) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert got_tree == want_tree
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        assert type(a) is type(b) or (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor))
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        real = b.dtype.to_real()
        tolerance = float32 if float32 and real == torch.float32 else TOLERANCE.get(real, 1e-9 * real.is_floating_point)
        torch.testing.assert_close(
            a.cpu(), b.cpu(), rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m, i=index: f"leaf {i}: {m}"
        )


def check(model, *calls, kwargs=None, float32=None, **options):
    """Compile on the first call's arguments, with no fallback unless asked, and compare on all.

    A call is a tuple of arguments, or one tensor. Eager runs on the CPU, on its own copies, and
    the arguments are compared afterwards too. `float32` widens that type's tolerance, as to `TF32`.
    A dynamic model must also be right when its calls are padded with NaN and wild indices.
    """
    model = model if isinstance(model, torch.nn.Module) else Fn(model)
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    fast = stretto.compile(model, calls[0], kwargs, **{"fallback": False, **options})
    twins = [] if GPU or not is_dynamic(fast) else [copy.copy(fast)]  # On a GPU, `fast` itself has buckets.
    for call in calls:
        theirs = copy.deepcopy((call, kwargs or {}))
        with torch.no_grad():
            expected = model(*theirs[0], **theirs[1])
        for compiled in (fast, *twins):
            ours = pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), (call, kwargs or {}))
            with spoiled_padding(compiled) if GPU or compiled is not fast else contextlib.nullcontext():
                assert_same(compiled(*ours[0], **ours[1]), expected, float32)
            assert_same(ours, theirs, float32)
    assert not left_out(fast), left_out(fast)
    return fast
