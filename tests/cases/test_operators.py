"""Arguments and values of ops that compilers tend to get wrong."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.harness import TF32, check


def test_scatter_add_colliding_indices():
    """scatter_add accumulates colliding writes instead of keeping the last one."""

    def f(base, bins, weights):
        return base.scatter_add(1, bins, weights)

    bins = [torch.randint(0, 3, (2, 8)), torch.full((2, 8), 2)]
    check(f, *[(torch.randn(2, 3), b, torch.randn(2, 8)) for b in bins])


def test_scalar_and_bool_promotion():
    """An integer tensor with a float scalar gives float, and where of two bools stays bool."""

    def f(ids):
        return ids * 0.25, 1.5 - ids, ids >= 2.5, torch.where(ids > 0, ids > 3, ids < -2)

    check(f, (torch.arange(-4, 6),), (torch.arange(7, -3, -1),))


def test_avg_pool_divisors():
    """avg_pool2d honours divisor_override and count_include_pad, also in ceil mode."""

    def f(x):
        return (
            F.avg_pool2d(x, 3, 2, divisor_override=5),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        )

    check(f, *[(torch.randn(1, 2, 8, 7) + 2,) for _ in range(2)])


def test_half_norms_keep_float32_inside():
    """Explicit upcasts around norms survive, since the squares would overflow float16."""

    def f(x):
        wide = x.float()
        rms = wide * wide.square().mean(-1, keepdim=True).rsqrt()
        return F.layer_norm(wide, (32,)).half(), rms.half()

    check(f, *[((torch.randn(3, 32) * s).half(),) for s in (900, 9000, 1)])


def test_attention_key_padding_mask():
    """MultiheadAttention ignores the keys that its padding mask marks, at dynamic lengths."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, query, memory, padded):
            return self.attention(query, memory, memory, padded, need_weights=False)[0]

    def make(t):
        padded = torch.zeros(2, t, dtype=torch.bool)
        padded[0, t // 2 :] = True
        padded[1, 0] = True
        return torch.randn(2, 3, 16), torch.randn(2, t, 16), padded

    t = Dim("t", min=2, max=12)
    check(Reader().eval(), make(7), make(2), make(12), dynamic_shapes=(None, {1: t}, {1: t}), float32=TF32)


def test_sdpa_scale_and_masks():
    """Fused attention is right with a custom scale, alone and with bool, additive and causal masks."""

    def f(q, k, v, keep, bias):
        attend = functools.partial(F.scaled_dot_product_attention, q, k, v, scale=0.6)
        return attend(), attend(attn_mask=keep), attend(attn_mask=bias), attend(is_causal=True)

    def make():
        keep = torch.rand(2, 1, 3, 5) > 0.5
        keep[..., 3] = True
        k, v = torch.randn(2, 2, 5, 16), torch.randn(2, 2, 5, 16)
        return torch.randn(2, 2, 3, 16), k, v, keep, torch.randn(3, 5) * 2

    check(f, make(), make(), float32=TF32)


def test_sort_long_dynamic_axis():
    """sort works on a dynamic axis on both sides of TensorRT's TopK limit of 3840."""

    def f(scores):
        values, order = scores.sort(descending=True)
        return values, order

    inputs = [(torch.randperm(n).float(),) for n in (100, 2, 3840, 3841, 5000)]
    check(f, *inputs, dynamic_shapes=({0: Dim("n", min=2, max=5000)},))


def test_elu_scale_and_input_scale():
    """aten.elu applies scale and input_scale, and celu and selu get their own constants."""

    def f(x):
        elu = torch.ops.aten.elu.default
        return elu(x, 0.7, 1.9), elu(x, 0.7, 1.9, 0.4), F.celu(x, 2.5), F.selu(x)

    check(f, (torch.linspace(-4, 3, 12),), (torch.randn(12),))


def test_add_sub_with_alpha():
    """alpha scales only the second operand of add, sub and rsub: tensor, scalar or integer."""

    def f(a, b, i):
        return (
            torch.add(a, b, alpha=2.5),
            torch.sub(a, b, alpha=-0.5),
            torch.add(a, 3, alpha=4),
            torch.sub(a, 1.5, alpha=2),
            torch.rsub(a, b, alpha=3),
            torch.sub(i, i.flip(0), alpha=7),
        )

    inputs = [(torch.randn(2, 3), torch.randn(3), torch.randint(-9, 9, (4,))) for _ in range(2)]
    check(f, *inputs)


def test_mean_dim_forms():
    """mean reduces everything for dim None or [], and wraps negative dims, on dynamic axes."""

    def f(x):
        return (
            x.mean(),
            x.mean(dim=None, keepdim=True),
            x.mean(dim=[]),
            x.mean(dim=[], keepdim=True),
            x.mean(-2),
            x.mean((-1, 0), keepdim=True),
        )

    dims = {0: Dim("b", min=1, max=4), 2: Dim("n", min=1, max=8)}
    check(f, *[(torch.randn(b, 3, n) + 1,) for b, n in [(2, 5), (1, 1), (4, 8)]], dynamic_shapes=(dims,))


def test_max_pool_argument_forms():
    """max_pool handles an empty stride, dilation and ceil_mode, and never picks the padding."""

    def f(x):
        return (
            torch.ops.aten.max_pool2d.default(x, [3, 2], []),
            F.max_pool2d(x, 2, 1, dilation=(3, 2)),
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),  # the last window across is dropped
            F.max_pool1d(x[0], 3, 2, 1, dilation=2, ceil_mode=True),
        )

    check(f, (torch.randn(2, 2, 8, 7),), (-1 - torch.rand(2, 2, 8, 7),))


