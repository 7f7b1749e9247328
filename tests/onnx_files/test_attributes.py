"""Random attributes for the ops that have many, translated and compared with ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest

from stretto.frontends.onnx import load
from tests.onnx_files.models import assert_as_in_runtime, floats


def some(draw, low, high, count=2):
    return [draw.randint(low, high) for _ in range(count)]


def window(draw):
    kernel = some(draw, 2, 4)
    explicit = {"pads": [draw.randrange(k) for k in kernel * 2]}
    padding = draw.choice([explicit, explicit, {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}])
    return {"kernel_shape": kernel, "strides": some(draw, 1, 2), **padding}


def pooling(draw):
    op, options = draw.choice(["MaxPool", "AveragePool"]), window(draw)
    options |= {"ceil_mode": draw.randint(0, 1)} if "pads" in options else {}
    return op, 19, [], options | ({"count_include_pad": draw.randint(0, 1)} if op == "AveragePool" else {})


def convolution(draw):
    op, options = draw.choice(["Conv", "ConvTranspose"]), window(draw)
    options |= {"dilations": some(draw, 1, 2)} if "pads" in options else {}
    return op, 19, [floats(2, 2, *options["kernel_shape"]), floats(2)], options


def resize(draw):
    mode = draw.choice(["nearest", "linear", "cubic"])
    ways = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    ways += ["half_pixel_symmetric"] * (mode != "nearest")  # That pair has a test of its own.
    options = {"mode": mode, "coordinate_transformation_mode": draw.choice(ways)}
    if mode == "nearest":
        options["nearest_mode"] = draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if draw.random() < 0.5 and mode != "nearest":  # The runtime breaks a nearest's ties by its own rounding.
        return "Resize", 19, [None, None, np.array([1, 2, *some(draw, 1, 20)])], options
    scales = np.float32([1, 1, *draw.choices([0.25, 0.5, 1, 2, 4] + [0.6, 1.5] * (mode != "nearest"), k=2)])
    return (
        ("Resize", 19, [None, scales], options)
        if draw.random() < 0.8 or mode == "cubic"
        else ("Resize", 10, [scales], {"mode": mode})
    )


def slicing(draw):
    bounds = [draw.choice([draw.randint(-14, 14), -(2**40), 2**40]) for _ in range(4)]
    return "Slice", 13, [*np.array([bounds[:2], bounds[2:], [-1, 2], draw.choices([1, 2, -1, -3], k=2)])], {}


def padding(draw):
    pads = np.array([0, 0, *some(draw, -1, 3), 0, 0, *some(draw, -1, 3)])
    return "Pad", 19, [pads], {"mode": draw.choice(["constant", "edge", "reflect", "wrap"])}


def build(op, opset, operands, options):
    constants = [onnx.numpy_helper.from_array(x, f"c{i}") for i, x in enumerate(operands) if x is not None]
    names = ["x", *("" if x is None else f"c{i}" for i, x in enumerate(operands))]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(op, names, ["y"], **options)], "g", [x], [y], constants)
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])


@pytest.mark.parametrize("family", [pooling, convolution, resize, slicing, padding])
def test_random_attributes(family):
    draw = random.Random(0)
    for _ in range(100):
        source, x = build(*family(draw)), floats(1, 2, *some(draw, 8, 12))
        assert_as_in_runtime(load(source), source, {"x": x}, 1e-4)


def test_a_nearest_that_lands_on_a_pixel_takes_that_pixel():
    """By the definition, output i lies at exactly 2i + 1. ONNX Runtime rounds some of those to just below."""
    options = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "floor"}
    halved = load(build("Resize", 19, [None, np.float32([0.5])], options))
    assert halved(np.arange(11, dtype=np.float32)).tolist() == [1, 3, 5, 7, 9]
