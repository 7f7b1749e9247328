"""Paddle programs that between them use every translated op. Each yields many results.

Only the oracle's process imports Paddle, and hands it over through `bind`. `ops` makes an op directly,
where no Python function saves it under that name.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

paddle = F = ops = None
RANGES = {"n": (1, 4), "h": (5, 12), "w": (5, 12)}
POINTS = [{"n": 2, "h": 7, "w": 10}, {"n": 1, "h": 5, "w": 5}, {"n": 4, "h": 12, "w": 9}]
CASES = {}


def bind(module):
    global paddle, F, ops
    paddle, F, ops = module, module.nn.functional, module.base.libpaddle.pir.ops


@dataclass
class Input:
    shape: str
    dtype: str = "float32"
    low: int = -9
    high: int = 9

    @property
    def sizes(self):
        return [size if size in RANGES else int(size) for size in self.shape.split()]

    def declared(self, dynamic):
        return [(-1 if dynamic else POINTS[0][size]) if size in RANGES else size for size in self.sizes]

    def ranges(self):
        return ",".join("{}={}..{}".format(size, *RANGES[size]) if size in RANGES else str(size) for size in self.sizes)

    def sample(self, point, random):
        shape = [point.get(size, size) for size in self.sizes]
        values = random.randint(self.low, self.high + 1, shape) if "int" in self.dtype else random.randn(*shape)
        return np.asarray(values, self.dtype)


@dataclass
class Case:
    function: Any
    inputs: dict
    fallbacks: tuple
    """The ops that may be left to PyTorch, because the data decides their results' sizes or their dtype is wide."""


@dataclass
class ByFormula:
    """An op for which Paddle has no CPU kernel, and its documented formula in ops that have one."""

    name: str
    operands: list
    attributes: dict
    formula: Any


def case(fallbacks=(), **inputs):
    def register(function):
        specs = {name: Input(spec) if isinstance(spec, str) else spec for name, spec in inputs.items()}
        CASES[function.__name__] = Case(function, specs, fallbacks)

    return register


def const(values, dtype="float32"):
    return paddle.assign(np.asarray(values, dtype))


def weight(*shape):
    return const(np.random.RandomState(sum(shape)).randn(*shape) * 0.4)


def each(module, names, x):
    return [getattr(module, name)(x) for name in names.split()]


def size(x, axis):
    return paddle.shape(x)[axis]


@case(x="n w", k=Input("1", "int64"))
def creation(x, k):
    n, place = size(x, 0), paddle.CPUPlace()
    for dtype in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32"):
        kind = paddle.pir.core.convert_np_dtype_to_dtype_(dtype)
        yield paddle.full([2, 3], 3, dtype), paddle.full([], 0, dtype), paddle.full([n, 2], 1, dtype)
        yield paddle.full_like(x, 1, dtype), paddle.full(paddle.shape(x), k.abs(), dtype)
        yield paddle.assign(x.abs().cast(dtype))
        if dtype not in ("uint8", "int16", "float16"):
            yield ops.assign_value([2, 2], kind, [1, 0, 0, 1], place)
    yield paddle.full([n], 1.2345, "bfloat16").cast("float32"), paddle.full_like(x, 0.1, "bfloat16").cast("float32")
    yield paddle.full([2], 1.2345, "bfloat16").cast("float32"), paddle.full([3], 0.1, "float16")
    yield paddle.full([2], 2**40 + 1, "int64") + k, paddle.full([0, 3], 1.0), paddle.full([n], n, "int32")
    yield ops.full_int_array([1, -2, 2**40], paddle.int64, place), const([1.5, -2]), const([[2**40], [3]], "int64")
    yield paddle.assign(x * 2, paddle.zeros_like(x)), const([True, False], "bool"), const(3, "int32")
    yield ops.full_batch_size_like(x, [3, 1, 2], paddle.float32, 2.5, 0, 1, place)
    for dtype in ("int32", "int64", "float32"):
        yield paddle.arange(5, dtype=dtype), paddle.arange(n, dtype=dtype), paddle.arange(1, size(x, 1), 3, dtype)
        yield paddle.arange(size(x, 1), 0, -2, dtype)
    yield paddle.arange(0, 1, 0.1, "float32"), paddle.arange(0.5, n.cast("float32"), 0.25, "float32")
    yield paddle.meshgrid(x[0], x[:, 0]) + paddle.meshgrid(paddle.arange(n), k, paddle.arange(2))
    yield paddle.linspace(-1, 2, size(x, 1).cast("int32")), paddle.linspace(0, 9, 4, "int64"), paddle.eye(3, 4)
    yield F.one_hot(x.argmax(1) % 3, 3), paddle.shape(paddle.empty([n, 2]) + 1)
    yield (
        paddle.shape(ops.empty_like(x, paddle.float32, place) + 1),
        ops.fill(x, 2.0),
        ops.share_data(x * 3),
        ops.share_data_(x * 4),
    )
    yield paddle.is_empty(x), F.sequence_mask(x.argmax(1), 6), ops.mean_all(x)
    yield ops.memcpy(x * 5, 0), paddle.static.Print(x[0, 0] * 6)


