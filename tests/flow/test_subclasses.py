"""Weights that are tensor subclasses, and quantised weights, which must stay small."""

import gc
import io
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import stretto
from benchmarks.timing import gpu_mebibytes
from stretto.compiled import runner_of
from stretto.errors import StrettoError
from stretto.integrations.dynamo import backend
from stretto.targets.tensorrt import layers
from tests.harness import DEVICE, TF32, Fn, assert_same, check, sample

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """int8 steps with a scale for each row, and a gain that is a plain number. It knows only ATen's base ops."""

    def __new__(cls, steps, scales, gain=1.0):
        form = {"strides": steps.stride(), "dtype": scales.dtype, "device": steps.device}
        return torch.Tensor._make_wrapper_subclass(cls, steps.shape, **form)

    def __init__(self, steps, scales, gain=1.0):
        self.steps, self.scales, self.gain = steps, scales, gain

    def __repr__(self):
        return f"Scaled{list(self.shape)}"

    def __tensor_flatten__(self):
        return ["steps", "scales"], self.gain

    @classmethod
    def __tensor_unflatten__(cls, parts, gain, shape, strides):
        return cls(parts["steps"], parts["scales"], gain)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (aten.detach.default, aten.t.default, aten.clone.default):
            return cls(op(args[0].steps), op(args[0].scales), args[0].gain)
        if op not in (aten.mm.default, aten.addmm.default, aten.embedding.default):
            raise NotImplementedError(f"Scaled has no {op}")
        return op(*pytree.tree_map_only(cls, lambda w: w.steps.to(w.dtype) * w.scales * w.gain, args), **(kwargs or {}))


def scaled(rows, columns, gain=1.0):
    steps = torch.randint(-127, 128, (rows, columns), dtype=torch.int8)
    return Scaled(steps, (torch.rand(rows, 1) + 0.5) / 1000, gain)


def by_hand(gain=1.0):
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    model[0].weight = nn.Parameter(scaled(64, 128, gain), requires_grad=False)
    return model.requires_grad_(False)


def with_torchao(kind, width=128, device="cpu"):
    ao = pytest.importorskip("torchao.quantization")
    half = kind in ("packed int4", "tiled int4")
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).eval().requires_grad_(False)
    model = model.to(device, torch.bfloat16 if half else torch.float32)
    if kind == "packed int4":
        config = pytest.importorskip("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig(32)
    elif kind == "tiled int4":
        config = ao.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d")
    elif kind == "int4":
        config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    else:
        configs = {"int8": ao.Int8WeightOnlyConfig, "dynamic int8": ao.Int8DynamicActivationInt8WeightConfig}
        config = configs.get(kind, ao.Float8WeightOnlyConfig)()
    ao.quantize_(model, config)
    return model


def constant_bytes(fast):
    steps = [step for variant in runner_of(fast).program.variants for step in variant.steps if hasattr(step, "graph")]
    return sum(x.op.data.size for step in steps for x in step.graph.layers if isinstance(x.op, layers.Constant))


def file_of(fast):
    fast.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "bits"), [("int8", 8), ("dynamic int8", 8), ("fp8", 8), ("int4", 4), ("packed int4", 4)]
)
def test_torchaos_weights_are_right_and_keep_their_size(kind, bits):
    model = with_torchao(kind, 1024)
    calls = [sample(n, 3, 1024, dtype=model[0].bias.dtype) for n in (2, 1, 4)]
    # One activation that is rounded the other way moves a result by a whole step.
    fast = check(
        model, *calls, shapes=["1..4,3,1024"], float32=2e-3 + TF32 if "dynamic" in kind else TF32, buckets=False
    )
    quantised = 2 * 1024 * 1024 * bits // 8
    assert quantised <= constant_bytes(fast) < quantised + 600_000
    # It holds the weights in the layers and in the plan. In a half type, those alone would take 8 MiB.
    assert len(file_of(fast)) < 2 * quantised + 2_000_000


