"""The table of TensorRT's faults, held to the code that cites it and to the installed TensorRT."""

import io
import math
import re
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto.compiled import runner_of
from stretto.errors import BuildError
from stretto.graph import sizes
from stretto.targets.tensorrt import layers, library, reference
from stretto.targets.tensorrt.build import jobs, processes
from stretto.targets.tensorrt.build.network import Network
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor
from stretto.targets.tensorrt.quirks.confused_kernels import confused_kernels
from stretto.targets.tensorrt.quirks.lost_copies import loses_a_copy
from stretto.targets.tensorrt.quirks.rounding import with_rounded_operands
from stretto.targets.tensorrt.quirks.table import QUIRKS
from stretto.targets.tensorrt.quirks.widening import widened_in_turn
from tests.harness import Fn, assert_same, check

ROOT = Path(stretto.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.rglob("*.py")}
del SOURCES["targets/tensorrt/quirks/table.py"]
EXAMPLES = {name: quirk.example() for name, quirk in QUIRKS.items() if quirk.example}
BUILD_FAULTS = {"NESTED_BRANCH", "EQUAL_CHOICES", "DECIDED_LOGIC", "CONSTANT_DIVISION", "CONSTANT_SELECTION"}
BUILD_FAULTS |= {"MASKED_FUSIONS"}


def test_every_entry_is_cited_and_every_citation_is_an_entry():
    source = "\n".join(SOURCES.values())
    quoted = set(re.findall(r"`([A-Z]+(?:_[A-Z0-9]+)+)`", source))
    of_the_code = set(re.findall(r"(?<!`)\b[A-Z]+(?:_[A-Z0-9]+)+\b", source))  # Constants, flags and variables.
    assert quoted - of_the_code == set(QUIRKS)


def test_only_the_table_blames_a_release():
    assert [name for name, text in SOURCES.items() if re.search(r"RTX\s+\d+\.\d", text)] == []


def as_written(graph):
    (plan,) = processes.each([partial(jobs.write_plan, graph=graph, workarounds=False)], library.RTX, 0)
    return plan


@pytest.mark.oldest
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_builds_unless_its_entry_says_otherwise(name):
    release = ".".join(library.load(library.RTX).api.__version__.split(".")[:2])
    if name in BUILD_FAULTS and release not in ("1.4", "1.7"):
        pytest.skip("the table says nothing of this release")
    EXAMPLES[name].graph.verify()
    fails = name in BUILD_FAULTS and release in QUIRKS[name].seen_in
    assert QUIRKS[name].shown or not fails
    assert isinstance(as_written(EXAMPLES[name].graph), BuildError if fails else bytes)


@pytest.mark.oldest
def test_the_example_of_confused_kernels_has_them_only_without_the_workaround():
    graph = EXAMPLES["CONFUSED_KERNELS"].graph
    assert confused_kernels(as_written(graph)) == {(5, 5, 64)}
    assert not confused_kernels(processes.build(graph, library.RTX))


def test_the_example_of_a_narrowed_product_is_fenced_only_with_the_workaround():
    graph = EXAMPLES["NARROWED_PRODUCT"].graph
    assert b"Gath" in processes.build(graph, library.RTX)
    assert b"Gath" not in as_written(graph)


@pytest.mark.oldest
@pytest.mark.parametrize("shapes", [None, ["1,2,3..8", "1,2,1"]])
def test_a_plan_that_loses_a_copy_is_built_again(shapes):
    def model(other, x):
        pooled, rest = F.avg_pool1d(x, 3, 2, 1, count_include_pad=False), x % 3
        longer, both = F.interpolate(rest, scale_factor=3.5), torch.cat([rest, rest], -1)
        filled = both.index_fill(1, torch.zeros_like(both.flatten()[:1]).long(), 1)
        turned, largest = both.mT, longer.topk(1, 0).values
        return pooled, rest, longer, other.clone(), both, filled, turned, largest, -turned, -turned + 2

    fast = check(model, (torch.ones(1, 2, 4), torch.tensor([[[-1.0], [4]]])), shapes=shapes, buckets=True)
    (table,) = runner_of(fast).tables.values()
    assert loses_a_copy(*processes.each([partial(jobs.write_plan, graph=table.step.graph)], library.RTX, 0))
    assert len(table.buckets) == bool(shapes)
    assert not any(map(loses_a_copy, [bytes(table.step.plan), *(zlib.decompress(b.plan) for b in table.buckets)]))


def fused_casts(plan):
    return re.findall(rb"runtime_fusion=\{ name=(\w*Cast\w*)", plan)


