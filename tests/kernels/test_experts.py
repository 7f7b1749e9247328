"""A mixture of experts: its kernels against the op's definition, and the op against the models that it is found in."""

import contextlib
import io
import math

import pytest
import torch
import transformers
from torch import nn

import stretto
from stretto.compiled import runner_of
from stretto.graph.experts import EXPERTS, Gate
from stretto.runtime.loading import Loader
from tests.harness import DEVICE, GPU, TF32, assert_same, check
from tests.kernels.graphs import is_one_graph

pytest.importorskip("triton")

from stretto.targets.kernels import experts as kernels
from stretto.targets.kernels.experts import sorting, tiles
from tests.kernels.without_gpu import SHARED_BYTES, compiled_for, interpreted

SWIGLU, CLAMPED = Gate("silu", "halves"), Gate("silu", "interleaved", 1.702, 0.7, 1.0)


@pytest.fixture
def _kernels_run(monkeypatch):
    if not GPU:
        monkeypatch.setattr(kernels, "shared_bytes", lambda device: SHARED_BYTES[90])
    with contextlib.nullcontext() if GPU else interpreted():
        yield


def operands(tokens, count, chosen, width, inner, gate, dtype, biased=False, device=DEVICE):
    def normal(*shape):
        return (torch.randn(shape, device=device) / math.sqrt(shape[-1] if len(shape) == 3 else 1)).to(dtype)

    up, down = normal(count, inner if gate.layout == "plain" else 2 * inner, width), normal(count, width, inner)
    biases = (normal(*weights.shape[:2]) if biased else None for weights in (up, down))
    shares, choices = torch.randn(tokens, count, device=device).softmax(-1).topk(chosen)
    return [normal(tokens, width), up, down, *biases, choices, shares, *gate]


@pytest.mark.usefixtures("_kernels_run")
@pytest.mark.parametrize(("rows", "chunk"), [(1, 4096), (5000, 4096), (70, 32)])
def test_rows_are_sorted_by_expert(rows, chunk, monkeypatch):
    monkeypatch.setattr(sorting, "CHUNK", chunk)
    monkeypatch.setattr(sorting, "COUNTS", 2)
    count = 3
    choices = torch.randint(-1, count + 1, (rows,), device=DEVICE)
    order, starts = sorting.sort_by_expert(choices, count)
    for expert in range(count):
        assert order[starts[expert] : starts[expert + 1]].tolist() == torch.where(choices == expert)[0].tolist()


@pytest.mark.usefixtures("_kernels_run")
@pytest.mark.parametrize(
    ("sizes", "gate", "dtype", "biased"),
    [
        ((1, 8, 2, 128, 128), SWIGLU, torch.float16, False),
        ((20, 3, 2, 72, 40), CLAMPED, torch.float16, True),
        ((70, 3, 2, 33, 67), Gate("gelu", "halves"), torch.float16, True),
        ((140, 2, 1, 24, 70), Gate("gelu_tanh", "halves"), torch.float32, False),
        ((9, 40, 3, 16, 16), Gate("relu_squared", "plain"), torch.float32, True),
        ((200, 1, 1, 1024, 16), Gate("relu", "interleaved"), torch.float16, False),
        ((0, 2, 1, 16, 16), SWIGLU, torch.float16, False),
    ],
)
def test_kernels_match_the_definition(sizes, gate, dtype, biased):
    args = operands(*sizes, gate, dtype, biased)
    assert_same(kernels.experts(*args), EXPERTS(*args))


@pytest.mark.usefixtures("_kernels_run")
def test_kernels_take_any_strides_a_crowded_expert_and_choices_of_none():
    args = operands(40, 4, 2, 32, 48, SWIGLU, torch.float16)
    args[:3] = (x.mT.contiguous().mT for x in args[:3])
    args[5][:, 0], args[5][::3, 1], args[5][1, 1] = 2, 4, -1
    assert_same(kernels.experts(*args), EXPERTS(*args))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 64, 512, 8192])
def test_kernels_match_the_definition_at_full_size(tokens, dtype):
    args = operands(tokens, 32, 8, 1024, 512, SWIGLU, dtype)
    assert_same(result := kernels.experts(*args), EXPERTS(*args))
    assert torch.equal(result, kernels.experts(*args))


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_and_fit(capability, monkeypatch):
    """The largest tiles on each GPU. Those of the other sizes differ only in their numbers."""
    monkeypatch.setattr(kernels, "shared_bytes", lambda device: SHARED_BYTES[capability])
    gate, dtype = (CLAMPED, torch.float16) if capability == 89 else (SWIGLU, torch.bfloat16)
    with compiled_for(capability) as compiled:
        kernels.experts(*operands(2100, 4, 2, 1024, 256, gate, dtype, biased=capability == 89, device="meta"))
    assert len(compiled) == 5 and max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[capability]


def test_every_tile_fits_in_shared_memory():
    for memory in SHARED_BYTES.values():
        for dtype in (torch.float16, torch.float32):
            assert all(tiles.tile_for(n, 4096, dtype, memory).shared_bytes(dtype) <= memory for n in range(1, 300))


def config(kind, form, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"vocab_size": 50, "num_hidden_layers": 1, "num_experts_per_tok": 2, "initializer_range": 0.15}
    return transformers.AutoConfig.for_model(kind, experts_implementation=form, use_cache=False, **sizes | options)


