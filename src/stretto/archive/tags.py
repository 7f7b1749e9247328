"""The names that saved files use for classes and fields. They never change, whatever the code calls things.

After renaming a field, write it here as `name_in_files=attribute`. After adding a class, or a field with a
default, list it here and pin it with `python -m tests.archive.keep names`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stretto.graph import aten, sizes
from stretto.program import report, signature, steps, tree
from stretto.targets import interface
from stretto.targets.kernels.decoding import mixture
from stretto.targets.pytorch import step as pytorch
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt import step as tensorrt
from stretto.targets.tensorrt.layers import control, dtypes, graph, sampling

_TAGS: dict[str, tuple[type | int, str]] = {
    # The program.
    "Program": (steps.Program, "signature variants refusals state tensorrt report listed buckets kernels skip_padding"),
    "Variant": (steps.Variant, "condition constants state steps checks writes outputs tree"),
    "Signature": (signature.Signature, "positional defaults arguments inputs ordered distinct outputs"),
    "Input": (signature.Input, "name dtype shape value"),
    "Tree": (tree.Tree, "kind cls keys children context"),
    "Symbol": (sizes.Symbol, "name low high tuned"),
    "Call": (sizes.Call, "function args"),
    # Its report.
    "Report": (report.Report, "engines fallbacks inputs precision tensorrt notes buckets unpadded blocks"),
    "BlocksReport": (report.BlocksReport, "engine sizes tensorrt_seconds kernels_seconds runs_on"),
    "EngineReport": (report.EngineReport, "ops layers plan_bytes build_seconds condition"),
    "BucketReport": (report.BucketReport, "engine sizes"),
    "Fallback": (report.Fallback, "op reason source"),
    # Its steps.
    "Slot": (interface.Slot, "index dtype copy"),
    "ControlStep": (steps.ControlStep, "kind args outputs measures blocks"),
    "TorchStep": (pytorch.TorchStep, "op args outputs measures"),
    "EngineStep": (tensorrt.EngineStep, "graph plan inputs outputs left_out padding buckets covered choices"),
    "Choice": (tensorrt.Choice, "ranges platform tensorrt_seconds kernels_seconds tiles engines"),
    "Outline": (tensorrt.Outline, "products has_control_flow"),
    "Bucket": (tensorrt.Bucket, "ranges listed plan kernels platform"),
    "Padding": (tensorrt.Padding, "sizes weights unpadded"),
    "SharedWeight": (tensorrt.SharedWeight, "constant order"),
    "Unpadded": (tensorrt.Unpadded, "symbol layer reason source"),
    # The layer graph.
    "Graph": (graph.Graph, "inputs layers outputs"),
    "Layer": (graph.Layer, "op inputs outputs origin"),
    "Tensor": (graph.Tensor, "dtype shape"),
    "DType": (dtypes.DType, "value"),
    "Activation": (layers.Activation, "function alpha beta"),
    "Binary": (layers.Binary, "function"),
    "Cast": (layers.Cast, "dtype"),
    "Concat": (layers.Concat, "axis"),
    "Constant": (layers.Constant, "dtype shape data"),
    "Conv": (layers.Conv, "stride before after dilation groups"),
    "CumSum": (layers.CumSum, "axis"),
    "Gather": (layers.Gather, "axis"),
    "GatherElements": (layers.GatherElements, "axis"),
    "GridSample": (sampling.GridSample, "mode edge align_corners"),
    "HideLater": (layers.HideLater, "rows columns"),
    "If": (control.If, "yes no"),
    "Iota": (layers.Iota, "length"),
    "MatMul": (layers.MatMul, "transpose_b"),
    "Normalize": (layers.Normalize, "axes epsilon"),
    "Op": (graph.Op, ""),
    "Pool": (layers.Pool, "stride before after function window"),
    "QuantizedMatMul": (layers.QuantizedMatMul, "kind a_scale b_scale"),
    "Reduce": (layers.Reduce, "function axes keep"),
    "Reshape": (layers.Reshape, "shape"),
    "Resize": (sampling.Resize, "size mode align_corners"),
    "Scan": (control.Scan, "body length reverse"),
    "ScatterElements": (layers.ScatterElements, "axis"),
    "Select": (layers.Select, ""),
    "SizeValue": (layers.SizeValue, "size"),
    "Slice": (layers.Slice, "start shape stride mode"),
    "Softmax": (layers.Softmax, "axis"),
    "TopK": (layers.TopK, "k axis largest"),
    "Transpose": (layers.Transpose, "order"),
    "Unary": (layers.Unary, "function"),
    "While": (control.While, "body"),
    "WideMatMul": (layers.WideMatMul, ""),
    "Window": (layers.Window, "stride before after"),
    # A decoder's graph.
    "Mixture": (mixture.Mixture, "gate"),
    # The trace. Loading does not import the compiler, so a number is the place of a class in its `TRACE_KINDS`.
    "Recipe": (0, "captured options aliases dropped viewed forms"),
    "Capture": (1, "paths refusals changes_python kept tested"),
    "Path": (2, "graph tree condition"),
    "Options": (3, "precision fallback in_pytorch in_fp32 flipped kernels skip_padding"),
    "AtenGraph": (aten.AtenGraph, "inputs nodes outputs state writes checks"),
    "Node": (aten.Node, "op args results origin refusal"),
    "Origin": (aten.Origin, "name source module"),
    "Var": (aten.Var, "dtype shape data name"),
}


@dataclass(frozen=True)
class Kind:
    tag: str
    cls: type
    attributes: dict[str, str]
    """For the name of each field in a file, its name in the class."""


def kinds(trace_kinds: Sequence[type] = ()) -> list[Kind]:
    """What a program may hold, and with `trace_kinds` also what a trace may."""
    return [
        Kind(tag, trace_kinds[cls] if isinstance(cls, int) else cls, _attributes(fields))
        for tag, (cls, fields) in _TAGS.items()
        if trace_kinds or not isinstance(cls, int)
    ]


def _attributes(fields: str) -> dict[str, str]:
    return {field.partition("=")[0]: field.rpartition("=")[2] for field in fields.split()}
