"""`flex_attention`."""

import functools

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention

import stretto
from tests.harness import TF32, Fn, check

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def heads(length, count=2):
    return torch.randn(2, count, length, 16)


def causal(batch, head, i, j):
    return i >= j


def test_scores_changed_by_tables_and_grouped_heads():
    def model(q, k, table):
        def bend(score, batch, head, i, j):
            return torch.where(i > j, score.tanh() + table[batch][0][j] + table[0, head % 2, i - j], -torch.inf)

        result, extra = flex_attention(q, k, -k, bend, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result, extra.lse

    calls = [(heads(n, 4), heads(n), torch.randn(2, 2, 12)) for n in (6, 12)]
    check(model, *calls, shapes=["2,4,n=2..12,16", "2,2,n=2..12,16", "2,2,12"], float32=TF32)


def test_a_block_mask_made_in_the_call():
    def model(x, document):
        same = and_masks(causal, lambda batch, head, i, j: (document[batch, i] == document[batch, j]) & (i != 1))
        return flex_attention(x, x, x, block_mask=create_block_mask(same, 2, None, x.shape[2], x.shape[2], x.device))

    calls = [(heads(n), torch.randint(2, (2, n))) for n in (6, 9)]
    check(model, *calls, shapes=["2,2,n=2..12,16", "2,n=2..12"], float32=TF32)


def test_block_masks_that_the_model_keeps():
    made_before = create_block_mask(causal, None, None, 6, 6, "cpu")
    cached = functools.lru_cache(lambda n: create_block_mask(lambda b, h, i, j: i <= j, None, None, n, n, "cpu"))

    def model(x):
        return flex_attention(x, x, x, block_mask=made_before, scale=0.5), flex_attention(x, x, x, block_mask=cached(6))

    check(model, heads(6), float32=TF32)


def test_what_cannot_be_followed_is_refused():
    blocks = BlockMask.from_kv_blocks(
        torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    )
    with pytest.raises(stretto.StrettoError, match="no `mask_mod`"):
        stretto.compile(Fn(lambda x: flex_attention(x, x, x, block_mask=blocks)), (heads(128),))
    with pytest.raises(stretto.StrettoError, match="not pointwise"):
        stretto.compile(Fn(lambda x: flex_attention(x, x, x, lambda score, *_: score.sum())), (heads(4),))
