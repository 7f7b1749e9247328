"""Buckets: which are chosen, that padding changes no answer, and what they share."""

import io
import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto.compiled import runner_of
from stretto.graph.sizes import Symbol, exact_quotient
from stretto.runtime import bucketing, refinement
from stretto.runtime.ladder import contains
from stretto.runtime.table import BucketTable
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.layers import control, sampling
from stretto.targets.tensorrt.layers.graph import Op
from stretto.targets.tensorrt.padding import padded
from stretto.targets.tensorrt.padding.padder import RULES, Padder
from tests.harness import DEVICE, GPU, TF32, Fn, assert_same, check, sample
from tests.spoiling import spoiled_padding


class Attention(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)
        self.causal = causal

    def forward(self, x, mask=None):
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mask = None if mask is None else mask[:, None, None]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def wide():
    """Heavy enough at its largest size to be worth several buckets."""
    return nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64)).eval().requires_grad_(False)


def table_of(fast):
    (table,) = runner_of(fast).tables.values()
    return table


def layers_in(table, ranges):
    return [type(layer.op) for layer in padded(table.step.graph, ranges, table.padding.sizes).layers]


def test_every_kind_of_layer_has_a_rule():
    kinds = {cls for module in (layers, control, sampling) for cls in vars(module).values() if isinstance(cls, type)}
    assert {cls for cls in kinds if issubclass(cls, Op)} - set(RULES) == {Op, layers.Window, layers.Constant}


def test_a_size_divides_another_as_it_is_spelled():
    b, n = Symbol("b", 1, 4, 1), Symbol("n", 1, 9, 1)
    assert exact_quotient(12 * b * (n + 1), n + 1) == 12 * b
    assert [exact_quotient(b * n + 1, n), exact_quotient(6 * n, 4), exact_quotient(n, n + 1)] == [None] * 3


ALONG_PADDED_AXES = {
    "reductions": lambda x: (x.sum(1), x.mean((0, 1)), x.amax(1), x.amin(0), x.prod(1), x.var(1, correction=0)),
    "scans and orders": lambda x: (x.cumsum(1), x.sort(1).values, x.argmax(1), x.softmax(1), x.flatten().median()),
    "from the end": lambda x: (x.flip(1), x.roll(2, 1), x[:, -1], x[-1, -2:], torch.cat([x, x * 2, x[:, :1]], 1)),
    "edges": lambda x: [F.pad(x.mT, (1, 2), mode) for mode in ("constant", "replicate", "reflect", "circular")],
    "sizes as numbers": lambda x: x / x.shape[1] + math.floor(x.shape[1] * 0.7) + x.numel(),
    "merged axes": lambda x: (x.flatten(0, 1).cumsum(0), x.mT.reshape(-1)[1::2], x.reshape(x.shape[1], -1) + 1),
    "normalization": lambda x: (F.group_norm(x.mT, 2), F.instance_norm(x.mT)),
    "windows": lambda x: (F.max_pool1d(x.mT, 3, 2, 1), F.avg_pool1d(x.mT, 3, 1, 1), F.adaptive_avg_pool1d(x.mT, 2)),
    "indices": lambda x: (x.gather(1, x.argsort(1)), x.scatter(1, x.argsort(1), x), x[:, x[0, :, 0].argsort()]),
}


@pytest.mark.parametrize("kind", ALONG_PADDED_AXES)
def test_padding_changes_no_answer(kind):
    calls = [sample(b, n, 4) for b, n in [(2, 7), (1, 3), (3, 12), (5, 4), (5, 20)]]
    fast = check(ALONG_PADDED_AXES[kind], *calls, shapes=["b=1..5,n=3..20,4"], buckets=True, float32=1e-4)
    assert fast.report.buckets and not fast.report.unpadded


