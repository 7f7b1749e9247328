"""Ops of Stretto's own that stand for several ATen nodes. They live only between the last passes and lowering."""

from enum import Enum


class Fused(Enum):
    ATTENTION = "attention"
    """(q, k, v, mask, causal, scale, written_out), at rank 4. Unlike ATen's, it takes a mask and the flag together.

    A row that sees no key gives zeros, or NaN if the model wrote the softmax out.
    """
    PROJECTED_ATTENTION = "attention between its projections"
    """(x, y, weights, biases, heads, mask, causal, scale, written_out).

    Queries are made from `x`, and keys and values from `y`. Weights and biases are those of q, k, v and the output.
    """
    INT8_LINEAR = "linear layer in int8"
    """(x, its scale, the weight's integers, the scale of each of their rows, bias). `x` is on its grid already."""
    STORED = "weight that stays small"
    """(a constant, what each of its integers stands for or None). It is held in few bits, and nothing folds it."""