def test_the_gpus_int4_product_needs_no_variant_for_a_batch_of_one():
    packed, factors = torch.zeros(16, 1, 32, 4, dtype=torch.int32), torch.ones(4, 128, 2, dtype=torch.bfloat16)

    def model(x, packed, factors):
        return aten._weight_int4pack_mm(x, packed, 32, factors) * 2

    inputs = torch.ones(3, 128, dtype=torch.bfloat16), packed, factors
    fast = stretto.compile(Fn(model), inputs, shapes={"x": "1..4,128"})
    assert len(runner_of(fast).program.variants) == 1


@pytest.mark.gpu
def test_torchaos_int4_for_the_gpu_runs_in_one_engine():
    model, x = with_torchao("tiled int4", 1024, "cuda"), sample(3, 1024, dtype=torch.bfloat16).cuda()
    fast = stretto.compile(model, (x,), shapes=["1..4,1024"], fallback=False)
    assert_same(fast(x), model(x))
    assert constant_bytes(fast) < 1_700_000


@pytest.mark.gpu
@pytest.mark.parametrize("buckets", [False, True])
def test_int8_weights_take_less_of_the_gpu_than_half_ones(buckets):
    def taken(stored):
        weights = [sample(4096, 4096, dtype=stored) for _ in range(16)]

        def model(x):
            for weight in weights:
                x = F.linear(x, weight.half() / 512)
            return x

        x = sample(2, 4096, dtype=torch.float16)
        file = file_of(stretto.compile(Fn(model), (x,), shapes=["1..2,4096"], buckets=buckets))
        gc.collect()
        torch.cuda.empty_cache()
        before = gpu_mebibytes()
        fast = stretto.load(io.BytesIO(file))
        fast(x.cuda())
        return gpu_mebibytes() - before

    assert taken(torch.int8) < taken(torch.float16) - 100  # The weights differ by 256 MiB.