def test_spoiled_padding_shows_a_rule_that_lacks_its_mask(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # A build process would not see the changed rule.
    fast, x = stretto.compile(Fn(lambda x: x.sum(0)), shapes=["1..9,2"]), sample(3, 2)
    monkeypatch.setattr(Padder, "masked", lambda padder, x, indices, value: x)
    with spoiled_padding(fast):
        assert fast(x).isnan().all()


@pytest.mark.parametrize(("causal", "masked"), [(False, False), (False, True), (True, False)])
def test_attention_is_masked_before_its_projections_and_in_its_bias(causal, masked):
    calls = [
        (sample(b, n, 64, dtype=torch.half), torch.rand(b, n) > 0.3)[: 1 + masked] for b, n in [(2, 9), (1, 2), (3, 40)]
    ]
    fast = check(Attention(causal).half().eval(), *calls, shapes=["b=1..4,n=2..48,64", "b,n"][: 1 + masked])
    table = table_of(fast)
    graph = padded(table.step.graph, (("b", 1, 4), ("n", 2, 48)), table.padding.sizes)
    makers = {layer.outputs[0]: layer for layer in graph.layers}
    (scores,) = (layer for layer in graph.layers if isinstance(layer.op, layers.WideMatMul))
    keys = makers[scores.inputs[1]]
    while isinstance(keys.op, layers.Reshape | layers.Transpose | layers.Slice):
        keys = makers[keys.inputs[0]]
    assert isinstance(keys.op, layers.MatMul)
    selected = [layer.outputs[0].shape[-2:] for layer in graph.layers if isinstance(layer.op, layers.Select)]
    assert (48, 48) not in selected


@pytest.mark.oldest
def test_attention_with_heads_of_an_odd_size_gets_its_buckets():
    calls = [tuple(sample(3, b, 8, n, 15, dtype=torch.half)) for b, n in [(2, 40), (4, 144), (1, 9)]]
    shapes = ["b=1..4,8,n=9..144,15", "b,8,n,15", "b,8,n,15"]
    fast = check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *calls, shapes=shapes, buckets=True)
    assert fast.report.buckets and not fast.report.notes


def test_a_padded_batch_and_an_exact_size_need_no_mask():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1)).eval()
    table = table_of(stretto.compile(model, shapes=["b=1..8,3,h=8..32,16"], buckets=False))
    assert layers_in(table, (("b", 1, 8), ("h", 8, 32))).count(layers.Select) == 2
    assert layers.Select not in layers_in(table, (("b", 1, 8), ("h", 20, 20)))


def test_the_report_names_what_keeps_a_size_from_being_padded():
    def model(image, grid):
        return F.grid_sample(image, grid, align_corners=False).sum(1)

    calls = [(sample(1, 2, h, 5), sample(1, n, 3, 2)) for h, n in [(4, 3), (6, 1), (5, 9)]]
    fast = check(model, *calls, shapes=["1,2,h=4..6,5", "1,n=1..9,3,2"], buckets=True, float32=1e-4)
    (unpadded,) = fast.report.unpadded
    assert (unpadded.symbol, unpadded.layer) == ("h", "GridSample")
    assert "test_buckets.py" in unpadded.source and "F.grid_sample" in unpadded.source
    assert sorted(bucket.sizes for bucket in fast.report.buckets) == [f"h={h}, n=1..9" for h in (4, 5, 6)]
    assert "GridSample" in str(fast.report)


def biased_attention(x):
    q, k, v = x.half().unflatten(1, (3, 4))[..., 1:].unbind(1)
    kept = x[:, :1, :, 0] > -1
    scores = (q @ k.mT / 4 + x[:, :4, :, :1].half()).float()
    scores = scores + torch.where(kept[..., None] | kept[:, :, None], 0.0, -1e4)
    return scores.softmax(-1).half() @ v


def one_group(x):
    return F.group_norm(x.half(), 1) * 2


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("model", "shape", "sizes"),
    [(biased_attention, "4,12,4..64,17", (4, 12, 9, 17)), (one_group, "4,512,2..4,2..4", (4, 512, 3, 2))],
)
def test_a_bucket_that_fails_is_built_again_with_fewer_fusions(model, shape, sizes):
    fast = check(model, sample(*sizes), shapes=[shape], buckets=True)
    assert table_of(fast).is_complete() and not fast.report.notes


def test_ops_left_to_pytorch_see_true_sizes():
    def model(x):
        return (torch.fft.rfft(x * 2, dim=0).abs() + 1).mean(0), x[x > 0].softmax(0)

    calls = (sample(n, 3) for n in (5, 2, 30))
    fast = check(model, *calls, shapes=["2..30,3"], fallback=True, in_pytorch="aten.fft_rfft", buckets=True)
    assert {bucket.engine for bucket in fast.report.buckets} == set(range(len(fast.report.engines)))


