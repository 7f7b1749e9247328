"""Transformer blocks on Stretto's own kernels give the model's results.

With a GPU the kernels run there. With none they run in Triton's interpreter, in memory that is full of NaN.
"""

import pytest
import torch
import transformers
from torch import nn

from stretto.runtime.trial import relative_error
from stretto.targets.kernels.blocks import bucket, tiles
from stretto.targets.kernels.blocks.tiles import LIBRARY, AttentionTile, ProductTile
from stretto.targets.kernels.compiling import compile_kernel
from stretto.targets.kernels.kernel import Launch
from stretto.targets.tensorrt import reference
from tests.harness import GPU, Fn
from tests.kernels.on_kernels import RANGES, OnKernels, prefer_kernels, use_tiles
from tests.kernels.stacks import in_bucket
from tests.kernels.transformers_of import (
    SIZES,
    TEXT,
    Block,
    Text,
    TwoTowers,
    first_token,
    masked_mean,
    of_lengths,
    texts,
)
from tests.kernels.without_gpu import SHARED_BYTES


@pytest.fixture(autouse=True)
def _kernels_always_win(monkeypatch):
    prefer_kernels(monkeypatch)


@pytest.mark.parametrize("kind", TEXT)
def test_each_form_of_block_is_right_at_any_size(kind):
    fast = OnKernels(Text(kind), of_lengths(9, 4, 7), shapes=RANGES)
    for ids, mask in (of_lengths(35, 2), of_lengths(3), texts("0011111", "1101100")):
        fast.check(ids, mask, where=mask.bool())


@pytest.mark.parametrize("kind", ["bert", "gpt2", "modernbert", "t5"])
def test_with_fixed_shapes_the_padded_positions_are_right_too(kind):
    fast = OnKernels(Text(kind), args := of_lengths(36, 33, 34))
    fast.check(*args)
    fast.check(*of_lengths(36, 36, 36))


@pytest.mark.parametrize("kind", ["bert", "llama", "mpnet"])
def test_a_sequence_with_no_open_key_is_as_in_the_model(kind):
    fast, args = OnKernels(model := Text(kind, first_token), of_lengths(5, 3, 4)), texts("11100", "00000", "00011")
    torch.testing.assert_close(fast(*args)[0], model(*args), atol=1e-2, rtol=0)


@pytest.mark.parametrize("kind", ["gemma2", "gptj"])
def test_a_query_that_a_finite_mask_leaves_no_key_is_as_in_the_model(kind):
    args = texts("11" + "0" * 34, "0001" + "0" * 32)
    assert relative_error(OnKernels(model := Text(kind), args)(*args)[0], model(*args)) < 1e-2


def test_two_towers_are_two_stacks():
    args = *of_lengths(9, 5), torch.randn(3, 3, 16, 16).half()
    fast = OnKernels(TwoTowers().eval(), args)
    assert sorted((stack.sequences, stack.length) for stack in fast.stacks) == [(2, 9), (3, 17)]
    fast.check(*args, most=3)  # TensorRT embeds the patches, with sums in a half type.


def test_an_attention_that_pools_the_tokens_stays_in_tensorrt():
    config = transformers.SiglipVisionConfig(image_size=16, patch_size=4, **SIZES)
    model, x = transformers.SiglipVisionModel(config).eval().half(), torch.randn(2, 3, 16, 16).half()
    pooled = nn.Sequential(model, Fn(lambda found: found.pooler_output)).eval()
    OnKernels(pooled, (x,)).check(x, most=3)


@pytest.mark.parametrize("shape", [(1, 64, 64), (64, 2, 64), (7, 7, 64)])
def test_blocks_written_by_hand_whose_sizes_could_be_mistaken_for_each_other(shape):
    x = torch.randn(shape).half()
    OnKernels(nn.Sequential(Block(), Block()).eval().half(), (x,)).check(x)


def test_tensorrt_keeps_blocks_that_mix_tokens_in_another_way():
    model = nn.Sequential(*(Block(mixes=True) for _ in range(3))).eval().half()
    assert not OnKernels(model, (torch.randn(2, 9, 64).half(),)).stacks


def test_tensorrt_keeps_float32_and_small_models(monkeypatch):
    model, x = nn.Sequential(Block(), Block()).eval(), torch.randn(2, 9, 64)
    assert not OnKernels(model, (x,)).stacks
    assert OnKernels(model, (x,), precision="fp16").stacks
    monkeypatch.undo()
    assert not OnKernels(model, (x,), precision="fp16").stacks


def test_a_rotary_embedding_in_float32_does_not_keep_attention_there():
    model, args = Text("modernbert").float(), of_lengths(9, 6)
    assert relative_error(OnKernels(model, args, precision="fp16")(*args)[0], model(*args)) < 5e-3


def test_t5_clamps_a_residual_that_overflows():
    model, args = Text("t5"), of_lengths(9, 6)
    model.model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data[0] = 6e4
    assert (expected := model(*args)).isfinite().all()
    assert relative_error(OnKernels(model, args)(*args)[0], expected) < 5e-3