def test_a_saved_model_loads_and_swaps_where_there_is_no_torchao(tmp_path):
    model, other, x = with_torchao("int4"), with_torchao("int4"), sample(3, 128)
    stretto.compile(model, (x,), shapes=["1..4,128"], buckets=False).save(tmp_path / "model.stretto")
    inside = "qdata", "scale", "zero_point"
    parts = {f"{i}.weight.{part}": getattr(other[i].weight, part) for i in (0, 2) for part in inside}
    safetensors.torch.save_file(parts | {f"{i}.bias": other[i].bias for i in (0, 2)}, tmp_path / "new.safetensors")
    torch.save(x, tmp_path / "x.pt")
    script = f"""
import os, sys
sys.modules["torchao"] = None
import stretto, torch
os.chdir({str(tmp_path)!r})
fast, x = stretto.load("model.stretto"), torch.load("x.pt")
before = fast(x)
fast.swap_weights("new.safetensors")
torch.save([before, fast(x)], "results.pt")
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)
    assert_same(torch.load(tmp_path / "results.pt"), [model(x), other(x)], TF32)


@pytest.mark.oldest
def test_a_subclass_of_ones_own_compiles_saves_swaps_and_verifies():
    model, other, x = by_hand(), by_hand(), sample(3, 128)
    weight = model[0].weight
    fast = check(model, x, sample(1, 128), shapes=["1..4,128"], float32=TF32)
    assert model[0].weight is weight and list(model.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert constant_bytes(fast) < 64 * 128 * 2
    fast = stretto.load(io.BytesIO(file_of(fast)))
    assert stretto.verify(fast, model).ok
    fast.swap_weights(other.state_dict())
    assert_same(fast(x), other(x), TF32)
    with pytest.raises(StrettoError, match="'0.weight' is a Scaled with 2.0, but .* with a Scaled with 1.0"):
        fast.swap_weights(by_hand(gain=2.0))
    with pytest.raises(StrettoError, match="'0.weight' is a plain tensor, .* Quantise the new weights"):
        fast.swap_weights(other.state_dict() | {"0.weight": sample(64, 128)})


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 128), nn.Linear(128, 64, bias=False)
        self.table.weight = self.head.weight = nn.Parameter(scaled(64, 128), requires_grad=False)
        self.register_buffer("last", scaled(16, 64))

    def forward(self, ids):
        return F.linear(self.head(self.table(ids)), self.last)


def test_subclasses_may_be_tied_and_may_be_buffers():
    model, ids = Tied().eval(), torch.randint(64, (2, 5))
    fast = check(model, ids, ids[:1, :1], shapes=["1..2,1..8"], float32=TF32)
    assert constant_bytes(fast) < 64 * 128 * 2
    fast.swap_weights(other := Tied().eval())
    assert_same(fast(ids), other(ids), TF32)


@pytest.mark.parametrize("opened", [False, True])
def test_an_exported_program_may_hold_them(opened):
    model, x = with_torchao("int4"), sample(3, 128)
    program = torch.export.export(model, (x,))
    fast = stretto.compile(program.run_decompositions({}) if opened else program, fallback=False)
    assert_same(fast(x), model(x), TF32)
    assert constant_bytes(fast) < 2 * 128 * 128


def test_a_layer_that_is_left_to_pytorch_keeps_its_integers():
    fast = check(by_hand(), sample(3, 128), in_pytorch="0", fallback=True, float32=TF32)
    held = runner_of(fast).program.variants[0].constants.values()
    assert max(held, key=torch.numel).dtype == torch.int8


@pytest.mark.parametrize("kind", ["by hand", "int8", "dynamic int8", "int4"])
def test_the_back_end_compiles_them_and_sees_a_change(kind):
    torch.compiler.reset()
    model, x = by_hand() if kind == "by hand" else with_torchao(kind), sample(3, 128)
    # torchao scales a row's largest element to 127.5 steps. Were it negative, the scale's last bit would round it.
    x[:, 0] = 5
    fast = torch.compile(model, backend=backend, options={"fallback": False})
    with torch.no_grad():
        assert_same(fast(x), model(x), TF32)
        getattr(model[0].weight, model[0].weight.__tensor_flatten__()[0][1]).data.mul_(3)
        assert_same(fast(x), model(x), TF32)


class Sealed(torch.Tensor):
    def __new__(cls, held):
        made = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype)
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*pytree.tree_map_only(cls, lambda x: x.held, args), **(kwargs or {}))
        return cls(result) if op is aten.detach.default else result


def test_a_subclass_that_does_not_say_what_it_holds_is_refused_with_the_cure():
    model, x = nn.Linear(4, 2).eval(), sample(3, 4)
    model.weight = nn.Parameter(Sealed(sample(2, 4)), requires_grad=False)
    with pytest.raises(StrettoError, match="'weight' is a Sealed.*__tensor_flatten__"):
        stretto.compile(model, (x,))
    hidden = Sealed(sample(4, 2))
    with pytest.raises(StrettoError, match="Sealed.*__tensor_flatten__"):
        stretto.compile(Fn(lambda x: x @ hidden), (x,))
    torch.compiler.reset()
    with torch.no_grad():
        assert_same(torch.compile(model, backend=backend)(x), model(x))


def test_a_subclass_that_is_no_weight_is_refused():
    stray = scaled(4, 8)
    with pytest.raises(StrettoError, match="a Scaled, .* no parameter or buffer .*F.linear.*Register it"):
        stretto.compile(Fn(lambda x: F.linear(x, stray)), (sample(2, 8),))
    with pytest.raises(StrettoError, match="Input 'w' is a Scaled.*Pass a plain tensor"):
        stretto.compile(Fn(lambda x, w: F.linear(x, w)), (sample(2, 8), scaled(4, 8)))
    with pytest.raises(StrettoError, match="returns a Scaled"):
        stretto.compile(Fn(lambda x: Scaled(x.to(torch.int8), x[:, :1])), (sample(2, 8),))


class Marked(nn.Parameter):
    """It has memory of its own, as the parameters of many libraries do."""


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) * 2 if function is F.linear else result


def test_a_subclass_with_memory_of_its_own_is_a_plain_weight_unless_it_changes_an_op():
    model, x = nn.Linear(4, 2).eval(), sample(3, 4)
    model.weight = Marked(sample(2, 4))
    assert_same(stretto.load(io.BytesIO(file_of(stretto.compile(model, (x,)))))(x), model(x).detach(), TF32)
    model.weight = nn.Parameter(sample(2, 4).as_subclass(Doubling))
    with pytest.raises(StrettoError, match="something else when it is traced.*is F.linear"):
        stretto.compile(model, (x,))


NIBBLES, WORDS = torch.randint(256, (64, 64), dtype=torch.uint8), torch.randint(-(2**31), 2**31, (256, 16)).int()
STEPS, SCALES, CODES = sample(65, 127, dtype=torch.int8) * 14, sample(64, 4) / 50, sample(16)
BY_HAND = {
    "nibbles": (
        lambda x: F.linear(
            x, (torch.stack([NIBBLES & 15, NIBBLES >> 4], -1).flatten(1).float() - 8) * SCALES.repeat_interleave(32, 1)
        ),
        64 * 64,
    ),
    "a table of codes": (lambda x: x @ CODES[torch.cat([NIBBLES & 15, NIBBLES >> 4]).long()] / 9, 64 * 64),
    "words": (
        lambda x: F.linear(x, ((WORDS[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15).flatten(1) / 99),
        256 * 64,
    ),
    "two bits, of an odd size": (lambda x: F.linear(x[:, 1:], TERNARY * 0.1), 65 * 127 // 4),
    "PyTorch's kernel": (lambda x: aten._weight_int8pack_mm(x, WHOLE, SCALES[:, 0].contiguous()), 64 * 128),
    "a convolution": (lambda x: F.conv1d(x.view(-1, 16, 8), WHOLE.view(128, 16, 4) / 500), 64 * 128),
    "rows": (lambda x: WHOLE[x[:, :64].argmax(1)].float(), 64 * 128),
}  # fmt: skip
TERNARY, WHOLE = STEPS.sign(), sample(64, 128, dtype=torch.int8) * 14


@pytest.mark.parametrize("name", BY_HAND)
def test_weights_that_a_model_widens_itself_stay_small(name):
    model, size = BY_HAND[name]
    fast = check(model, sample(3, 128), sample(1, 128), shapes=["1..4,128"], float32=max(TF32, 1e-4))
    assert size <= constant_bytes(fast) < size + 2000


@pytest.mark.oldest
def test_tensorrt_does_not_fold_the_weight_or_its_scales():
    steps, scales = sample(1024, 1024, dtype=torch.int8).clamp(-8, 7), sample(1024, 16)
    fast = check(lambda x: F.linear(x, steps * scales.repeat_interleave(64, 1) / 99), sample(2, 1024), float32=TF32 * 5)
    assert fast.report.engines[0].plan_bytes < 1024 * 1024


@pytest.mark.parametrize("between", [lambda y: y, lambda y: y.relu()], ids=["next", "later"])
def test_in_fp16_a_product_with_unscaled_integers_does_not_overflow(between):
    steps, scales = torch.full((64, 128), 120, dtype=torch.int8), torch.rand(64) / 1e5
    fast = check(lambda x: between(x @ steps.t().float()) * scales, sample(3, 128) + 20, precision="fp16", float32=4e-3)
    (product,) = (x for x in runner_of(fast).program.variants[0].steps[0].graph.layers if x.op == layers.MatMul())
    assert (product.outputs[0].dtype == "float16") == (between(scales) is scales)


def test_an_integer_product_is_exact_past_what_float32_holds():
    from torch._higher_order_ops.out_dtype import out_dtype

    a, b = torch.randint(100, 128, (20, 2600), dtype=torch.int8), torch.randint(100, 128, (2600, 8), dtype=torch.int8)

    def model(a, b):
        short = a[:, :64].float(), b[:64].float()
        return torch._int_mm(a, b), *(out_dtype(aten.mm.default, torch.int32, *pair) for pair in ((a, b), short))

    fast = check(model, (a, b))
    assert fast(a.to(DEVICE), b.to(DEVICE))[0].min() > 2**24
