"""What the node tests leave out: dynamic sizes, nested graphs, and old opsets."""

import numpy as np
import pytest

import stretto
from stretto.frontends.onnx import load
from tests.onnx_files.models import assert_as_in_runtime, floats, model, random_inputs

SIZES = [{"n": 2, "m": 7}, {"n": 1, "m": 4}, {"n": 3, "m": 12}]
SHAPES = {"n": "1..3", "m": "4..12"}


def sizes_as_data():
    """As PyTorch's exporter writes `pad`, `expand` and `view`."""
    return model("""g (float[n, m] x) => (float padded, float wide, float back, float steps, int64 half)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] far = {-9223372036854775807},
         int64[2] pairs = {-1, 2}, int64[1] five = {5}, int64 first = {1}, float start = {0}, float step = {2}> {
        shape = Shape(x)  m = Gather(shape, one)  less = Sub(m, five)
        listed = Concat<axis = 0>(one, less, zero, zero)
        table = Reshape(listed, pairs)  flipped = Slice(table, last, far, zero, last)
        columns = Transpose(flipped)  pads = Reshape(columns, last)  padded = Pad(x, pads)
        wanted = Concat<axis = 0>(m, last, m)  kept = Equal(wanted, last)  target = Where(kept, one, wanted)
        wide = Expand(x, target)  back = Slice(x, m, zero, one, last)
        length = Gather(shape, first)  limit = Cast<to = 1>(length)  steps = Range(start, limit, step)
        half = Div(less, five)
    }""")


def windows():
    text = """g (float[n, 2, m, 9] x) => (float same, float most, float mean, float up, float edge)
        <int64[8] pads = {0, 0, 2, 1, 0, 0, 1, 3}> {
        same = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
        most = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [0, 1, 1, 0], ceil_mode = 1>(x)
        mean = AveragePool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(x)
        up = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1]>(x, w, b)
        edge = Pad<mode = "reflect">(x, pads)
    }"""
    return model(text, w=floats(2, 2, 3, 3), b=floats(2))


def resizing():
    return model("""g (float[n, 2, m, 6] x) => (float twice, float odd, float fitted, float soft)
        <float[4] two = {1, 1, 2, 2}, float[4] some = {1, 1, 1.5, 0.75}, int64[2] sides = {5, 4}> {
        twice = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", two)
        odd = Resize<mode = "linear">(x, "", some)
        front = Shape<end = 2>(x)  sizes = Concat<axis = 0>(front, sides)
        fitted = Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(x, "", "", sizes)
        soft = Resize<mode = "cubic", coordinate_transformation_mode = "asymmetric">(x, "", "", sizes)
    }""")


def branches():
    return model("""g (float[n, m] x) => (float by_data, float by_size) <float zero = {0}, int64[1] one = {1}> {
        total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
        by_data = If(positive) <then_branch = a () => (float y) { y = Add(x, total) },
                                else_branch = b () => (float z) { z = Neg(x) }>
        n = Shape<end = 1>(x)  lone = Equal(n, one)
        by_size = If(lone) <then_branch = c () => (float u) { u = Relu(x) },
                            else_branch = d () => (float v) { v = Sigmoid(x) }>
    }""")


def loop_over_a_size():
    return model("""g (float[n, m] x) => (float last, float rows) <int64 one = {1}, bool go = {1}> {
        shape = Shape(x)  m = Gather(shape, one)  first = Gather<axis = 1>(x, one)
        last, rows = Loop(m, go, first) <body = b (int64 i, bool c, float[n] s) => (bool d, float[n] t, float[n] r) {
            d = Identity(c)  column = Gather<axis = 1>(x, i)  t = Add(s, column)  r = Tanh(t)
        }>
    }""")


def loop_until_the_data_says():
    return model("""g (float[n, m] x) => (float last, float rows) <bool go = {1}, float top = {40}> {
        last, rows = Loop("", go, x) <body = b (int64 i, bool c, float[n, m] s) => (bool d, float[n, m] t, float r) {
            t = Add(s, s)  size = Abs(t)  r = ReduceMax<keepdims = 0>(size)  d = Less(r, top)
        }>
    }""")


def scan():
    return model("""g (float[n, m] x) => (float last, float rows) <int64 one = {1}> {
        first = Gather<axis = 1>(x, one)
        last, rows = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = b (float[n] s, float[n] e) => (float[n] t, float[n] r) {
            t = Add(s, e)  r = Mul(t, first)
        }>
    }""")