def test_the_ladder_is_as_fine_as_the_work_deserves():
    def ladder(model, most):
        chooser = table_of(stretto.compile(model, shapes=[f"n=1..{most},64"], buckets=False)).ladder
        return chooser.choose(chooser.expected_calls(), [], 24, bucketing.MIN_GAIN, math.inf)

    assert ladder(nn.Tanh().eval(), 64) == [(("n", 1, 64),)]
    fine = ladder(wide(), 50_000)
    assert 4 < len(fine) <= 24
    assert all(any(contains(ranges, {"n": n}) for ranges in fine) for n in (1, 777, 50_000))


def test_each_path_gets_buckets_for_its_own_sizes():
    def model(x):
        return x.cumsum(0) if x.shape[0] < 6 else x.flip(0)

    fast = check(model, *(sample(n, 2) for n in (3, 1, 5, 6, 20)), shapes=["n=1..20,2"], buckets=True)
    assert sorted(bucket.sizes for bucket in fast.report.buckets) == ["n=1..5", "n=6..20"]


def test_buckets_are_built_by_default_only_on_a_gpu():
    counts = [
        len(stretto.compile(nn.Tanh().eval(), shapes=["1..9,2"], **options).report.buckets)
        for options in ({}, {"buckets": True}, {"buckets": False}, {"specialize": False})
    ]
    assert counts == [GPU, 1, 0, 0]
    with pytest.raises(stretto.StrettoError, match="`buckets` is 8"):
        stretto.compile(nn.Tanh().eval(), shapes=["1..9,2"], buckets=8)
    with pytest.raises(stretto.StrettoError, match="forbids them"):
        stretto.compile(nn.Tanh().eval(), shapes=["1..9,2"], buckets=True, specialize=False)


@pytest.mark.parametrize("buckets", [True, False])
def test_the_torch_compile_back_end_pads_too(buckets, monkeypatch):
    found, find = [], BucketTable.find
    monkeypatch.setattr(BucketTable, "find", lambda table, point: found.append(find(table, point)) or found[-1])
    torch.compiler.reset()
    fast = torch.compile(lambda x: x.softmax(0), backend="stretto", dynamic=True, options={"buckets": buckets})
    for x in (sample(5, 3).to(DEVICE), sample(7, 3).to(DEVICE)):
        assert_same(fast(x), x.softmax(0))
    assert {entry is not None for entry in found} == {buckets}


@pytest.mark.oldest
def test_buckets_share_the_weights_and_are_saved_and_cached(monkeypatch):
    monkeypatch.setattr(bucketing, "MAX_FIRST", 8)
    model = nn.Sequential(nn.Linear(64, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 64)).eval().requires_grad_(False)
    options = {"shapes": ["n=1..256,64"], "buckets": True, "specialize": [{"n": 1}, {"n": 8}]}
    fast = stretto.compile(model, **options)
    assert len(fast.report.buckets) > 3
    fast.save(file := io.BytesIO())
    assert file.tell() < 2.4 * sum(weight.nbytes for weight in model.parameters())
    monkeypatch.setattr(processes, "_Worker", None)
    monkeypatch.setattr(processes, "_take", None)
    for again in (stretto.load(file, cache=False), stretto.compile(model, **options)):
        assert again.report.buckets == fast.report.buckets
        assert_same(
            [again(x) for x in (torch.ones(8, 64), torch.ones(99, 64))],
            [model(torch.ones(n, 64)) for n in (8, 99)],
            TF32,
        )


def test_the_buckets_stay_within_the_memory_budget(monkeypatch):
    monkeypatch.setattr(bucketing, "budget", lambda site: 4.5 * bucketing.BYTES_A_CONTEXT)
    assert len(stretto.compile(wide(), shapes=["1..50000,64"], buckets=True).report.buckets) == 2


