"""Small models in ONNX's text format, and ONNX Runtime as the judge of them."""

import numpy as np
import onnx
import onnxruntime
import torch

from tests.harness import TF32, assert_same


def model(text, opset=18, **weights):
    made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>\n{text}')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return made


def floats(*shape):
    return torch.randn(shape).numpy()


def session(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    given = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])


def random_inputs(source, **sizes):
    """Floats, and whole numbers from 1 to 3."""
    feed = {}
    for value in source.graph.input:
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        feed[value.name] = (floats(*shape) if dtype.kind == "f" else torch.randint(1, 4, shape).numpy()).astype(dtype)
    return feed


def assert_as_in_runtime(ours, source, feed, tolerance=TF32):
    results = ours(**feed)
    results = results if isinstance(results, tuple) else (results,)
    expected = session(source).run(None, feed)
    assert_same([*map(torch.as_tensor, results)], [torch.as_tensor(np.array(x)) for x in expected], tolerance)
