import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import DTYPES, FLOATS, TF32, check, sample

BY_FLOAT = pytest.mark.parametrize("dtype", FLOATS, ids=str)


class Each(nn.ModuleList):
    """Every layer on the same input, batched and not."""

    def forward(self, x):
        return [layer(x) for layer in self], self[0](x[0])


def spatial_calls(rank, dtype, dynamic):
    sizes = [(2, 8, 7, 9), (1, 6, 6, 7), (3, 11, 10, 12)][: 3 if dynamic else 1]
    shapes = [",".join(["1..3", "4", *["6..11", "6..10", "7..12"][:rank]])] if dynamic else None
    return [sample(size[0], 4, *size[1 : rank + 1], dtype=dtype) for size in sizes], shapes


GEOMETRIES = pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, False), *((dtype, True) for dtype in FLOATS)], ids=str
)


@BY_FLOAT
def test_linear_and_matmul(dtype):
    def model(x, w, b):
        return (
            (F.linear(x, w, b), F.linear(x, w), F.linear(x[0, 0], w, b), F.linear(x, w[0])),
            (x @ w.T, x @ x.mT, x[0, 0] @ w.T, x @ w[0], w[0] @ w[1], torch.addmm(b, x[0], w.T, beta=0.5, alpha=2)),
        )

    calls = [(sample(n, 3, 5, dtype=dtype), sample(4, 5, dtype=dtype), sample(4, dtype=dtype)) for n in (2, 1, 6)]
    check(model, *calls, shapes=["1..6,3,5"], float32=TF32)


def test_integer_matmul_is_exact():
    check(
        lambda a, b: (a @ b, F.linear(a, b.T)),
        (sample(3, 4, dtype=torch.int64) * (2**30 + 1), sample(4, 2, dtype=torch.int64)),
    )


@GEOMETRIES
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(rank, dtype, dynamic):
    conv = getattr(nn, f"Conv{rank}d")
    layers = [
        conv(4, 6, 3),
        conv(4, 6, (3, 2, 1)[:rank], stride=(2, 1, 3)[:rank], padding=(1, 0, 2)[:rank], bias=False),
        conv(4, 8, 3, dilation=2, groups=2, padding=1),
        conv(4, 4, 2, groups=4, padding="same"),
        conv(4, 2, 3, padding=1, padding_mode="reflect"),
        conv(4, 2, 2, padding="valid"),
    ]
    calls, shapes = spatial_calls(rank, dtype, dynamic)
    check(Each(layers).to(dtype).eval(), *calls, shapes=shapes, float32=TF32)


@GEOMETRIES
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(rank, dtype, dynamic):
    conv = getattr(nn, f"ConvTranspose{rank}d")
    layers = [
        conv(4, 2, 3, 2, padding=1, output_padding=1),
        conv(4, 2, 2, (3, 2, 1)[:rank], output_padding=(2, 0, 0)[:rank], groups=2),
        conv(4, 3, 3, 2, padding=2, output_padding=1, dilation=2),
        conv(4, 4, 2, dilation=3, output_padding=2, bias=False),
    ]
    calls, shapes = spatial_calls(rank, dtype, dynamic)
    check(Each(layers).to(dtype).eval(), *calls, shapes=shapes, float32=TF32)


@pytest.mark.oldest
def test_convolution_weights_may_be_inputs():
    def model(x, w, b):
        return (
            F.conv2d(x, w, b, padding=1),
            F.conv_transpose2d(x, w, b, stride=2),
            F.conv1d(x[0].mT.transpose(0, 1), w[..., 0]),
        )

    check(model, (sample(2, 4, 5, 5), sample(4, 4, 3, 3), sample(4)), float32=TF32)


def with_statistics(norm):
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        if tensor is not None:
            tensor.data.uniform_(0.5, 2)
    return norm


@GEOMETRIES
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_batch_norm(rank, dtype, dynamic):
    norm, conv = getattr(nn, f"BatchNorm{rank}d"), getattr(nn, f"Conv{rank}d")
    layers = [
        nn.Identity(),
        with_statistics(norm(4)),
        with_statistics(norm(4, eps=0.1, affine=False)),
        with_statistics(norm(4, track_running_stats=False)),
        nn.Sequential(conv(4, 6, 3), with_statistics(norm(6))),
        nn.Sequential(conv(4, 4, 1, groups=2, bias=False), with_statistics(norm(4, affine=False))),
    ]
    calls, shapes = spatial_calls(rank, dtype, dynamic)
    check(Each(layers).to(dtype).eval(), *calls, shapes=shapes, float32=TF32)