@pytest.mark.gpu
def test_a_model_saved_without_buckets_gets_them_when_it_is_loaded(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        stretto.compile(model := wide(), shapes=["n=1..64,64"], specialize=[{"n": 2}]).save(file := io.BytesIO())
    fast = stretto.load(file)
    assert {"n=2", "n=1..64"} <= {bucket.sizes for bucket in fast.report.buckets}
    assert all(bucket.kernels for bucket in table_of(fast).buckets)
    assert_same([fast(torch.ones(n, 64)) for n in (2, 50)], [model(torch.ones(n, 64)) for n in (2, 50)], TF32)


@pytest.mark.gpu
def test_a_dynamic_engine_is_tried_when_it_is_loaded():
    ours, other = (stretto.compile(wide(), shapes=["n=1..64,64"], buckets=False, cache=False) for _ in range(2))
    ours.save(right := io.BytesIO())
    stretto.load(right, cache=False)
    table_of(ours).step = replace(table_of(ours).step, plan=table_of(other).step.plan)
    ours.save(wrong := io.BytesIO())
    with pytest.warns(stretto.StrettoWarning, match="gives wrong results.*Building the engines again"):
        mended = stretto.load(wrong, cache=False)
    assert_same(mended(x := sample(7, 64)), stretto.load(right)(x), TF32)


@pytest.mark.gpu
def test_a_file_without_layers_keeps_its_buckets():
    (compiled := stretto.compile(model := wide(), shapes=["n=1..64,64"])).save(file := io.BytesIO(), portable=False)
    fast, x = stretto.load(file), sample(7, 64)
    assert fast.report.buckets == compiled.report.buckets != ()
    assert_same(fast(x), model(x), TF32)


def convolutional():
    blocks = [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64), nn.Conv2d(64, 512, 1)]
    return nn.Sequential(nn.Unflatten(1, (4, 4, 4)), nn.Upsample(32), nn.Conv2d(4, 64, 1), *blocks, nn.AvgPool2d(30))


def attending():
    return nn.Sequential(nn.Linear(64, 64 * 64), nn.Unflatten(1, (64, 64)), Attention(), wide())


@pytest.mark.gpu
@pytest.mark.parametrize(("make", "precision"), [(wide, None), (convolutional, "fp16"), (attending, "fp16")])
def test_calls_earn_a_bucket_where_they_fall_while_the_application_synchronises(make, precision, monkeypatch):
    monkeypatch.setattr(bucketing, "MAX_FIRST", 1)
    monkeypatch.setattr(refinement, "CALLS_A_ROUND", 10)
    model = make().to(DEVICE).eval().requires_grad_(False)
    fast, x = stretto.compile(model, shapes=["n=1..512,64"], precision=precision), torch.empty(23, 64, device=DEVICE)
    refiner, tolerance = runner_of(fast).refiner, 2e-2 if precision else TF32
    calls = itertools.count()
    while not refiner.added:
        assert_same(fast(x.normal_()), model(x), tolerance)
        while refiner.is_working:
            torch.cuda.synchronize()
        assert next(calls) < 100
    assert "n=23" in [bucket.sizes for bucket in fast.report.buckets]
    assert_same([fast(x), fast(x[:5])], [model(x), model(x[:5])], tolerance)


def _later(x):
    return torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)


def _places(x):
    return torch.arange(len(x), device=x.device)


MASKS = {
    "upper": _later,
    "lower": lambda x: ~_later(x).T.tril(),
    "banded": lambda x: _later(x) ^ _later(x).triu(3) | torch.eye(len(x), dtype=torch.bool, device=x.device),
    "chosen": lambda x: torch.where(_places(x)[:, None] % 2 == 0, _later(x), _later(x).T),
    "padded": lambda x: F.pad(_later(x)[1:], (0, 0, 1, 0), value=True),
    "joined": lambda x: torch.cat([_later(x)[:, :1], _later(x)[:, 1:].flip(0)], 1),
    "reduced": lambda x: _later(x).any(0) == _later(x).all(1, keepdim=True),
    "indexed": lambda x: _later(x)[_places(x) // 2].roll(1, 1),
    "counted": lambda x: _later(x).cumsum(1) > _later(x).long().argmax(0),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_only_sizes_decide_builds_as_a_constant(name):
    def model(x):
        return (x @ x.T).masked_fill(MASKS[name](x), -9.0).softmax(-1) @ x

    fast = check(model, sample(7, 4), sample(2, 4), sample(20, 4), shapes=["2..20,4"], buckets=True, float32=TF32)
    assert fast.report.buckets
