"""A decoder's kernels against their definition: on the GPU, or with none in Triton's interpreter."""

import copy
from functools import partial

import pytest
import torch

from stretto.graph.passes import small_weights
from stretto.integrations.transformers import building
from stretto.integrations.transformers.calls import ENCODED, Step, Whole
from stretto.runtime.decoding.launches import Launches
from stretto.runtime.decoding.room import Extent, Room
from stretto.runtime.decoding.sequences import Decoding, Sequences
from stretto.runtime.table import Site
from stretto.runtime.trial import relative_error
from stretto.targets.kernels.compiling import compile_kernel
from stretto.targets.kernels.decoding.passes import KINDS, Kind
from stretto.targets.kernels.kernel import Clear, Launch, Pointer
from stretto.targets.tensorrt import library
from tests.generation.models import WORDS, quantized, tiny, with_clamped_experts
from tests.harness import DEVICE, GPU
from tests.kernels.stacks import dtype_named
from tests.kernels.without_gpu import SHARED_BYTES, interpreted, jitted

CPU = torch.device("cpu")


class Written(Launches):
    """For a GPU that is not there."""

    def __init__(self, decoder, capability):
        self.capability = capability
        super().__init__(decoder, Site(library.RTX, CPU, None))

    def _gpu(self):
        return self.capability, 132

    def _launch(self, room, kind, step):
        prepared = self._prepared(room)
        prepared.step.copy_(torch.tensor(step))
        prepared.scratch.view(torch.int16).fill_(0x7FFF)
        actions = self.actions(room, kind, self.tiles[kind])
        memory = {item: x.view(-1).view(torch.uint8) for item, x in self._memory(room, kind, actions).items()}
        for action in actions:
            if isinstance(action, Clear):
                memory[action.memory][: action.size] = 0
                continue
            given = (
                memory[x.memory].view(dtype_named(x.dtype))[x.offset :] if isinstance(x, Pointer) else x
                for x in action.arguments
            )
            with interpreted():
                jitted(action.kernel)[action.programs,](*given)


def step_for(model, batch, length, source=9):
    tokens = torch.randint(WORDS, (batch, length))
    mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None] % 5).long()
    if not model.config.is_encoder_decoder:
        return Step(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0), {}, None, 1)
    encoded = torch.randn(batch, source, model.config.d_model).to(model.dtype)
    seen = (torch.arange(source) < source - torch.arange(batch)[:, None] % 3).long()
    return Step(tokens, mask, None, {ENCODED: encoded, "attention_mask": seen}, None, 1)


class Pair:
    def __init__(self, model):
        self.source, self.model = model, copy.deepcopy(model).cpu()
        unbound = building.trace(self.model, step_for(self.model, 2, 4), None)
        self.definition = Decoding(unbound.bind(Whole(self.model), CPU), CPU, 1024)
        device = torch.empty(0, device=DEVICE).device
        decoder = unbound.bind(Whole(model), device)
        self.launches = Launches(decoder, Site(library.choose(True), device, None)) if GPU else Written(decoder, 0)
        self.kernels = Decoding(decoder, device, 1024, self.launches)

    def use_choice(self, number):
        for kind, each in self.launches.passes.items():
            self.launches.tiles[kind] = [tiles[number % len(tiles)] for tiles in each.choices]
        self.kernels = Decoding(self.kernels.decoder, self.kernels.device, 1024, self.launches)

    def check(self, batch, stages, source=9, filled=0):
        """Each stage is how many tokens it adds, and how many logits it asks for. They follow `filled` made-up keys."""
        step = step_for(self.model, batch, length := filled + sum(count for count, _ in stages), source)
        if GPU:
            room = Room(self.kernels.decoder, step.extent(length).rounded(), self.kernels.device)
            self.launches._compile(
                {x for kind in KINDS for x in self.launches._kernels(room, kind, self.launches.tiles[kind])}
            )
        spoiled = self.kernels.rooms.take(step.extent(length))
        for tensor in spoiled.tensors.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1 << 30)
        spoiled.inputs = []
        self.kernels.rooms.give_back(spoiled)
        ours, right = (
            Sequences(x, step.extent(length), partial(step.inputs, 0)) for x in (self.kernels, self.definition)
        )
        ours.length = right.length = filled
        for mine, theirs in zip(self.kernels.decoder.own, self.definition.decoder.own, strict=True):
            for a, b in zip(ours.cached(mine), right.cached(theirs), strict=True):
                a.copy_(b.normal_())
        most = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[self.model.dtype]
        for count, kept in stages:
            tokens, real = (x[:, ours.length : ours.length + count] for x in (step.tokens, step.mask.bool()))
            found, expected = (x.advance(tokens, kept).cpu()[real[:, -kept:]] for x in (ours, right))
            assert relative_error(found, expected) < most, (batch, count, kept)
        ours.close()


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "gemma2", "phi3", "bloom", "t5", "m2m"])
def test_each_architecture_alone_and_in_a_batch(name):
    pair = Pair(tiny(name, torch.float16))
    pair.check(1, [(7, 1), (1, 1)])
    pair.check(3, [(8, 1), (1, 1)])


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_other_types(dtype):
    pair = Pair(tiny("qwen2", dtype))
    pair.check(1, [(3, 3), (1, 1)])
    pair.check(2, [(12, 1)])