def recurrent():
    text = """g (float[m, n, 3] x, int32[n] lengths) => (float a, float h, float c, float b, float k) {
        a, h, c = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, bias)
        b, k = GRU<hidden_size = 2, direction = "reverse">(x, v, s, "", lengths)
    }"""
    return model(text, w=floats(2, 8, 3), r=floats(2, 8, 2), bias=floats(2, 16), v=floats(1, 6, 3), s=floats(1, 6, 2))


def functions():
    """The model's own, one within another, and one that ONNX defines."""
    return model(
        """g (float[n, 2, m, 4] x) => (float y, float z, float attended) {
            y = own.Twice<slope = 0.5>(x)  z = own.Twice(x)  attended = Attention<is_causal = 1>(x, y, z)
        }
        <domain: "own", opset_import: ["": 23, "own": 1]>
        Twice <slope: float = 0.25> (a) => (c) { b = own.Once<k: float = @slope>(a)  c = own.Once(b) }
        <domain: "own", opset_import: ["": 23]>
        Once <k> (a) => (b) { b = LeakyRelu<alpha: float = @k>(a) }""",
        opset=23,
    )


def quantised():
    text = """g (float[n, m, 300] x) => (float y, int32 sums) <float scale = {0.03125}, int8 zero = {3}> {
        q = QuantizeLinear(x, scale, zero)  near = DequantizeLinear(q, scale, zero)
        weight = DequantizeLinear<axis = 1>(w, scales)  y = MatMul(near, weight)
        sums = MatMulInteger(q, w, zero)
    }"""
    return model(text, w=(floats(300, 9) * 40).clip(-127, 127).astype(np.int8), scales=abs(floats(9)) / 1000)


def opset_9():
    return model(
        """g (float[n, 2, m, 3] x) => (float soft, float part, float a, float b, float up, float top, int64 places)
        <float[4] two = {1, 1, 2, 2}> {
        soft = Softmax(x)  cut = Slice<starts = [1], ends = [-1], axes = [2]>(x)  held = Clip<min = -0.5>(cut)
        wide = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(held)  part = Unsqueeze<axes = [0]>(wide)
        a, b = Split<axis = 3, split = [1, 2]>(x)  up = Upsample<mode = "linear">(x, two)
        top, places = TopK<k = 2, axis = 2>(x)
    }""",
        opset=9,
    )


def selections():
    return model("""g (float[n, m] x, float[n, m, 4] boxes) => (float y, int64 kept)
        <float zero = {0}, int64[1] one = {1}, int64[1] two = {2}, float[1] overlap = {0.125}> {
        mask = Greater(x, zero)  found = NonZero(mask)  places = Transpose(found)
        picked = GatherND(x, places)  roots = Sqrt(picked)  y = ScatterND(x, places, roots)
        scores = Unsqueeze(x, one)  kept = NonMaxSuppression(boxes, scores, two, overlap)
    }""")


IN_ENGINES = [
    sizes_as_data,
    windows,
    resizing,
    branches,
    loop_over_a_size,
    scan,
    recurrent,
    functions,
    quantised,
    opset_9,
]
CASES = [*IN_ENGINES, loop_until_the_data_says, selections]


@pytest.mark.parametrize("case", CASES)
def test_translated(case):
    source = case()
    for sizes in SIZES:
        assert_as_in_runtime(load(source), source, random_inputs(source, **sizes))


@pytest.mark.parametrize("case", CASES)
def test_compiled(case):
    source = case()
    fast = stretto.compile(source, shapes=SHAPES, fallback=case not in IN_ENGINES)
    for sizes in SIZES:
        assert_as_in_runtime(fast, source, random_inputs(source, **sizes))


def test_products_of_integers_stay_exact_in_fp16():
    source = model("g (uint8[3, 600] a) => (int32 y) { y = MatMulInteger(a, b) }", b=np.full((600, 2), 255, np.uint8))
    assert (stretto.compile(source, precision="fp16")(np.full((3, 600), 253, np.uint8)) == 600 * 255 * 253).all()


def test_four_bit_weights_in_blocks():
    source = model(
        """g (float[2, 4] x) => (float y) <float[2, 2] scales = {1, 2, 3, 4}> {
            w = DequantizeLinear<axis = 1, block_size = 2>(packed, scales)  y = Add(x, w)
        }""",
        opset=21,
    )
    source.graph.initializer.add(name="packed", data_type=22, dims=[2, 4], raw_data=bytes([0x78, 0x1F, 0x20, 0xE3]))
    assert stretto.compile(source)(np.zeros((2, 4), np.float32)).tolist() == [[-8, 7, -2, 2], [0, 6, 12, -8]]