def test_conv_transpose_output_padding():
    """Transposed convolution adds output_padding on the far side, also where it exceeds padding."""

    class Up(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual = nn.ConvTranspose2d(4, 2, 3, 2, padding=1, output_padding=1)
            self.beyond = nn.ConvTranspose2d(4, 2, 2, (3, 2), output_padding=(2, 0), groups=2)
            self.line = nn.ConvTranspose1d(4, 3, 3, 2, padding=2, output_padding=1, dilation=2)

        def forward(self, x):
            return self.usual(x), self.beyond(x), self.line(x[:, :, 0])

    dims = {2: Dim("h", min=2, max=6), 3: Dim("w", min=2, max=7)}
    check(
        Up().eval(),
        *[(torch.randn(2, 4, h, w),) for h, w in [(4, 5), (2, 2), (6, 7)]],
        dynamic_shapes=(dims,),
        float32=TF32,
    )


def test_pad_negative_all_modes():
    """Negative pads crop, alone or mixed with positive pads, in all four modes."""

    def f(x):
        modes = ("reflect", "replicate", "circular")
        return (
            F.pad(x, (-1, -2, 0, -1)),
            F.pad(x, (-2, 3, 1, -1), value=1.5),
            *(F.pad(x, (-2, 3, 1, -1), mode) for mode in modes),
        )

    dims = {2: Dim("h", min=5, max=9), 3: Dim("w", min=7, max=12)}
    check(f, *[(torch.randn(1, 2, h, w),) for h, w in [(6, 9), (5, 7), (9, 12)]], dynamic_shapes=(dims,))


def test_pad_amount_from_dynamic_size():
    """Pad widths computed from a dynamic size work in all four modes, and may be zero."""

    def f(x):
        n = x.shape[-1]
        modes = ("reflect", "replicate", "circular")
        return (
            F.pad(x, (0, -n % 4), value=-2.0),
            *(F.pad(x, (n - 4, n - 3), mode) for mode in modes),
        )

    inputs = [(torch.randn(2, 2, n),) for n in (9, 6, 8, 11, 16)]
    check(f, *inputs, dynamic_shapes=({2: Dim("n", min=6, max=16)},))


def test_full_dynamic_shape_special_values():
    """full with a dynamic shape keeps the value and dtype of -inf, True, 2**40 and a size."""

    def f(x):
        shape = (x.shape[0], 2)
        return (
            torch.full(shape, float("-inf"), device=x.device),
            torch.full(shape, True, device=x.device),
            torch.full(shape, 2**40, device=x.device),
            torch.full(shape, 2**40 + 1, device=x.device),
            torch.full_like(x, -2.75, dtype=torch.int32),
            x.new_full(shape, x.shape[0]),
        )

    check(f, *[(torch.randn(n, 3),) for n in (4, 1, 7)], dynamic_shapes=({0: Dim("n", min=1, max=7)},))


def test_int64_beyond_32_bits():
    """int64 inputs, constants and results beyond 2**31, and beyond 2**53, stay exact."""

    def f(ids):
        return (
            ids + (2**33 + 1),
            ids * 3,
            ids // 1000,
            ids % 1009,
            ids > 2**32,
            ids.clamp(max=2**35 + 1),
            ids.sum(),
            ids.max(),
        )

    ids = torch.tensor([5, 2**31, 2**32, 2**32 + 1, -(2**40) - 3, 2**55 + 1])
    check(f, (ids,), (7 - ids,))


def test_arange_steps_and_dynamic_ends():
    """arange has the right length and dtype for float and negative steps, no elements, dynamic ends."""

    def f(x):
        n = x.shape[0]
        arange = functools.partial(torch.arange, device=x.device)
        return (
            arange(0.5, 4, 0.75) + x.sum(),
            arange(9, -2, -4),
            arange(3, 3),
            arange(n) * x,
            arange(1, n, 3),
            arange(n, 0, -2),
            arange(0, n, 0.5),
        )

    check(f, *[(torch.randn(n),) for n in (8, 5, 9, 13)], dynamic_shapes=({0: Dim("n", min=5, max=13)},))


def test_meshgrid_integer_ij_and_xy():
    """meshgrid keeps integer dtype and values, and xy order swaps only the first two axes."""

    def f(a, b, c):
        return torch.meshgrid(a, b, indexing="ij"), torch.meshgrid(a, b, c, indexing="xy")

    def make(n, m):
        return torch.arange(n) + 2**25 + 1, -torch.arange(m), torch.tensor([7, 11])

    dims = ({0: Dim("n", min=1, max=5)}, {0: Dim("m", min=1, max=6)}, None)
    check(f, make(3, 4), make(1, 1), make(5, 6), make(1, 6), dynamic_shapes=dims)


def test_division_family_signs():
    """fmod, remainder, floor, trunc and true division are right for every sign pair, int and float."""

    def f(a, b):
        def family(p, q):
            return torch.fmod(p, q), p % q, p // q, torch.div(p, q, rounding_mode="trunc"), p / q

        return family(a, b), family(a, -4), family(a * 0.75, b * 0.5), family(a * 0.75, -2.0)

    a = torch.tensor([11, -11, 11, -11, 12, -12, 0, -1])
    b = torch.tensor([4, 4, -4, -4, -4, 4, -3, 8])
    check(f, (a, b), (a.flip(0) * 5, -b))


def test_pow_integer_base():
    """pow of integers is exact and integral, with negative bases; a float exponent gives float."""

    def f(base, exponent):
        return base**2, base**3, base**0, base**exponent, 3**exponent, base.abs() ** 0.5

    base = torch.tensor([-3, -1, 0, 2, 7, 4099])
    exponents = [torch.tensor([5, 4, 0, 35, 11, 2]), torch.tensor([2, 7, 3, 0, 1, 3])]
    check(f, *[(base, e) for e in exponents])