@pytest.mark.parametrize("choice", [0, 1, 2])
def test_every_pass_and_tile(choice):
    pair = Pair(tiny("llama", torch.float16, num_hidden_layers=1, intermediate_size=512))
    pair.use_choice(choice)
    pair.check(1, [(1, 1), (1, 1)])
    pair.check(3, [(5, 5), (19, 19), (23, 23), (30, 1), (44, 1), *[(172, 1)] * (GPU or not choice)])


@pytest.mark.parametrize(("name", "choice"), [("qwen2_moe", 0), ("granite_moe", 1), ("glm4_moe", 2), ("clamped", 0)])
def test_mixtures_of_experts(name, choice):
    """In float32, as rounding may change which expert is chosen."""
    one = {"num_hidden_layers": 2 if name in ("granite_moe", "glm4_moe") else 1}
    pair = Pair(with_clamped_experts(tiny("llama", **one)) if name == "clamped" else tiny(name, **one))
    pair.use_choice(choice)
    pair.check(1, [(2, 2), (1, 1)])
    pair.check(3, [(3, 3), *[(40, 40), (30, 1)] * (GPU or name == "granite_moe")])
    stacks = {x.data_ptr() for x in pair.launches._weights.values() if x.ndim == 3 and x.shape[0] > 1}
    assert stacks == {x.data_ptr() for x in pair.source.parameters() if x.ndim == 3}


@pytest.mark.parametrize(("batch", "filled"), [(1, 255), (1, 256), (1, 900), (3, 700)])
def test_programs_share_the_keys_of_a_long_cache(batch, filled):
    Pair(tiny("llama", torch.float16)).check(batch, [(1, 1), (2, 2)], filled=filled)


def test_programs_share_the_keys_of_a_long_source():
    Pair(tiny("bart", torch.float16, decoder_layers=1)).check(2, [(3, 1), (1, 1)], source=700)


def test_keys_before_a_window_are_not_read():
    pair = Pair(tiny("mistral", torch.float16, sliding_window=300))
    assert list(pair.kernels.decoder.own.values()) == [300, 300]
    pair.check(1, [(1, 1), (3, 3)], filled=700)
    (room,) = pair.kernels.rooms._idle
    room.stacks[0][:, :, :404] = torch.nan
    assert pair.launches(room, Kind(1, True), 1, range(703, 704), 1).isfinite().all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("choice", [0, -1])
def test_small_weights(bits, choice, monkeypatch):
    monkeypatch.setattr(small_weights, "MIN_ELEMENTS", 512)
    pair = Pair(quantized(tiny("llama", torch.float16), bits))
    products = [x.core for x in pair.kernels.decoder.operations if hasattr(x.core, "weights")]
    assert {x.weights.widened.bits for x in products[:-1]} == {bits}
    pair.use_choice(choice)
    pair.check(1, [(3, 3), (1, 1)])
    pair.check(2, [(12, 1)])


@pytest.mark.parametrize(("bits", "scale"), [(4, 1e6), (8, 1e-6)])
def test_a_step_on_small_weights_keeps_the_digits_of_float32(bits, scale, monkeypatch):
    monkeypatch.setattr(small_weights, "MIN_ELEMENTS", 512)
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].post_attention_layernorm.weight.data *= scale
    model.model.layers[0].mlp.gate_proj.weight.data /= scale
    model.model.layers[0].mlp.up_proj.weight.data /= scale
    pair = Pair(quantized(model, bits))
    assert pair.kernels.decoder.operations[1].core.weights.widened
    pair.check(1, [(1, 1), (1, 1)])


def test_a_step_is_six_kernels_for_each_block_and_copies_no_weight():
    model = tiny("llama", torch.float16, num_hidden_layers=3)
    pair = Pair(model)
    pair.check(1, [(1, 1)])
    (room,), kind = pair.kernels.rooms._idle, Kind(1, True)
    actions = pair.launches.actions(room, kind, pair.launches.tiles[kind])
    assert [x.kernel.name for x in actions[2:8]] == ["vector", "rows", "attention", "vector", "vector", "vector"]
    assert len(actions) == 2 + 3 * 6 + 2
    own = {x.data_ptr() for x in model.parameters()}
    assert {x.data_ptr() for x in pair.launches._weights.values()} == own


WIDE = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128, "num_hidden_layers": 1}


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: tiny("llama", torch.bfloat16, **WIDE), id="llama"),
        pytest.param(lambda: quantized(tiny("llama", torch.float16, **WIDE), 4), id="int4", marks=pytest.mark.slow),
        pytest.param(
            lambda: tiny("gemma2", torch.float32, **WIDE | {"head_dim": 256, "layer_types": None}),
            id="float32",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: tiny("qwen2_moe", torch.bfloat16, **WIDE, moe_intermediate_size=768),
            id="experts",
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda: tiny("t5", torch.float16, num_layers=1, d_kv=64), id="t5", marks=pytest.mark.slow),
    ],
)
def test_the_kernels_compile_and_fit(make, capability):
    model = make().cpu()
    launches = Written(building.trace(model, step_for(model, 2, 4), None).bind(Whole(model), CPU), capability)
    rooms = [Room(launches._decoder, extent.rounded(), CPU) for extent in (Extent(1, 9, 5), Extent(5, 700, 300))]
    written = [
        {
            x.kernel
            for kind in KINDS
            for x in launches.actions(room, kind, launches.tiles[kind])
            if isinstance(x, Launch)
        }
        for room in rooms
    ]
    assert written[0] == written[1]
    for kernel in written[0]:
        assert compile_kernel(kernel, capability).shared_bytes <= SHARED_BYTES[capability], kernel.source
