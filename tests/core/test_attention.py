import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.harness import FLOATS, TF32, check, sample

attend = F.scaled_dot_product_attention


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_masks_scale_and_causality(dtype):
    def model(q, k, v, keep, bias):
        scaled = partial(attend, q, k, v, scale=0.3)
        masked = scaled(attn_mask=keep), scaled(attn_mask=keep[:, :, :1]), scaled(attn_mask=bias)
        return attend(q, k, v), scaled(), scaled(is_causal=True), masked

    def call(b, rows, columns):
        keep, bias = sample(b, 1, rows, columns, dtype=torch.bool), sample(rows, columns, dtype=dtype)
        keep[0, 0, 0], bias[-1] = False, -math.inf  # A row that sees nothing gives zeros.
        return *(sample(b, 2, n, 16, dtype=dtype) for n in (rows, columns, columns)), keep, bias

    shapes = ["b=1..3,2,r=1..40,16", "b,2,c=1..70,16", "b,2,c,16", "b,1,r,c", "r,c"]
    check(model, call(2, 3, 5), call(1, 1, 1), call(3, 40, 70), call(1, 9, 4), shapes=shapes, float32=TF32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_ranks_head_sizes_and_shared_heads(dtype):
    def model(q, k, v):
        return (
            attend(q[0], k[0], v[0]),
            attend(q[0, 0], k[0, 0], v[0, 0], is_causal=True),
            attend(q[None].expand(2, -1, -1, -1, -1), k[None], v[None]),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True),
            attend(q, k[:, :1], v[:, :1]),
            attend(q, k, v[..., :5]),
            attend(q[..., :7], k[..., :7], v),
        )

    check(model, tuple(sample(2, 4, n, 16, dtype=dtype) for n in (3, 5, 5)), float32=TF32)


def test_multihead_attention_with_padding():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()

    def call(b, n):
        return sample(b, n, 16), None, torch.arange(n).expand(b, n) > n // 2

    shapes = {"src": "b=1..3,n=1..9,16", "src_key_padding_mask": "b,n"}
    check(layer, call(2, 5), call(1, 1), call(3, 9), shapes=shapes, float32=TF32)