@GEOMETRIES
@pytest.mark.parametrize("rank", [2, 3])
def test_pooling(rank, dtype, dynamic):
    most, mean = getattr(nn, f"MaxPool{rank}d"), getattr(nn, f"AdaptiveAvgPool{rank}d")
    layers = [
        most(3, 2, 1),
        most((3, 2, 1)[:rank]),
        most(2, 1, dilation=(3, 2, 1)[:rank]),
        most(3, 2, ceil_mode=True),
        mean(1),
        mean((4, 1, 3)[:rank]),
        mean((3, None, 5)[:rank]),
        mean(13),
    ]
    calls, shapes = spatial_calls(rank, dtype, dynamic)
    # All negative, so that padding would win if it counted.
    fast = check(Each(layers).eval(), *(-1 - x.abs() for x in calls), shapes=shapes)
    assert len(fast.report.engines) == 1


def test_max_pool_drops_a_window_that_starts_in_the_padding():
    calls = [sample(1, 2, 8, width) for width in (7, 6, 9)]
    check(lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), *calls, shapes=["1,2,8,6..9"])


def test_max_pool_of_integers():
    check(lambda x: F.max_pool2d(x * 2**30 - 1, 3, 2, 1), sample(1, 2, 7, 6, dtype=torch.int64))


@BY_FLOAT
def test_mean(dtype):
    def model(x):
        whole = x.mean(), x.mean(dim=None, keepdim=True), x.mean(dim=[]), x.mean(dtype=torch.float32)
        return whole, x.mean(-2), x.mean((-1, 0), keepdim=True), x[0, 0, 0].mean(0), x[:, :0].mean(1)

    check(model, *(sample(b, 3, n, dtype=dtype) + 1 for b, n in [(2, 5), (1, 1), (4, 8)]), shapes=["1..4,3,1..8"])


def test_reductions_and_norms_of_halves_do_not_overflow():
    def model(x):
        return x.mean(), F.layer_norm(x, (4096,)), F.rms_norm(x, (4096,)), F.group_norm(x[None], 1), x.softmax(1)

    check(model, (sample(2, 4096) * 9000 + 9000).half())


def test_views_cat_and_expand_in_every_dtype():
    def model(*tensors):
        return [
            (
                (x.view(-1), x.view(x.shape[0], 2, -1), x.reshape(3, -1), x.T.flatten(), x[:, None, :1].squeeze(1)),
                (torch.cat([x, x[:, :2]], -1), torch.cat([x, x.new_zeros(0), x]), torch.cat([x, tensors[3]], 1)),
                (x[:, None].expand(-1, x.shape[0], -1), x[:, :1].expand(2, -1, 4), x[0, 0].expand(x.shape[0])),
                (x[1:], x[-1], x[:, ::4], x[:, -5:-1], x.split([1, 5], 1), torch.stack([x, x], 1), x.repeat(2, 1)),
            )
            for x in tensors
        ]

    calls = [tuple(sample(n, 6, dtype=dtype) for dtype in DTYPES) for n in (3, 1, 5)]
    check(model, *calls, shapes=["n=1..5,6"] * len(DTYPES))


@BY_FLOAT
def test_activations(dtype):
    def model(x):
        elu = torch.ops.aten.elu.default
        return (
            (x.relu(), F.leaky_relu(x), F.leaky_relu(x, -2.5), F.hardtanh(x), F.hardtanh(x, -0.3, 2), F.relu6(x * 4)),
            (F.elu(x), elu(x, 0.7, 1.9), elu(x, 0.7, 1.9, 0.4), F.selu(x), F.celu(x, 2.5), x.sigmoid(), x.tanh()),
            (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.hardswish(x), F.hardsigmoid(x)),
        )

    edges = torch.tensor([0.0, 1e-5, -1e-5, 30.0, -30.0, 1000.0, -1000.0, math.nan]).to(dtype)
    check(model, sample(40, dtype=dtype) * 2, edges, sample(1, dtype=dtype), shapes=["1..40"])


def test_activations_of_integers():
    check(
        lambda x: (x.relu(), F.hardtanh(x, -2, 3), x.sigmoid(), x.tanh(), (x * 2**40 + 1).relu()), torch.arange(-5, 6)
    )


def test_embedding_and_indexing():
    def model(table, ids):
        rows = torch.arange(ids.shape[0])[:, None]
        return (
            F.embedding(ids, table),
            table[ids - 7],
            table[:, ids[0] % 4],
            ids[rows, rows.T % 3],
            table.gather(0, ids),
        )

    check(model, *((sample(7, 4), torch.randint(0, 7, (n, 3))) for n in (2, 1, 5)), shapes={"ids": "1..5,3"})
