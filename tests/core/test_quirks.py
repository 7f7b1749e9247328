"""The table of TensorRT's faults, held to the code that cites it and to the installed TensorRT."""

import re
from functools import partial
from pathlib import Path

import pytest

import stretto
from stretto.errors import BuildError
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import jobs, processes
from stretto.targets.tensorrt.build.network import Network
from stretto.targets.tensorrt.quirks.confused_kernels import confused_kernels
from stretto.targets.tensorrt.quirks.table import QUIRKS

ROOT = Path(stretto.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.rglob("*.py")}
del SOURCES["targets/tensorrt/quirks/table.py"]
EXAMPLES = {name: quirk.example() for name, quirk in QUIRKS.items() if quirk.example}
BUILD_FAULTS = {"NESTED_BRANCH", "EQUAL_CHOICES", "DECIDED_LOGIC", "CONSTANT_DIVISION"}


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
