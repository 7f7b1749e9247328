"""FP8 and INT8, from calibration and from the model's own ops."""

import io

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized_decomposed ops.
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import stretto
from benchmarks.timing import relative_error
from stretto.targets.tensorrt import layers, library
from tests.core.test_rewrites import layers_of
from tests.harness import GPU, TF32, Fn, assert_same, check, sample

decomposed = torch.ops.quantized_decomposed
both_kinds = pytest.mark.parametrize("kind", ["fp8", "int8"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)
        self.mlp = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return self.mlp(self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


@both_kinds
def test_a_calibrated_model_is_close_at_every_size_and_survives_saving(kind):
    model, calls = Block().eval(), [sample(b, n, 128) for b, n in [(4, 32), (1, 8), (2, 9), (4, 64)] * 6]
    fast = stretto.compile(
        model, shapes=["b=1..4,n=8..64,128"], precision=kind, calibration=iter(calls), specialize=[{"b": 2, "n": 16}]
    )
    assert fast.report.notes == (f"4 of 4 linear layers run in {kind}",)
    assert fast.report.notes[0] in repr(fast.report)
    fast.save(file := io.BytesIO())
    loaded = stretto.load(file)
    for x in [sample(2, 16, 128), sample(1, 8, 128), sample(4, 64, 128)]:
        with torch.no_grad():
            assert 1e-3 < relative_error(fast(x), model(x)) < {"fp8": 0.08, "int8": 0.03}[kind]
        assert torch.equal(loaded(x), fast(x))
    with pytest.raises(stretto.StrettoError, match="none for these weights"):
        fast.swap_weights(model)


def test_int8_evens_out_loud_channels_and_leaves_what_it_would_harm():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.spiky = nn.Linear(128, 128), nn.Linear(128, 128, bias=False)
            self.loud.weight.data[:, :2] /= 200
            self.spiky.weight.data[:, 1] = -self.spiky.weight.data[:, 0]

        def forward(self, x):
            loud = torch.cat([x[:, :2] * 200, x[:, 2:]], 1)
            return self.loud(loud), self.spiky(torch.cat([x[:, :1] * 300, x[:, :1] * 300 + x[:, 1:2], x[:, 2:]], 1))

    model, x = Two().eval(), sample(64, 128)
    fast = stretto.compile(model, x, precision="int8", calibration=[sample(64, 128) for _ in range(20)])
    assert fast.report.notes == ("1 of 2 linear layers run in int8; in fp16: spiky",)
    with torch.no_grad():
        assert relative_error(fast(x)[0], model(x)[0]) < 0.03


def test_calibration_passes_through_ops_left_to_pytorch_and_spares_named_layers():
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, 128)).eval()
    x = sample(64, 128)
    fast = stretto.compile(model, x, precision="int8", calibration=x, in_pytorch="aten.tanh", in_fp32="3")
    assert (len(fast.report.engines), fast.report.notes) == (2, ("2 of 2 linear layers run in int8",))
    with torch.no_grad():
        assert relative_error(fast(x), model(x)) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "Give a few dozen real ones as `calibration`"),
        ({"precision": "fp16", "calibration": [torch.ones(2, 8)]}, "only for 8 bits"),
        ({"precision": "int8", "calibration": []}, "holds no call"),
        ({"precision": "int8", "calibration": "images/"}, "are a str"),
        ({"precision": "int8", "calibration": [torch.ones(2, 9)]}, "dimension 1 is 9, but must be 8"),
        ({"precision": "int8", "calibration": [torch.ones(2, 8)]}, "Nothing in this model can run in int8"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(stretto.StrettoError, match=message):
        stretto.compile(nn.Linear(8, 8).eval(), sample(2, 8), **options)


@pytest.mark.oldest
def test_what_a_release_or_gpu_cannot_do_is_named():
    tensorrt = library.load(library.choose(GPU))
    assert "this GPU has 8.6" in tensorrt.obstacle_to("fp8", (8, 6))
    assert tensorrt.obstacle_to("int8", (8, 6)) is tensorrt.obstacle_to("fp8", (8, 9)) is None
    model, x = nn.Linear(128, 128).eval(), sample(8, 128)
    if " 1.4." in tensorrt.name and not GPU:
        with pytest.raises(stretto.StrettoError, match="builds int8 only on a GPU"):
            stretto.compile(model, x, precision="int8", calibration=x)
    else:
        assert layers_of(stretto.compile(model, x, precision="int8", calibration=x), layers.QuantizedMatMul)


@pytest.mark.oldest
def test_a_models_own_quantisation_ops_give_eagers_values():
    scales, zeros = torch.tensor([0.03, 0.01, 0.07]), torch.tensor([3, 0, -5], dtype=torch.int32)

    def model(x):
        whole = decomposed.quantize_per_tensor(x, 0.011, 130, 0, 255, torch.uint8)
        apart = decomposed.quantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.02, 7, -20, 127),
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], 0, 15),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -128, 127),
            (whole, decomposed.dequantize_per_tensor(whole, 0.011, 130, 0, 255, torch.uint8)),
            (apart, decomposed.dequantize_per_channel(apart, scales, zeros, 1, -128, 127, torch.int8)),
        )

    check(model, sample(2, 3, 50), sample(5, 3, 50), shapes=["1..5,3,50"])


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("zero", "count"), [(0, 2), (9, 0)])
def test_a_models_own_symmetric_int8_layers_run_in_int8(zero, count, precision):
    weight, bias = sample(48, 32) / 6, sample(48)
    scales, zeros = weight.abs().amax(1) / 100, torch.zeros(48, dtype=torch.int32)
    steps = decomposed.quantize_per_channel(weight, scales, zeros, 0, -127, 127, torch.int8)

    def model(x):
        fake = torch.fake_quantize_per_tensor_affine(x, 0.02, zero, -128, 127)
        grid = 0.03, zero, -127, 127, torch.int8
        real = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)
        return (
            F.linear(fake, torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -128, 127), bias),
            F.linear(real, decomposed.dequantize_per_channel(steps, scales, None, 0, -127, 127, torch.int8)),
        )

    calls = sample(2, 8, 32), sample(5, 8, 32)
    fast = check(Fn(model), *calls, shapes=["1..5,8,32"], precision=precision, float32=4e-3 if precision else TF32)
    assert len(layers_of(fast, layers.QuantizedMatMul)) == count


def after_training(qconfig):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(32, 16), nn.ReLU(), quantization.DeQuantStub())
    model.qconfig = qconfig
    model = quantization.prepare_qat(model)
    model(sample(64, 32))
    return model.eval()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_the_default_qat_op_with_its_observer_off_is_a_plain_rounding(backend):
    model = after_training(quantization.get_default_qat_qconfig(backend)).apply(quantization.disable_observer)
    model[1].activation_post_process.disable_fake_quant()
    model[0].activation_post_process.scale.fill_(9)  # The op works it out again from the observed range.
    fast = check(model, sample(3, 32), sample(2, 32), sample(8, 32), shapes=["2..8,32"], float32=TF32)
    other, x = after_training(model.qconfig).apply(quantization.disable_observer), sample(4, 32)
    other[1].activation_post_process.disable_fake_quant()
    fast.swap_weights(other)
    assert_same(fast(x), other(x).detach(), TF32)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_an_observer_that_is_on_keeps_observing_in_pytorch():
    model = after_training(quantization.get_default_qat_qconfig("x86"))[0]
    (fallback,) = check(model, sample(3, 32) * 9, sample(3, 32) * 30, fallback=True).report.fallbacks
    assert "disable_observer" in fallback.reason