@pytest.mark.parametrize("shapes", [None, RANGES])
@pytest.mark.parametrize(("kind", "head"), [("bert", masked_mean), ("bert", first_token), ("qwen3", masked_mean)])
def test_tokens_that_cannot_reach_a_result_are_left_out(kind, head, shapes):
    fast = OnKernels(Text(kind, head), of_lengths(8, 3, 5), shapes=shapes)
    assert in_bucket(fast.stacks[0], fast.step.graph).blocks.needs
    fast.check(*texts("11111111", "11100000", "10000000"), most=2)
    assert fast.rows in (None, [12])
    fast.check(*texts("00001111", "10110000", "11000000"), most=2)
    assert fast.rows in (None, [14 if head is first_token else 10])


@pytest.mark.parametrize("head", [None, lambda hidden, mask: hidden.mean(1), lambda hidden, mask: hidden[:, -1]])
def test_padding_that_reaches_a_result_is_computed(head):
    fast = OnKernels(Text("bert", head), args := of_lengths(8, 3, 5), shapes=RANGES)
    fast.check(*args, most=2)
    assert fast.rows in (None, [24])


def test_skip_padding_leaves_zeros_there():
    ids, mask = texts("11111111", "11100000", "00000011")
    fast = OnKernels(Text("bert"), (ids, mask), shapes=RANGES, skip_padding=True)
    fast.check(ids, mask, where=mask.bool())
    assert not fast(ids, mask)[0][mask == 0].any()
    assert fast.rows in (None, [13])


PRODUCT_TILES = [
    LIBRARY,
    ProductTile(64, 32, 256, 4, 4, 2),
    ProductTile(64, 64, 256, 4, 3, 4, "loads"),
    ProductTile(128, 64, 128, 4, 4, 1, "loads"),
    ProductTile(128, 128, 128, 4, 3, 1, "stores"),
    ProductTile(128, 256, 128, 8, 3, 1, "loops"),
]
ATTENTION_TILES = (
    AttentionTile(32, 128, 4, 2, False),
    AttentionTile(64, 64, 4, 2),
    AttentionTile(64, 64, 4, 3, copies=True),
)
WIDE = {"hidden_size": 512, "intermediate_size": 144, "head_dim": 128, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("product", "attention"),
    list(zip(PRODUCT_TILES, ATTENTION_TILES * 2, strict=True)),
    ids=lambda tile: getattr(tile, "mode", ""),
)
def test_each_kind_of_tile(product, attention, monkeypatch):
    if GPU and torch.cuda.get_device_capability()[0] not in (9, 10):
        product = product if product == LIBRARY else product._replace(mode="pointers", stages=2)
        attention = attention._replace(copies=False)
    use_tiles(monkeypatch, product, attention)
    OnKernels(Text("qwen2", **WIDE), args := of_lengths(70, 69)).check(*args)


@pytest.mark.parametrize("tile", [LIBRARY, ProductTile(64, 64, 128, 4, 3)], ids=lambda tile: tile.mode)
@pytest.mark.parametrize(("kind", "precision"), [("bert", "fp8"), ("llama", "fp8"), ("gpt2", "int8")])
def test_eight_bits_are_as_close_as_their_definition(kind, precision, tile, monkeypatch):
    use_tiles(monkeypatch, tile, AttentionTile(16, 16, 4, 2))
    model, args = Text(kind, hidden_size=128, **{"head_dim": 64} if kind == "llama" else {}), of_lengths(20, 20)
    fast = OnKernels(model, args, precision=precision, calibration=[args])
    operations = in_bucket(fast.stacks[0], fast.step.graph).blocks.operations
    assert any(buffer.dtype == precision for operation in operations for buffer in operation.buffers)
    assert all(operation.core or operation.summed or kind == "llama" for operation in operations)  # No cast is alone.
    (defined,) = reference.evaluate(fast.step.graph, args, {})
    assert relative_error(fast(*args)[0], model(*args)) < 1.3 * relative_error(defined, model(*args))


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(
    ("kind", "head", "precision"), [("modernbert", masked_mean, "bf16"), ("t5", None, None), ("llama", None, "eight")]
)
def test_the_first_choice_of_each_kernel_compiles_and_fits(kind, head, precision, capability, monkeypatch):
    monkeypatch.setattr(bucket, "product_tiles", tiles.product_tiles)
    monkeypatch.setattr(bucket, "attention_tiles", tiles.attention_tiles)
    model, args = Text(kind, head, **WIDE if kind == "llama" else {}), of_lengths(20, 9)
    eight_bits = {"precision": "int8" if capability == 80 else "fp8", "calibration": [args]}
    options = eight_bits if precision == "eight" else {}
    shapes = [f"batch=1..{64 if kind == 'llama' else 2},length=2..256"] * 2
    model = model.bfloat16() if precision == "bf16" else model
    fast = OnKernels(model, args, shapes=shapes, buckets=False, **options)
    placed = in_bucket(fast.stacks[0], fast.step.graph, capability)
    actions = placed.actions([choices[0] for choices in placed.choices])
    for kernel in {action.kernel for action in actions if isinstance(action, Launch)}:
        assert compile_kernel(kernel, capability).shared_bytes <= SHARED_BYTES[capability]