@pytest.mark.oldest
def test_a_cast_to_integers_joins_a_product_only_without_the_workaround():
    graph = EXAMPLES["INTEGER_EPILOGUE"].graph
    assert fused_casts(as_written(graph))
    assert not fused_casts(processes.build(graph, library.RTX))


@pytest.mark.oldest
@pytest.mark.parametrize("shapes", [None, ["1..9,128"]])
@pytest.mark.parametrize("after", [lambda y: y.int(), lambda y: y.long() * 0.5, lambda y: (y * 2).relu().int() + 1])
def test_a_product_may_be_cast_to_integers(after, shapes):
    weight, x = (torch.randint(-8, 8, shape).float() for shape in ((128, 128), (3, 128)))
    fast = check(lambda x: after(x @ weight.to(x.device)), x, shapes=shapes)
    assert not fused_casts(bytes(runner_of(fast).program.variants[0].steps[0].plan))


@pytest.mark.parametrize("name", ["STRIDED_REDUCTION", "SHARED_OUTPUT", "REJOINED_OUTPUT"])
def test_a_workaround_in_the_network_applies_to_its_example_and_can_be_left_out(name):
    trt = library.load(library.RTX)

    def written(workarounds):
        builder = trt.api.Builder(trt.logger)
        network = Network(trt, builder, workarounds)
        network.add_graph(EXAMPLES[name].graph)
        made = [network.trt.get_layer(index) for index in range(network.trt.num_layers)]
        if name != "STRIDED_REDUCTION":
            return any(layer.type == trt.api.LayerType.SELECT for layer in made)
        slices = [layer for layer in made if layer.type == trt.api.LayerType.SLICE]
        for layer in slices:
            layer.__class__ = trt.api.ISliceLayer
        return all(step == 1 for layer in slices for step in layer.stride)

    assert written(workarounds=True) and not written(workarounds=False)


@pytest.mark.oldest
def test_a_quotient_that_decides_an_integer_is_not_a_product():
    def model(x):
        return torch.div(x, 41, rounding_mode="trunc") + 1

    (engine,) = runner_of(check(model, torch.arange(100.0) * 41)).program.variants[0].engines()
    assert re.search(rb"name=__myl_\w*Div", engine.plan)


def test_operands_are_rounded_to_tf32_as_the_hardware_should():
    x = torch.cat([torch.randn(4000) * 10.0 ** torch.randint(-20, 20, (4000,)), torch.tensor([0, math.inf, -math.inf])])
    inputs = Tensor(DType.FLOAT32, (1, 1, 1, len(x))), Tensor(DType.FLOAT32, (1, 1, 1, 1))
    layer = Layer.of(layers.Conv((1, 1), (0, 0), (0, 0), (1, 1), 1), inputs, "")
    graph = with_rounded_operands(Graph(inputs, (layer,), layer.outputs))
    rounded = reference.evaluate(graph, [x.view(1, 1, 1, -1), torch.ones(1, 1, 1, 1)], {})[0].flatten()
    assert not (rounded.view(torch.int32) % 2**13).any() and torch.equal(rounded[4000:], x[4000:])
    errors = rounded[:4000] / x[:4000] - 1
    assert errors.abs().max() <= 2**-11 and errors.mean().abs() < 2e-5


def scratch_bytes(graph, workarounds):
    trt, logged = library.load(library.RTX), []

    class Logger(trt.api.ILogger):
        def log(self, severity, message):
            logged.extend(map(int, re.findall(r"Total Activation Memory: (\d+)", message)))

    logger = Logger()
    jobs.write_plan(jobs.Bench(trt, trt.api.Builder(logger), io.BytesIO()), graph, workarounds=workarounds)
    return logged[0]


@pytest.mark.oldest
@pytest.mark.parametrize("shapes", [None, ["1..3,1024"]])
def test_quantised_weights_are_widened_one_at_a_time(shapes):
    weights, x = [torch.randint(-128, 128, (1024, 1024), dtype=torch.int8) for _ in range(8)], torch.randn(2, 1024)

    def model(x):
        for weight in (*weights, weights[0]):
            x = x @ (weight.to(x) / 2048)
        return x

    (step,) = runner_of(stretto.compile(Fn(model), (x,), shapes=shapes, buckets=False)).tables
    assert scratch_bytes(step.graph, True) < 16 << 20 < 32 << 20 <= scratch_bytes(step.graph, False)
    changed, x[0, 0] = widened_in_turn(step.graph), math.nan
    changed.verify()
    point = {symbol.name: 2 for symbol in sizes.symbols(step.graph.inputs[0].shape)}
    assert_same(reference.evaluate(changed, [x], point)[0], model(x), 1e-4)