@case(x="n w", fallbacks=("aten.rand",))
def random_numbers(x):
    yield paddle.uniform(paddle.shape(x), min=2.0, max=2.9).floor() + x
    yield paddle.normal(5.0, 0.01, paddle.shape(x)).round()


@case(x="n w", k=Input("1", "int64", 2, 4), fallbacks=None)
def sized_by_data(x, k):
    yield paddle.masked_select(x, x > 0), paddle.nonzero(x > 0.5), x[x[:, 0] > 0]
    yield paddle.arange(k[0]), paddle.full([k[0], 2], 1.5), paddle.topk(x, k)[0], x[:, : k[0]]
    yield paddle.repeat_interleave(x[:, :2], paddle.concat([k, k - 1]), 1)
    yield paddle.full([2], 0.1, "float64"), paddle.arange(0, 1, 0.3, "float64"), paddle.full_like(x, 0.1, "float64")
    yield F.sequence_mask(k), F.interpolate(x.unsqueeze([1, 2]), scale_factor=[1.0, 1.37]), x[:, k[0]]
    yield const([0.1, 1e300], "float64"), paddle.assign(x.cast("float64")), paddle.full(paddle.shape(x), k, "float64")


@case(x="n 4 h w")
def sizes(x):
    shape = paddle.shape(x)
    n, h, w = shape[0], shape[2], shape[-1]
    real = w.cast("float32")

    def used(*counts):
        return [paddle.ones([count.cast("int64").reshape([])]) for count in counts]

    yield shape, ops.shape(x), paddle.numel(x), shape[::-1], h > w, real / 4, paddle.stack([n, h]).cast("float32")
    yield used(h + w, w - 2, h * n, w // 2, w % 3 + 1, paddle.maximum(h, w), paddle.minimum(h, w), shape[2:].prod())
    yield used(w / 2, real * 1.5, real / 3, paddle.ceil(real / 4), paddle.floor(real / n.cast("float32")))
    yield used(*paddle.unbind(shape), *paddle.split(shape, 4), paddle.gather(shape, const([2], "int64")))
    yield used(ops.increment(n, 2.0), h.unsqueeze(0).squeeze(0), paddle.numel(x) // w)
    yield paddle.logical_and(h >= w, paddle.logical_not(n == 1)), paddle.logical_or(h <= w, n != 2), h < w
    yield x.reshape(paddle.concat([shape[:2], (h * w).reshape([1])])), x.reshape([0, -1, w])
    yield paddle.zeros(paddle.static.setitem(paddle.static.setitem(paddle.shape(x), 1, 2), 3, h))


@case(x="n w", y="n w", i=Input("n w", "int64"), j=Input("w", "int32", 1, 4))
def elementwise(x, y, i, j):
    inside, positive, a, b = x.tanh() * 0.9, x.abs() + 0.1, x > 0, y > 0
    yield each(paddle, "abs asinh atan ceil cos cosh erf exp expm1 floor round", x)
    yield each(paddle, "sign sin sinh square tanh trunc", x)
    yield each(paddle, "acos asin atanh tan", inside)
    yield each(paddle, "log log2 log10 log1p reciprocal rsqrt sqrt", positive)
    yield paddle.acosh(positive + 1), paddle.isnan(x.sqrt()), paddle.isinf(1 / x.floor()), paddle.isfinite(x.log())
    yield paddle.round(i.cast("float32") / 2), paddle.round(x, 1), i.abs(), i.sign(), paddle.pow(i, 2), positive**1.5
    yield x + y[0], x - y, x * y, x / positive, paddle.pow(positive, y), paddle.atan2(x, y), x % positive
    yield paddle.maximum(x, y), paddle.minimum(x, y), paddle.fmax(x.sqrt(), y), paddle.fmin(x.sqrt(), y)
    k = j.cast("int64")
    yield i // k, i // -k, i % k, i % -k, ops.divide(i, k), paddle.pow(i, k), x // positive, i * 2**33 + k
    yield i == k, i != k, i < k, i <= k, i > k, i >= k, paddle.isclose(x, y, 0.5, 0.1)
    yield [f(a, b) for f in (paddle.logical_and, paddle.logical_or, paddle.logical_xor)] + [paddle.logical_not(a)]
    yield a & b, a | b, a ^ b, ~a, ~i, paddle.logical_and(i, k)
    yield paddle.scale(x, 2, 3), paddle.scale(x, 2, 3, False), paddle.scale(i, 2.5, 1.5), paddle.scale(x, y[0, :1])
    yield x.clip(-0.5, 0.25), x.clip(min=0), i.clip(max=3), j.clip(min=2), x.clip(-positive[0, :1], positive[0, :1])
    yield paddle.where(a, x, y), paddle.masked_fill(x, b, -2.0), paddle.add_n([x, y, x]), paddle.lerp(x, y, 0.3)
    yield (x * 3).cast("int32"), i.cast("bool"), a.cast("float32"), x.cast("float16"), ops.increment(x[0, 0], 1.5)


@case(x="n w", y="n w")
def in_place(x, y):
    """Each writes over a tensor of its own."""
    yield ops.abs_(x + 1), ops.add_(x + 2, y), ops.cast_(x + 3, paddle.int32), ops.elu_(x - 1, 0.5)
    yield ops.leaky_relu_(x - 2, 0.1), ops.sqrt_(x.abs()), ops.remainder_(x * 2, y.abs() + 1)
    yield ops.greater_equal_(x * 3, y), ops.less_equal_(x * 4, y), ops.logical_not_(x > 0)
    yield ops.logical_or_(x > 1, y > 0), ops.squeeze_(ops.unsqueeze_(x * 5, [1]), [1])
    later = x * 7
    yield ops.relu_(later) + later


@case(x="n 4 w")
def activations(x):
    x = x * 3
    yield each(F, "relu relu6 sigmoid silu swish hardswish log_sigmoid mish", x)
    yield each(F, "softsign tanhshrink gelu selu hardtanh hardshrink softshrink", x)
    yield F.celu(x, 0.7), F.elu(x, 0.7), F.selu(x, 1.5, 2.0), F.gelu(x, True), F.hardsigmoid(x, 0.3, 0.4)
    yield F.leaky_relu(x, 0.2), F.softplus(x, 2.0, 3.0), paddle.stanh(x, 0.5, 2.0), F.thresholded_relu(x, 0.5, -1.0)
    yield F.prelu(x, weight(1)), F.prelu(x, weight(4)), F.prelu(x.transpose([0, 2, 1]), weight(4), "NLC")
    yield (
        ops.prelu(x[:, :, :3].reshape([0, 4, 3]), weight(1, 4, 3), "NCHW", "element"),
        paddle.logit(F.sigmoid(x), 0.01),
    )
    yield F.softmax(x, 1), F.softmax(x), F.log_softmax(x, 0), F.maxout(x.unsqueeze(2), 2), ops.swiglu(x, x + 1)
    yield [F.dropout(x, 0.3, training=False, mode=mode) for mode in ("upscale_in_train", "downscale_in_infer")]


@case(x="n 4 w", i=Input("n w", "int32"))
def reductions(x, i):
    for f in (paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.prod, paddle.logsumexp):
        yield f(x), f(x, [0, -1], keepdim=True), f(x, 1)
    yield (
        paddle.amax(x, 2),
        paddle.amin(x, 0),
        i.sum(1),
        ops.mean(i, [1], False),
        i.max(0),
        (x > 0).sum(),
        x[0, 0, 0].sum(),
    )
    yield paddle.all(x > -1, 1), paddle.any(x > 1, [0, 2], True), paddle.all(x > -9), paddle.sum(i, 0, "float32")
    yield [paddle.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, np.inf)] + [paddle.linalg.vector_norm(x, 2)]
    yield paddle.linalg.norm(x, "fro", [1, 2]), paddle.var(x, 2), F.normalize(x)
    yield x.argmax(1), x.argmin(-1, keepdim=True, dtype="int32"), x.argmax(), x.argmin(keepdim=True)
    yield x.cumsum(-1), x.cumsum(), ops.cumsum(i, 1, False, False, False), ops.cumsum(x, 2, False, True, True)
    yield x.cumprod(1), ops.cumprod(x, 1, True, True)
    yield x.argsort(), x.sort(1, descending=True), i.argsort(stable=True), *x.topk(3), *x.topk(2, 1, largest=False)


@case(x="n 4 h w")
def layout(x):
    n, last = size(x, 0), x.transpose([0, 2, 3, 1])
    yield x.reshape([0, 2, 2, -1]), x.flatten(1, 2), x[0, 0, 0, 0].flatten(), last, ops.transpose(x, [1, 0, 2, 3])
    yield x.unsqueeze([0, -1, 2]), x[:, :1].squeeze([1, 2]) if x.shape[2] > 0 else x[:, :1].squeeze(1)
    yield x[:1, :1, :2, :3].reshape([1, 2, 1, 3]).squeeze(), x[:, :1].expand([2, -1, 3, -1, -1]), x[:, :1].expand_as(x)
    yield x[0, 0].tile([2, 1, 2]), x.tile([n]), x.repeat_interleave(2, 1), *paddle.broadcast_tensors([x[:, :1], x[0]])
    yield paddle.concat([x, x[:, :1]], 1), paddle.concat([x, x], -1), paddle.stack([x, x * 2], -1)
    yield x.split([1, -1, 2], 1) + x.split(2, 1) + x.split([2, -1], 3) + x.unbind(1) + paddle.unstack(x, 1)
    yield x.flip([0, -1]), x.roll([1, -2], [1, 3]), x.roll(3), x.tril(1), x.triu(-1), x.diagonal(1, 2, 3)
    yield ops.pad(x, [0, 0, 1, 0, 2, 1, 0, 3], 1.5), F.pad(last, [1, 2, 0, 1], data_format="NHWC")
    yield [F.pad(x, [1, 2, 3, 0], mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular")]
    yield (
        F.pixel_shuffle(x, 2),
        F.pixel_shuffle(last, 2, "NHWC"),
        F.pixel_unshuffle(x[:, :, :4, :4].reshape([0, 4, 4, 4]), 2),
    )
    yield F.channel_shuffle(x, 2), ops.shuffle_channel(x, 2), F.temporal_shift(paddle.concat([x, x + 1, x + 2]), 3)


@case(x="n h w", i=Input("3", "int64", -5, 4), rows=Input("n 2", "int32", 0, 4))
def indexing(x, i, rows):
    put, unique = paddle.static.setitem, const([3, 0], "int64")
    yield x[0], x[:, -1], x[:, 1:-1, 2:], x[-1, :, -2], x[:, :100], x[:, size(x, 0) :], x[:, size(x, 1) - 2]
    yield x[:, ::2, 1::3], x[:, ::-1], x[:, -2::-2, 3:0:-1], x[:, None, 0, ::2], x[:, i], x[:, i, i]
    yield paddle.gather(x, i, 1), paddle.gather(x, i[0], 2), paddle.index_select(x, i, -1)
    yield paddle.gather_nd(x[0], rows), paddle.gather_nd(x.transpose([1, 2, 0]), i.reshape([3, 1]))
    yield ops.take_along_axis(x, x[:, :3].argsort(1) - 2, 1), paddle.index_sample(x[:, 0], rows)
    yield F.embedding(rows, weight(5, 3)), F.embedding(rows % 3, weight(5, 3), padding_idx=1)
    yield put(x + 1, (slice(None), 1), 5.0), put(x + 2, (-1, slice(1, None, 2), slice(None, 3)), x[0, 0, :3])
    yield put(x + 3, (slice(None), slice(None, None, -2)), -1.0), put(x + 4, (slice(None), None, -1), x[:, :1])
    yield ops.set_value(x, [0], [2], [1], [2], [], [], [2], [1.0, 2.0])
    yield ops.set_value_with_tensor(x, x[:, :, 0], [1], [2], [1], [2], [2], [])
    yield ops.set_value_(x * 2, [0], [1], [1], [1], [1], [], [1], [7.0])
    yield ops.set_value_with_tensor_(x * 3, x[:, 1], [0], [1], [1], [1], [1], [])
    yield paddle.index_put(x[0], [unique, unique], weight(2)), paddle.index_put(x[0], [i, i], weight(3), True)
    yield paddle.index_put(x, [x > 0], const([2.0])), paddle.index_add(x, i.abs() % 5, 1, x[:, :3])
    yield paddle.scatter(x[0], unique, x[0, :2] * 2), paddle.scatter(x[0], i.abs() % 2, x[0, :3], overwrite=False)
    yield paddle.scatter_nd_add(x[0], rows, x[:, 0, 0])
    yield [
        ops.put_along_axis(x[0, :2], unique.reshape([2, 1]), weight(2, 1), 1, how, True) for how in ("assign", "add")
    ]


@case(x="n 4 h w")
def products_and_norms(x):
    flat, last, scale, bias = x[:, :, 0], x.transpose([0, 2, 3, 1]), weight(4), weight(4) + 1
    yield paddle.matmul(x, x, transpose_y=True), paddle.matmul(flat, weight(4, 3), True), paddle.matmul(last, scale)
    yield paddle.bmm(flat, flat.transpose([0, 2, 1])), paddle.mv(last[0, 0], scale), paddle.dot(flat[0], flat[0])
    yield paddle.einsum("bchw,bdhv->bwv", x, x[:, :2]), paddle.addmm(weight(1, 3), last[0, 0], weight(4, 3), 0.5, 2.0)
    yield ops.linear_v2(last, weight(4, 3), weight(3), False)
    yield (
        F.batch_norm(x, scale + 2, bias.abs(), scale, bias),
        F.batch_norm(last, scale * 2, bias * bias, data_format="NHWC"),
    )
    for op in (ops.batch_norm, ops.batch_norm_):
        yield op(x, scale + 3, bias * 2, scale, bias, True, 0.9, 1e-3, "NCHW", False, False)[0]
    yield F.layer_norm(last, [4], scale, bias), F.layer_norm(last[:, :, :2].reshape([0, 0, 2, 4]), [2, 4], weight(8))
    yield F.group_norm(x, 2, 1e-3, scale, bias), F.group_norm(last, 2, data_format="NHWC")
    yield F.instance_norm(x, weight=scale, bias=bias), F.instance_norm(flat)
    yield ops.affine_channel(x, scale, bias, "NCHW"), ops.affine_channel(last, scale, bias, "NHWC")
    attributes, operands = {"is_test": True, "epsilon": 1e-5}, [x, scale + 4, bias * 3, scale, bias]
    yield ByFormula("sync_batch_norm_", operands, attributes, F.batch_norm(*operands))
    yield paddle.matmul(last, paddle.inverse(weight(4, 4) + paddle.eye(4)))
    for keys, causal in ((last, False), (last, True), (paddle.concat([last, last * 2], 1), True)):
        q, k = (y[:, :, :2].reshape([0, 0, 2, 4]) for y in (last, keys))
        scores = paddle.einsum("bqhd,bkhd->bhqk", q, k) / 2
        hidden = paddle.arange(size(k, 1)) > (paddle.arange(size(q, 1)) + size(k, 1) - size(q, 1)).unsqueeze(1)
        formula = paddle.einsum("bhqk,bkhd->bqhd", F.softmax(scores - 1e9 * causal * hidden.cast("float32")), k + 1)
        yield ByFormula("flash_attn", [q, k, k + 1], {"causal": causal}, formula)
    for mode, kept in (("upscale_in_train", 1.0), ("downgrade_in_infer", 0.75)):
        formula = F.layer_norm(last * last + (last + bias) * kept, [4], scale, bias, 1e-4)
        attributes = {"dropout_rate": 0.25, "is_test": True, "dropout_implementation": mode, "ln_epsilon": 1e-4}
        operands = [last, last * last, bias, scale, bias]
        yield ByFormula("fused_bias_dropout_residual_layer_norm", operands, attributes, formula)


@case(x="n 4 h w")
def convolutions(x):
    w, last, cube = weight(4, 4, 3, 3), x.transpose([0, 2, 3, 1]), x.reshape([0, 2, 2, size(x, 2), size(x, 3)])
    yield (
        F.conv2d(x, w, weight(4), 2, 1),
        F.conv2d(x, w, padding=[0, 1, 2, 0], dilation=2),
        F.conv2d(x, w, padding="VALID"),
    )
    yield F.conv2d(x, w, stride=2, padding="SAME"), F.conv2d(x, weight(2, 4, 2, 4), padding="SAME", dilation=2)
    yield F.conv2d(last, weight(6, 2, 1, 3), groups=2, data_format="NHWC"), F.conv1d(x[:, :, 0], weight(3, 4, 2))
    yield ops.depthwise_conv2d(x, weight(4, 1, 3, 3), [1, 2], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW")
    yield F.conv3d(cube, weight(3, 2, 2, 3, 3), padding=1), F.conv3d_transpose(cube, weight(2, 3, 2, 2, 3), stride=2)
    yield (
        F.conv2d_transpose(x, w, stride=2, padding=1, output_padding=1),
        F.conv2d_transpose(x, w, padding=[0, 1, 2, 0]),
    )
    yield F.conv2d_transpose(last, w, stride=2, padding="SAME", data_format="NHWC")
    yield F.conv2d_transpose(x[:, :, :4, :4].reshape([0, 4, 4, 4]), w, stride=2, output_size=[10, 9])
    yield ops.depthwise_conv2d_transpose(x, weight(4, 1, 2, 2), [2, 2], [0, 0], [], [], "EXPLICIT", 4, [1, 1], "NCHW")
    attributes = {"strides": [1, 1], "paddings": [1, 1], "dilations": [1, 1], "groups": 1, "activation": "relu"}
    formula = F.relu(F.conv2d(x, w, weight(4), padding=1) + x)
    yield ByFormula("fused_conv2d_add_act", [x, w, weight(4), x], attributes, formula)
    offset, mask = F.conv2d(x, weight(36, 4, 3, 3), None, 2, 1), F.sigmoid(F.conv2d(x, weight(18, 4, 3, 3), None, 2, 1))
    yield ops.deformable_conv(x, offset, weight(6, 2, 3, 3), mask, [2, 2], [1, 1], [1, 1], 2, 2, 1)
    yield ops.deformable_conv(x, offset[:, :18], w, None, [2, 2], [2, 2], [2, 2], 1, 1, 1)
    yield F.unfold(x, [2, 3], 2, [1, 0, 2, 1])


@case(x="n 2 h w")
def pooling(x):
    last, cube = x.transpose([0, 2, 3, 1]), x.unsqueeze(1)
    for pool in (F.max_pool2d, F.avg_pool2d):
        yield pool(x, 3, 2, 1), pool(x, 2, ceil_mode=True), pool(x, 3, 2, "SAME"), pool(last, 2, data_format="NHWC")
        yield pool(x, 3, 1, 2), pool(x, 3, 2, [0, 1, 2, 0]), pool(x[:, :, :2].reshape([0, 2, 2, -1]), [3, 2])
    yield F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False)
    yield F.avg_pool2d(x, 3, 2, [0, 1, 2, 0], exclusive=False), F.avg_pool2d(x, 3, 1, 1, exclusive=False)
    yield F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, [3, 2]), F.adaptive_max_pool2d(x, 2)
    yield F.max_pool2d(x, 2, return_mask=True)
    yield ops.pool2d(x, [1, 1], [1, 1], [0, 0], False, True, "NCHW", "max", True, False, "EXPLICIT")
    yield F.max_pool3d(cube, 2), F.avg_pool3d(cube, [1, 3, 3], 2, [0, 1, 1]), F.adaptive_avg_pool3d(cube, 1)


@case(x="n 2 h w", grid="n 3 4 2")
def sampling(x, grid):
    resize, doubled = F.interpolate, paddle.shape(x)[2:] * 2
    for mode in ("nearest", "bilinear", "bicubic"):
        yield resize(x, scale_factor=2, mode=mode), resize(x, [4, 16], mode=mode), resize(x, [1, 1], mode=mode)
        yield resize(x, scale_factor=[1.5, 0.75], mode=mode)
    yield resize(x, doubled), resize(x, [size(x, 3), 8], mode="bilinear"), resize(x, [6, 7], None, "bilinear", True)
    yield resize(x, [6, 7], None, "bilinear", align_mode=1), resize(x, None, 1.5, "bilinear", align_mode=1)
    yield resize(x.transpose([0, 2, 3, 1]), scale_factor=2, mode="bilinear", data_format="NHWC")
    yield ops.nearest_interp(x, None, None, None, "NCHW", -1, 9, 17, [], "nearest", True, 1)
    yield resize(x[:, :, 0], [8], mode="linear", data_format="NCW")
    yield resize(x.unsqueeze(1), [3, 4, 6], mode="trilinear", data_format="NCDHW")
    yield [F.grid_sample(x, grid, padding_mode=mode) for mode in ("zeros", "border", "reflection")]
    yield F.grid_sample(x, grid, "nearest", align_corners=False)
    yield [
        F.affine_grid(grid[:, :, 0].transpose([0, 2, 1]), [size(x, 0), 2, 4, 5], corners) for corners in (True, False)
    ]


@case(x="n 14 h w", corners="n 3 4", image=Input("n 2", "int32", 100, 300))
def detection(x, corners, image):
    yield ops.anchor_generator(x, [32.0, 64.0], [0.5, 1.0, 2.0], [0.1, 0.1, 0.2, 0.2], [16.0, 8.0], 0.5)
    yield paddle.vision.ops.yolo_box(x, image, [10, 13, 16, 30], 2, 0.4, 32, scale_x_y=1.05)
    yield paddle.vision.ops.yolo_box(x, image, [10, 13, 16, 30], 1, 0.4, 8, False, iou_aware=True, iou_aware_factor=0.3)
    start = corners[:, :, :2] * 4 + 4
    boxes = paddle.concat([start, start + corners[:, :, 2:].abs() * 20], 2).reshape([-1, 4])
    counts = paddle.full([size(x, 0)], 3, "int32")
    for samples, aligned in ((2, True), (-1, True), (0, False)):
        yield paddle.vision.ops.roi_align(x[:, :2], boxes, counts, (2, 3), 0.5, samples, aligned)


@case(corners="n 40 4", scores="n 3 40", fallbacks=("stretto.multiclass_nms",))
def suppression(corners, scores):
    boxes = paddle.concat([corners[:, :, :2], corners[:, :, :2] + corners[:, :, 2:].abs() * 4], 2)
    yield ops.multiclass_nms3(boxes, scores, None, 0.0, 15, 12, 0.2, True, 1.0, -1)
    yield ops.multiclass_nms3(boxes * 3, scores, None, -0.5, -1, -1, 0.7, False, 0.9, 0)
    yield ops.multiclass_nms3(boxes, scores, None, 100.0, 10, 10, 0.3, True, 1.0, 0)
    centre, side = corners[:, :, :2] * 50 + 300, corners[:, :, 2:] * 40
    across = side.flip(2) * const([0.6, -0.6])
    turned = [centre + side + across, centre + side - across, centre - side - across, centre - side + across]
    dented = [
        turned[0],
        centre + side / 4,
        *turned[1:3],
        centre - side / 2,
        turned[3],
        centre + across / 3,
        centre + across,
    ]
    upright = paddle.index_select(boxes.floor(), const([0, 1, 2, 1, 2, 3, 0, 3], "int64"), 2)
    for polygons in (paddle.concat(turned, 2), paddle.concat(dented, 2), upright):
        yield ops.multiclass_nms3(polygons, scores, None, 0.0, -1, -1, 0.13, False, 1.0, -1)
    own = paddle.stack([boxes, boxes + 1, boxes * 2], 2).reshape([-1, 3, 4])
    counts = paddle.full([size(boxes, 0)], 40, "int32")
    for most in (9, -1):
        yield ops.multiclass_nms3(
            own, scores.transpose([0, 2, 1]).reshape([-1, 3]), counts, 0.0, -1, most, 0.3, False, 1.0, 2
        )


@case(corners="n 40 4", scores="n 3 40", fallbacks=("stretto.", "aten.squeeze", "aten.to"))
def other_suppression(corners, scores):
    boxes = paddle.concat([corners[:, :, :2], corners[:, :, :2] + corners[:, :, 2:].abs() * 4], 2)
    yield ops.matrix_nms(boxes, scores, 0.1, 15, 12, 0.2, False, 2.0, -1, True)
    yield ops.matrix_nms(boxes * 3, scores, 0.5, -1, -1, 0.4, True, 1.5, 1, False)
    yield ops.nms(boxes[0], 0.2)


@case(x="n 2 4 6", m="n 4")
def rarer_ops(x, m):
    image, vision = paddle.zeros([1, 1, 32, 60]), paddle.vision.ops
    yield vision.prior_box(x, image, [4.0, 8.0], [9.0, 20.0], [2.0, 1.0], flip=True, clip=True)
    yield vision.prior_box(x, image, [4.0], [9.0], [3.0], steps=[8.0, 4.0], min_max_aspect_ratios_order=True)
    priors, boxes = const([[0, 1, 4, 3], [2, 2, 5, 9]]), paddle.concat([m[:, :2], m[:, :2] + m[:, 2:].abs() + 1], 1)
    yield vision.box_coder(priors, [0.1, 0.1, 0.2, 0.2], boxes, box_normalized=False)
    yield vision.box_coder(priors, priors / 9, x[:, :, :, 0], "decode_center_size")
    yield vision.box_coder(boxes, [0.1, 0.1, 0.2, 0.2], x[:, :, :, 0], "decode_center_size", False, 1)
    yield (
        F.bilinear(m, m + 1, weight(3, 4, 4), weight(1, 3)),
        paddle.baddbmm(x[:, 0], x[:, 0, :, :4], x[:, 1], 0.5, 2.0),
    )
    yield (
        F.rrelu(x, training=False),
        ops.norm(x, 1, 1e-3, False)[0],
        paddle.copysign(m, m - 1),
        paddle.equal_all(m, m.abs()),
    )
    yield ops.spectral_norm(weight(3, 4, 2), weight(4), weight(6), 1, 2, 1e-12), paddle.dist(m, m * m, 3.0)
    yield (
        *x.kthvalue(2),
        paddle.searchsorted(const([-1, 0, 0.5]), m),
        x.trace(1, 2, 3),
        paddle.crop(x, [-1, 1, 2, -1], [0, 1, 1, 2]),
    )
    yield paddle.diag(m[0], 1, 2.0), paddle.diag(x[0, 0], 1), paddle.diag_embed(m, -1)
    yield F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2), F.adaptive_max_pool3d(x.unsqueeze(1), [1, 2, 3])
    attributes = {"trans_x": False, "trans_y": True, "activation": "relu"}
    formula = F.relu(paddle.matmul(m, weight(3, 4), transpose_y=True) + weight(3))
    yield ByFormula("fused_gemm_epilogue", [m, weight(3, 4), weight(3)], attributes, formula)
    yield paddle.nn.RNN(paddle.nn.GRUCell(6, 3))(x[:, 0])


@case(x="n w 3", lengths=Input("n", "int64", 1, 5))
def recurrent(x, lengths):
    for layer, given in (
        (paddle.nn.LSTM(3, 4, 2, "bidirect"), None),
        (paddle.nn.GRU(3, 4), None),
        (paddle.nn.SimpleRNN(3, 4, activation="relu"), None),
        (paddle.nn.LSTM(3, 4, 1, "bidirect"), lengths),
        (paddle.nn.GRU(3, 4, 2), lengths),
    ):
        layer.eval()
        y, state = layer(x, sequence_length=None if given is None else given.cast("int32"))
        yield y, *(state if isinstance(state, tuple | list) else [state])


@case(x="n w")
def control_flow(x):
    cond, loop, zero = paddle.static.nn.cond, paddle.static.nn.while_loop, paddle.zeros([], "int64")
    width, w = size(x, 1), paddle.create_parameter([3], "float32")
    yield (
        cond(x.sum() > 0, lambda: x * 2 + paddle.ones([width]), lambda: x),
        cond(x[0, 0] > 0, lambda: x + w[0], lambda: -x),
    )
    yield cond((w * w).sum() > 0, lambda: x + 1, lambda: paddle.linalg.det(x[:1, :1]) + x)
    yield loop(lambda i, y: i < width, lambda i, y: (i + 1, y * 0.5 + x), [zero + 0, x * 1])
    yield loop(lambda y: y.abs().max() < 20, lambda y: [y * 2], [x * 1])
    yield loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + x[:, i].unsqueeze(1)), [zero + 0, x * 1])[1]
    outer, counted = x * 3, x * 4

    def overwrite():
        ops.relu_(outer)

    def count(i):
        ops.add_(counted, x)
        return [i + 1]

    cond(x[0, 1] > 0, overwrite, lambda: None)
    yield outer + 1, counted + loop(lambda i: i < width, count, [zero + 0])[0].cast("float32") * 0
    array = paddle.tensor.create_array("float32")
    for index in range(2):
        paddle.tensor.array_write(x + index, paddle.full([1], index, "int64"), array)
    yield paddle.tensor.array_read(array, paddle.full([1], 1, "int64")) * paddle.tensor.array_length(array).cast(
        "float32"
    )
    yield array[0] + 1
    yield paddle.tensor.manipulation.tensor_array_to_tensor(array, 0, use_stack=True)[0]


def legacy(x):
    y = paddle.static.nn.batch_norm(paddle.static.nn.conv2d(x, 4, 3, act="relu"), is_test=True)
    y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2).transpose([0, 2, 3, 1]).reshape([size(x, 0), 144])
    return [F.softmax(paddle.static.nn.fc(F.dropout(y, 0.5, training=False), 5)), y[:, :3].unsqueeze(1) * 2]
