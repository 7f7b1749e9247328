"""What shortens the time to the first result must change no result."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto import compat
from stretto.compiled import runner_of
from stretto.runtime import store
from stretto.targets.tensorrt import layers, library, reference
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.build.subgraphs import subgraphs
from stretto.targets.tensorrt.execution import Context, LoadedPlan
from tests.harness import TF32, check, sample


def stack(widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.LayerNorm(pair[1])) for pair in pairs)).eval()


def engine_of(model, **options):
    (step,) = runner_of(stretto.compile(model, sample(8, 32), cache=False, **options)).program.variants[0].engines()
    return step


def weights(graph):
    return [layer.inputs[1].shape for layer in graph.layers if isinstance(layer.op, layers.MatMul)]


def test_of_equal_blocks_a_subgraph_holds_two():
    (subgraph,) = subgraphs(engine_of(stack([32] * 30 + [48])).graph, 4)
    assert weights(subgraph) == [(32, 32), (32, 32), (48, 32)]
    assert processes.build(subgraph, library.RTX)


def test_blocks_that_differ_are_shared_out_and_compute_what_the_whole_does():
    graph = engine_of(stack(range(32, 73))).graph
    assert [len(subgraphs(graph, at_most)) for at_most in (0, 2, 9)] == [0, 2, 3]
    values = [x := sample(8, 32)]
    for subgraph in subgraphs(graph, 9):
        values = reference.evaluate(subgraph, values, {})
    assert torch.equal(values[0], reference.evaluate(graph, [x], {})[0])


def test_short_and_dynamic_graphs_have_no_subgraphs():
    assert not subgraphs(engine_of(stack([32] * 9)).graph, 4)
    assert not subgraphs(engine_of(stack([32] * 26), shapes=["1..9,32"]).graph, 4)


def test_a_subgraph_that_fails_is_left_out():
    (subgraph,) = subgraphs(engine_of(stack([32] * 26)).graph, 1)
    with processes.compiling_kernels([subgraph], library.RTX, gpu=99) as kernels:
        pass
    assert kernels == []


@pytest.mark.gpu
def test_kernels_from_other_processes_serve_the_whole_engine(monkeypatch):
    monkeypatch.setattr(store, "CORES_EACH", 1)
    given, load = [], store.LoadedPlan
    monkeypatch.setattr(store, "LoadedPlan", lambda *args: given.append(args) or load(*args))
    check(stack([32] * 26), sample(8, 32), cache=False, float32=10 * TF32)
    ((plan, module, kernels),) = given
    Context(loaded := LoadedPlan(plan, module, kernels))
    assert sum(map(len, kernels)) > 0.8 * len(loaded.kernel_bytes())


def test_dropout_in_place_needs_no_second_export(monkeypatch):
    monkeypatch.delattr(compat, "functionalized")
    check(lambda x: F.dropout(x * 2, 0.5, training=False, inplace=True).relu_(), sample(3, 4))


def test_a_batch_norm_of_the_wrong_width_is_refused():
    with pytest.raises(stretto.StrettoError, match="batch norm has the wrong width"):
        stretto.compile(nn.BatchNorm2d(3).eval(), sample(2, 4, 5, 5))
