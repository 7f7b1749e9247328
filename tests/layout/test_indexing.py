import math

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto.extend import converts
from stretto.targets.tensorrt.converters import scatter
from tests.harness import Fn, check, sample

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def test_reads_by_index():
    def f(x, i):
        column = i[:, None]
        return (
            x[i], x[:, i], x[i, :, i], x[:, column, i], x[column, i, -1], x.take(i * 3),
            x.take_along_dim(i.abs().view(1, -1, 1), 1), x.take_along_dim(i.abs()), x.gather(2, i.abs().view(1, 1, -1)),
        )  # fmt: skip

    calls = [(sample(b, 4, 5), torch.randint(-2, 2, (n,))) for b, n in [(4, 3), (3, 1), (6, 7)]]
    check(f, *calls, shapes=["3..6,4,5", "1..7"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_index_put_forms(dtype):
    def f(x, i, v):
        put, column = torch.ops.aten.index_put, i[:, None]
        return (
            put(x, [None, i], v), put(x, [None, None, i - 5], v[0, 0]), put(x, [None, column, i], v[:, 0]),
            put(x.transpose(0, 1), [i, None, i], v[:, :1]), put(x, [None, i // 2], v, True),
            put(x, [None, column // 2, i * 0], v[None, None, None, :, 0][0], True),
        )  # fmt: skip

    def make(b, n):
        return sample(b, 4, 5, dtype=dtype), torch.randperm(4)[:n], sample(n, 5, dtype=dtype)

    check(f, make(3, 2), make(1, 1), make(4, 4), shapes=["1..4,4,5", "n=1..4", "n,5"])


def test_writes_by_mask_need_no_data_dependent_size():
    def f(x, mask, source):
        a, b, c = x.clone(), x.clone(), x.clone()
        a[mask] = 1.5
        b[mask[..., 0]] = source[:5]
        c[:, mask[0]] = x[:, 0, :1]
        return a, b, c, x.index_put((mask,), source[0], True), x.masked_scatter(mask[:, :1], source)

    masks = [sample(3, 4, 5, dtype=torch.bool), torch.ones(1, 4, 5).bool(), torch.zeros(4, 4, 5).bool()]
    check(f, *[(sample(*m.shape), m, sample(80)) for m in masks], shapes=["b=1..4,4,5", "b,4,5", "80"])


def test_a_mask_deals_out_one_row_for_each_that_is_set():
    masks = [torch.tensor(bits).bool() for bits in ([0, 1, 1, 0, 1], [1, 0, 0, 0, 0], [1] * 5)]
    calls = [(sample(5, 3), mask, sample(int(mask.sum()), 3)) for mask in masks]
    check(lambda x, mask, rows: x.index_put((mask,), rows), *calls, shapes=["5,3", "5", "1..5,3"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("most", [9, 3000], ids=["compared", "sorted"])
def test_colliding_writes_all_count(dtype, most):
    def f(x, i, v):
        reductions = REDUCTIONS if most < 100 else ["prod", "mean", "amax"]
        return (
            x.scatter_add(1, i, v), x.index_add(1, i[0], v, alpha=2),
            [x.scatter_reduce(1, i, v, how, include_self=n % 2 == 0) for n, how in enumerate(reductions)],
        )  # fmt: skip

    def make(n):
        return sample(2, 900, dtype=dtype), torch.randint(0, n // 2 + 1, (2, n)) % 900, sample(2, n, dtype=dtype)

    check(f, make(7), make(1), make(most), shapes=["2,900", f"2,n=1..{most}", "2,n"])


def test_accumulating_keeps_nan_in_its_place_and_int64_exact():
    def f(x, i, v, big):
        return [x.scatter_reduce(0, i, v, how) for how in REDUCTIONS], x.long().index_add(0, i, big)

    values = torch.tensor([1.0, math.nan, 1 + 2**-20, math.inf, 2.0])
    check(f, (torch.ones(5), torch.tensor([0, 0, 1, 2, 2]), values, torch.arange(5) + 2**55))


def test_scatter_with_an_index_smaller_than_its_operands():
    def f(x, i, v):
        unique = torch.arange(2, device=x.device).view(2, 1, 1).expand(2, 3, 2)
        return (
            x.scatter(0, unique, v), x.scatter(-1, i, 2.5), x.scatter(1, i, 2.0, reduce="multiply"),
            [x.scatter_reduce(2, i, v, how, include_self=own) for how in REDUCTIONS for own in (True, False)],
            x.scatter_add(0, i[:0], v), x[0, 0, 0].scatter_add(0, i[0, 0, 0] * 0, v[0, 0, 0]),
        )  # fmt: skip

    check(f, (sample(4, 4, 5), torch.randint(0, 3, (2, 3, 4)), sample(3, 4, 4)))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_index_copy_fill_reduce_and_put():
    def f(x, i, v):
        return (
            x.index_copy(1, i, v), x.index_fill(1, i - 5, -2), x.index_fill(-1, i[0], v[0, 0]),
            x.index_reduce(1, i // 2, v, "amin", include_self=False), x.index_reduce(1, i // 2, v, "mean"),
            x.put(i - 3, v[0]), x.put(i // 2, v[0], accumulate=True),
        )  # fmt: skip

    calls = [(sample(b, 5), torch.randperm(5)[:n], sample(b, n)) for b, n in [(3, 2), (2, 1), (4, 5)]]
    check(f, *calls, shapes=["b=2..4,5", "n=1..5", "b,n"])


@pytest.mark.parametrize("shapes", [None, ["2..5,3..9"]])
def test_writes_to_slices_rows_and_diagonals(shapes):
    def f(x):
        y = x.clone()
        y[:, 1:-1] += 1
        y[:, ::2] *= 2
        y[-1] = x[0]
        y[:, -2:] = 7
        y[1:, 1::3] = x[:-1, :1]
        return y, [x.diagonal_scatter(-x.diagonal(k, *dims), k, *dims) for k in (0, 1, -1) for dims in ((0, 1), (1, 0))]

    check(f, sample(4, 6), *([sample(2, 3), sample(5, 9), sample(5, 3)] if shapes else []), shapes=shapes)


@pytest.mark.parametrize("most", [12, 9000], ids=["compared", "scanned"])
def test_embedding_bag(most):
    def f(table, i, offsets, weights):
        return (
            [F.embedding_bag(i, table, offsets, mode=mode, padding_idx=-2) for mode in ("mean", "max")],
            F.embedding_bag(i, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(i[:4].view(2, 2), table),
        )

    def make(n, bags):
        offsets = torch.randint(0, n + 1, (bags,)).sort().values
        return sample(6, 8), torch.randint(0, 6, (n,)), offsets - offsets[0], sample(n)

    shapes = ["6,8", f"n=4..{most}", "1..200", "n"]
    check(f, make(9, 4), make(4, 1), make(most, 200), shapes=shapes)


def test_a_mask_beside_other_indices_falls_back_with_the_reason():
    model = Fn(lambda x, mask, i: x.index_put((mask, i), x[0, 0]))
    call = sample(3, 4), torch.tensor([True, False, True]), torch.tensor([1, 3])
    (fallback,) = check(model, call, fallback=True).report.fallbacks
    assert "mask" in fallback.reason
    with pytest.raises(stretto.StrettoError, match="mask"):
        stretto.compile(model, call, fallback=False)


def test_embeddings_with_a_limit_on_their_norm():
    def f(table, i):
        return F.embedding(i, table, max_norm=1.5), F.embedding_bag(i, table, max_norm=1.0, norm_type=1.0)

    check(f, (sample(6, 4), torch.tensor([[0, 2, 2], [5, 0, 1]])))


def test_histograms():
    check(lambda x: (x.histc(7), x.histc(4, -1, 1), (x * 0).histc(3)), sample(40), sample(1), shapes=["1..40"])


def test_histograms_of_integers():
    """Only CUDA has that kernel, so the converter is tried on an op that counts in floats."""

    @torch.library.custom_op("stretto_test::histc", mutates_args=())
    def histc(x: torch.Tensor, bins: int, low: int, high: int) -> torch.Tensor:
        return x.float().histc(bins, low, high).to(x.dtype)

    histc.register_fake(lambda x, bins, low, high: x.new_empty(bins))
    converts(histc)(scatter.histc)
    calls = sample(40, dtype=torch.int32), sample(2, dtype=torch.int32)
    check(lambda x: (histc(x, 8, 0, 7), histc(x, 5, -3, 6), histc(x, 4, 0, 0)), *calls, shapes=["2..40"])


def test_adding_bools():
    def f(x, i):
        return [x.index_add(0, i, ~x, alpha=alpha) for alpha in (False, True)]

    check(f, (sample(5, 5, dtype=torch.bool), torch.tensor([0, 0, 3, 4, 3])))


@pytest.mark.filterwarnings("ignore:indexing with dtype")
def test_a_uint8_index_is_a_mask():
    mask = torch.tensor([0, 0, 1, 1], dtype=torch.uint8)
    check(lambda x, mask: x.index_put((mask,), x[0]), (sample(4, 3), mask), fallback=True)


def test_more_writes_than_places():
    calls = [(sample(3, 2), torch.randint(0, 2, (n,))) for n in (7, 1, 9)]
    check(lambda x, i: x.index_fill(0, i, 5), *calls, shapes=["3,2", "1..9"])
