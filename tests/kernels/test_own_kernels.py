"""A model's own Triton kernels. With no GPU, Triton's interpreter runs them."""

import contextlib
import copy
import io

import pytest
import torch
from torch import Tensor, nn

import stretto
from stretto.compiled import runner_of
from stretto.frontends.torch.launches.writes import written_parameters
from tests.harness import DEVICE, GPU, Fn, assert_same
from tests.kernels.graphs import is_one_graph, may_be_one_graph

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from tests.kernels.without_gpu import interpreted  # noqa: E402


@pytest.fixture(autouse=True)
def _kernels_run():
    with contextlib.nullcontext() if GPU else interpreted():
        yield


@triton.jit
def axpy(x, y, out, n, a, BLOCK: tl.constexpr = 8):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = a * tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n)
    tl.store(out + at, total.to(x.dtype.element_ty), mask=at < n)


@triton.jit
def centre_rows(x, out, strides, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * strides[0] + at * strides[1], mask=at < width, other=0.0)
    tl.store(out + tl.program_id(0) * width + at, row - tl.sum(row, 0) / width, mask=at < width)


@triton.jit
def swap(first, second, stride):
    at = tl.program_id(0) * stride
    a, b = tl.load(first + at), tl.load(second + at)
    tl.store(first + at, b)
    tl.store(second + at, a)


def each_once(call, quantiles):
    call()
    return [1.0] * len(quantiles)


CONFIGS = [triton.Config({"BLOCK": 4}, num_warps=1), triton.Config({"BLOCK": 16}, num_warps=2)]
tuned_axpy = triton.autotune(CONFIGS, key=["n"], do_bench=None if GPU else each_once)(axpy)
guessed_axpy = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"]) * 2})(axpy)


def launched(kernel, x, y, out=None, a=2.0):
    out, n = torch.empty_like(x) if out is None else out, x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n, a=a)
    return out


@torch.library.triton_op("own::axpy", mutates_args=())
def axpy_op(x: Tensor, y: Tensor) -> Tensor:
    return launched(torch.library.wrap_triton(tuned_axpy), x, y)


def by_rows(x):
    x = (x + 1).t()
    out = x.new_empty(x.shape)
    centre_rows[(x.shape[0],)](x, out, x.stride(), x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out * 2


def swapped(x):
    y = x * 2
    swap[(y.shape[0],)](y[:, 1:], y[:, 3:], y.stride(0))
    return y


def in_part(x):
    out = x.cos()
    axpy[(1,)](x, x, out, 3, 1 / x.shape[0])
    return out


MODELS = {
    "plain": lambda x: launched(axpy, x.sin(), x).cos(),
    "autotuned": lambda x: launched(tuned_axpy, x.sin(), x).cos(),
    "with a heuristic": lambda x: launched(guessed_axpy, x.sin(), x),
    "wrapped": lambda x: launched(torch.library.wrap_triton(tuned_axpy), x.sin(), x),
    "in an op": lambda x: axpy_op(x.sin(), x).cos(),
    "twice": lambda x: launched(axpy, launched(axpy, x, x), x, a=3),
    "on its input": lambda x: launched(axpy, x, x.sin(), out=x) + 1,
    "transposed": by_rows,
    "on views of one tensor": swapped,
    "on a part": in_part,
}


def assert_runs_alike(fast, model, x):
    theirs = x.clone()
    with torch.no_grad():
        assert_same((fast(x), x), (model(theirs), theirs))


@pytest.mark.parametrize("name", MODELS)
def test_a_kernel_is_right_at_each_size_and_may_be_recorded(name):
    model = Fn(MODELS[name])
    fast = stretto.compile(model, (torch.randn(3, 5, device=DEVICE),), shapes=["1..9,5"])
    for rows in (1, 9, 4):
        assert_runs_alike(fast, model, torch.randn(rows, 5, device=DEVICE))
    x = torch.empty(4, 5, device=DEVICE)
    for _ in range(8):
        assert_runs_alike(fast, model, x.normal_())
    assert len(runner_of(fast).program.variants) == 1
    assert may_be_one_graph(fast) and is_one_graph(fast) == GPU


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6))
        self.register_buffer("total", torch.zeros(6))

    def forward(self, x):
        launched(axpy, x, self.total, out=self.total)
        return launched(axpy, self.weight, self.total)