class Routed(nn.Module):
    """A model's experts. The choices are inputs, since rounding may tip a router's close calls."""

    def __init__(self, kind, form, **options):
        super().__init__()
        model = transformers.AutoModel.from_config(config(kind, form, **options))
        self.experts = model.layers[0].mlp.experts
        for name, parameter in self.experts.named_parameters():
            nn.init.normal_(parameter, std=0.5 if "bias" in name else 0.15)
        self.eval()

    def forward(self, x, choices, shares):
        return x + self.experts(x.flatten(0, 1), choices.flatten(0, 1), shares.flatten(0, 1)).view_as(x)


def routed_call(batch, tokens, dtype):
    shares, choices = torch.randn(batch, tokens, 4).softmax(-1).topk(2)
    return torch.randn(batch, tokens, 32).to(dtype), choices, shares


def ops_left(fast):
    return [fallback.op for fallback in fast.report.fallbacks]


@pytest.mark.parametrize(
    ("kind", "form", "dtype", "options"),
    [
        ("mixtral", "grouped_mm", torch.float16, {"num_local_experts": 4}),
        ("olmoe", "batched_mm", torch.float16, {"num_experts": 4, "hidden_act": "gelu_new"}),
        ("qwen3_moe", "grouped_mm", torch.bfloat16, {"num_experts": 4, "moe_intermediate_size": 16}),
        ("gpt_oss", "grouped_mm", torch.float32, {"num_local_experts": 4}),
        ("gpt_oss", "batched_mm", torch.float32, {"num_local_experts": 4}),
    ],
)
def test_each_form_is_one_op(kind, form, dtype, options):
    fast = check(Routed(kind, form, **options).to(dtype), routed_call(2, 5, dtype), fallback=True)
    assert ops_left(fast) == [str(EXPERTS)]


def test_dynamic_sizes_a_narrower_precision_and_a_saved_file():
    model, calls = (
        Routed("mixtral", "grouped_mm", num_local_experts=4),
        [routed_call(2, n, torch.float32) for n in (5, 1)],
    )
    shapes = ["b=1..3,t=1..9,32", "b,t,2", "b,t,2"]
    fast = check(model, *calls, shapes=shapes, precision="fp16", fallback=True, float32=4e-3)
    fast.save(file := io.BytesIO())
    loaded = stretto.load(io.BytesIO(file.getvalue()))
    assert_same(loaded(*calls[0]), fast(*calls[0]))
    (variant,) = runner_of(loaded).program.variants
    assert [weights.dtype for weights in variant.constants.values()] == [torch.float16] * 2


@pytest.mark.parametrize("options", [{"kernels": False}, {"in_pytorch": "experts"}])
def test_it_can_be_turned_off(options):
    model = Routed("mixtral", "grouped_mm", num_local_experts=4).bfloat16()
    left = ops_left(check(model, routed_call(2, 5, torch.bfloat16), fallback=True, **options))
    assert str(EXPERTS) not in left and left.count("aten._grouped_mm.default") == 2


@pytest.mark.parametrize(
    "gate",
    [
        lambda x: nn.functional.silu(x[:, 48:]) * x[:, :48],
        lambda x: nn.functional.silu(x[:, :48]) * x[:, 48:].clamp(max=0.1),
        lambda x: x[:, :48].tanh() * x[:, 48:],
    ],
)
def test_another_gate_is_left_as_it_is(gate):
    model = Routed("mixtral", "grouped_mm", num_local_experts=4)
    model.experts._apply_gate = gate
    assert str(EXPERTS) not in ops_left(check(model, routed_call(2, 5, torch.float32), fallback=True, float32=TF32))


def test_variants_share_their_weights():
    class Scaled(Routed):
        def forward(self, x, choices, shares):
            return super().forward(x * 2 if len(x) == 1 else x, choices, shares)

    model, call = Scaled("mixtral", "grouped_mm", num_local_experts=4), routed_call(2, 5, torch.float32)
    program = runner_of(stretto.compile(model, call, shapes=["b=1..2,5,32", "b,5,2", "b,5,2"])).program
    loader = Loader({}, DEVICE)
    first, second = ({weights.data_ptr() for weights in loader.held(variant).values()} for variant in program.variants)
    assert len(first) == 2 and first == second


class Decoder(nn.Module):
    """Each token takes all the experts, so that rounding cannot change which."""

    def __init__(self, dtype):
        super().__init__()
        sizes = {"num_local_experts": 4, "num_experts_per_tok": 4, "num_hidden_layers": 2, "initializer_range": 0.02}
        self.model = transformers.AutoModel.from_config(config("mixtral", "grouped_mm", **sizes), dtype=dtype)
        self.eval()

    def forward(self, ids):
        return self.model(ids).last_hidden_state


def test_a_whole_model():
    fast = check(Decoder(torch.float16), torch.randint(50, (2, 5)), fallback=True)
    assert ops_left(fast) == [str(EXPERTS)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "shapes"), [(torch.float16, None), (torch.bfloat16, ["1..4,2..16"])])
def test_a_whole_call_is_one_graph(dtype, shapes):
    model, ids = Decoder(dtype).cuda(), torch.randint(50, (3, 7), device="cuda")
    fast = stretto.compile(model, (ids,), shapes=shapes)
    assert ops_left(fast) == [str(EXPERTS)] * 2
    for _ in range(8):
        with torch.no_grad():
            assert_same(fast(ids.random_(50)), model(ids))
    assert is_one_graph(fast)
