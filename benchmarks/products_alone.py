"""A decoder's products for one token, and nothing else, as plain Triton kernels: what fused kernels can approach."""

import torch
import triton
import triton.language as tl

from benchmarks.timing import replayed_microseconds

STRIDE = 2048
TILES = ((1, 4), (2, 4), (4, 8), (2, 8))
"""Rows and warps for a program."""


@triton.jit
def _product(vector, matrix, result, depth: tl.constexpr, count: tl.constexpr, stride: tl.constexpr):
    rows = tl.program_id(0) * count + tl.arange(0, count)
    sums = tl.zeros((count, stride), tl.float32)
    for start in tl.static_range(0, depth, stride):
        columns = start + tl.arange(0, stride)
        weights = tl.load(matrix + rows[:, None] * depth + columns[None, :], eviction_policy="evict_first")
        sums += weights.to(tl.float32) * tl.load(vector + columns).to(tl.float32)[None, :]
    tl.store(result + rows, tl.sum(sums, 1))


def milliseconds(config):
    """For a Llama of these sizes in float16, with the best tile. A tiny product stands where attention would be."""
    width, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
    joined = (config.num_attention_heads + 2 * config.num_key_value_heads) * head
    block = [(joined, width), (head, width), (width, width), (2 * inner, width), (width, inner)]
    shapes = [*block * config.num_hidden_layers, (config.vocab_size, width)]
    with torch.device("cuda"):
        matrices = [torch.randn(shape, dtype=torch.half) for shape in shapes]
        vector, result = torch.ones(inner).half(), torch.ones(config.vocab_size).half()

    def run(count, warps):
        for matrix in matrices:
            _product[(len(matrix) // count,)](vector, matrix, result, matrix.shape[1], count, STRIDE, num_warps=warps)

    return min(replayed_microseconds(lambda tile=tile: run(*tile)) for tile in TILES) / 1e3