def test_a_kernel_reads_weights_and_updates_buffers():
    model, x = Accumulator().eval().to(DEVICE), torch.randn(6, device=DEVICE)
    fast = stretto.compile(model, (x,))
    assert list(runner_of(fast).program.state) == ["total"] and not model.total.any()
    for _ in range(6):
        assert_runs_alike(fast, model, x.normal_())
    fast.swap_weights(model := Accumulator().eval().to(DEVICE))
    assert_runs_alike(copy.copy(fast), model, x)


def test_a_bare_kernel_cannot_be_saved_and_one_in_an_op_can():
    x = torch.randn(3, 5, device=DEVICE)
    fast = stretto.compile(Fn(MODELS["plain"]), (x,))
    assert "kernel[lambda" in fast.report.fallbacks[0].source
    with pytest.raises(stretto.StrettoError, match="launches a Triton kernel.*triton_op"):
        fast.save(io.BytesIO())
    stretto.compile(model := Fn(MODELS["in an op"]), (x,)).save(file := io.BytesIO())
    assert_runs_alike(stretto.load(io.BytesIO(file.getvalue()), allow_ops="own.axpy"), model, x)


def test_a_hook_with_an_effect_runs_at_each_call():
    calls = []
    kernel = triton.autotune([triton.Config({"BLOCK": 8}, pre_hook=lambda args: calls.append(1))], key=[])(axpy)
    fast = stretto.compile(Fn(lambda x: launched(kernel, x, x) + 1), (x := torch.randn(5, device=DEVICE),))
    calls.clear()
    for _ in range(8):
        assert_same(fast(x), 3 * x + 1)
    assert len(calls) == 8 and not may_be_one_graph(fast)


def test_a_launch_as_dynamo_writes_it():
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

    places = {
        "kernel_idx": kernel_side_table.add_kernel(tuned_axpy),
        "constant_args_idx": kernel_side_table.add_constant_args({"a": 2.0}),
    }

    def forward(x):
        out, n = torch.empty_like(x), x.numel()
        grids, named = [((n + 3) // 4, 1, 1), ((n + 15) // 16, 1, 1)], {"x": x, "y": x.sin(), "out": out, "n": n}
        triton_kernel_wrapper_mutation(grid=grids, tma_descriptor_metadata={}, kwargs=named, **places)
        return out

    fast, x = stretto.compile(Fn(forward), shapes=["2..40"]), torch.randn(37, device=DEVICE)
    assert_same(fast(x), 2 * x + x.sin())


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The graph at")
@pytest.mark.parametrize("name", ["on views of one tensor", "autotuned", "in an op"])
def test_under_torch_compile(name):
    fast = torch.compile(MODELS[name], backend="stretto")
    for rows in (3, 7, 7):
        with torch.no_grad():
            assert_runs_alike(fast, MODELS[name], torch.randn(rows, 5, device=DEVICE))


@triton.jit
def _put(where, what):
    tl.store(pointer=where, value=tl.load(what))


@triton.jit
def _lookup(table):
    return tl.load(table)


@triton.jit
def _after(pointer):
    return pointer + 1


@triton.jit
def in_many_ways(read, index, helped, returned, counted, blocked, described, late, hidden, FUNCTION: tl.constexpr):
    _put(what=read, where=helped + _lookup(index))
    tl.store(_after(returned) + tl.load(index), 1)
    tl.atomic_add(counted, tl.load(read))
    block = tl.make_block_ptr(blocked, (8,), (1,), (0,), (8,), (0,))
    tl.store(tl.advance(block, (0,)), tl.zeros((8,), read.dtype.element_ty))
    tl.make_tensor_descriptor(described, [8], [1], [8]).store([0], tl.load(read + tl.arange(0, 8)))
    target = helped
    for _ in range(2):
        tl.store(target, 0)
        target = late
    FUNCTION(hidden)


def test_writes_are_found_in_the_source():
    written = written_parameters(in_many_ways.fn) - {"FUNCTION"}
    assert written == {"helped", "returned", "counted", "blocked", "described", "late", "hidden"}
