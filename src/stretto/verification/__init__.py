"""`stretto.verify`."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stretto.archive.format import Saved
from stretto.archive.walk import instances
from stretto.compiled import CompiledModule, recipe_of, runner_of
from stretto.compiler.options import Options
from stretto.errors import StrettoError, summarize
from stretto.frontends.torch.capture import capture
from stretto.frontends.torch.snapshot import Snapshot
from stretto.frontends.torch.source import Source
from stretto.graph import sizes
from stretto.graph.interpreter import Interpreter
from stretto.graph.passes.schedule import optimize
from stretto.program.ports import as_call
from stretto.program.signature import dtype_name
from stretto.program.tree import Tree
from stretto.runtime.arguments import from_numpy
from stretto.runtime.calls import copied, read_calls
from stretto.targets.tensorrt.step import EngineStep
from stretto.verification import probe, samples
from stretto.verification.compare import default_tolerance, difference
from stretto.verification.locate import explain, first_divergence
from stretto.verification.result import Comparison, MismatchError, Verification
from stretto.verification.source import runnable, traceable

__all__ = ["verify"]

_CPU = torch.device("cpu")


def verify(
    fast: CompiledModule, model: Any, calls: Iterable[Any] | None = None, *, tolerance: float | None = None
) -> Verification:
    """Compare a compiled model with its source. Neither is changed.

    Args:
        fast: What `stretto.compile` or `stretto.load` returned.
        model: The source, in any form that `stretto.compile` takes, or a function that gives the right results.
        calls: Each a tensor, a tuple of arguments, a dict of keyword arguments, or `(args, kwargs)`.
            By default, made-up inputs at the smallest, tuned and largest shapes.
        tolerance: The largest error allowed. By default it follows from the precision.

    Raises:
        StrettoError: If they differ. It names the first op that diverges, and its `result` has the details.
    """
    if not isinstance(fast, CompiledModule):
        raise StrettoError(f"`fast` is a {type(fast).__name__}. Pass the compiled model first, then its source.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise StrettoError(f"`tolerance` is {tolerance}. Give a relative error, such as 0.01.")
    program, on_gpu = runner_of(fast).program, runner_of(fast).device.type == "cuda"
    source = runnable(model, program.signature)
    if tolerance is None:
        graphs = [step.graph for step in instances(program, EngineStep)]
        dtypes = {str(t.dtype) for graph in graphs for t in (*graph.inputs, *graph.outputs)}
        dtypes |= {str(t.dtype) for graph in graphs for layer in graph.layers for t in layer.outputs}
        dtypes |= {dtype_name(spec.dtype) for spec in program.signature.inputs if spec.dtype}
        tolerance = default_tolerance(program.report.precision, dtypes, on_gpu)
    compared, failing = [], None
    with torch.no_grad():
        for label, leaves in _calls(fast, calls):
            compared.append(_compare(fast, source, label, leaves, tolerance))
            failing = leaves if failing is None and compared[-1].problem else failing
        if not compared:
            raise StrettoError("`calls` is empty. Give at least one, or leave it out to have them made up.")
        ran_on = torch.cuda.get_device_name(runner_of(fast).device) if on_gpu else "the reference evaluator"
        result = Verification(compared, tolerance, ran_on)
        if failing is not None:
            raise MismatchError(_located(result, fast, traceable(model, source), failing))
    return result


def _calls(fast: CompiledModule, calls: Any) -> Iterator[tuple[str, list[Any]]]:
    signature = runner_of(fast).program.signature
    if calls is None:
        for label, point in samples.points(runner_of(fast).program).items():
            yield label, samples.sample(signature, point)
        return
    for index, leaves in enumerate(read_calls(signature, calls)):
        yield f"call {index}", leaves


@contextmanager
def _same_state(fast: CompiledModule, module: torch.nn.Module) -> Iterator[tuple[list[str], Snapshot]]:
    """Start both models from the source's buffers, and leave both as they were. Gives those buffers' names."""
    held = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    theirs = {
        name: held[name]
        for name, ours in runner_of(fast).state.items()
        if name in held and held[name].shape == ours.shape
    }
    saved = [(tensor, tensor.clone()) for tensor in (*runner_of(fast).state.values(), *theirs.values())]
    snapshot = Snapshot(module)
    try:
        for name, tensor in theirs.items():
            runner_of(fast).state[name].copy_(tensor)
        with torch.random.fork_rng([runner_of(fast).device] if runner_of(fast).device.type == "cuda" else []):
            yield list(theirs), snapshot
    finally:
        snapshot.restore()
        for tensor, before in saved:
            tensor.copy_(before)


def _compare(fast: CompiledModule, source: Source, label: str, leaves: list[Any], tolerance: float) -> Comparison:
    with _same_state(fast, source.module) as (buffers, snapshot):
        first = _compare_once(fast, source, label, leaves, tolerance, buffers)
        if first.problem or not snapshot.changed():
            return first
        # The source remembers something in Python. Other values show whether that matters.
        others = [x.roll(1) * 0.75 if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in leaves]
        with suppress(StrettoError):
            if (second := _compare_once(fast, source, label, others, tolerance, buffers)).problem:
                return replace(second, problem=f"in a second call, {second.problem}")
        return first


def _compare_once(
    fast: CompiledModule, source: Source, label: str, leaves: list[Any], tolerance: float, buffers: list[str]
) -> Comparison:
    signature = source.signature
    inputs = samples.describe_call(signature, leaves)
    ours, theirs = (as_call(signature, copied(leaves, device)) for device in (runner_of(fast).device, source.device))
    torch.manual_seed(0)
    try:
        expected = _named("result", source.module(*theirs[0], **theirs[1]))
    except Exception as error:
        advice = "Pass `calls` with inputs that it accepts."
        raise StrettoError(f"The source itself fails on ({inputs}): {summarize(error)}. {advice}") from error
    torch.manual_seed(0)
    actual = _named("result", fast(*ours[0], **ours[1]))
    for named, (args, kwargs) in ((actual, ours), (expected, theirs)):  # A call may change its arguments.
        for name, value in zip(signature.arguments, (*args, *kwargs.values()), strict=True):
            named.update(_named(f"argument {name}", value))
    if len(actual) != len(expected):
        return Comparison(label, inputs, math.inf, f"it gives {list(actual)}, not {list(expected)}")
    if actual.keys() != expected.keys():  # A loaded model may return plain containers for the source's own.
        actual = dict(zip(expected, actual.values(), strict=True))
    after = dict(itertools.chain(source.module.named_parameters(), source.module.named_buffers()))
    pairs = [(name, actual[name], expected[name]) for name in expected]
    pairs += [(f"buffer '{name}'", runner_of(fast).state[name], after[name]) for name in buffers]
    found = [difference(*pair, tolerance) for pair in pairs]
    results = [x for name, x in expected.items() if name.startswith("result")]
    floats = [x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]
    if floats and all(x.isnan().all() for x in floats):
        raise StrettoError(f"The source gives only NaN on ({inputs}), which proves nothing. Pass `calls` that suit it.")
    return Comparison(label, inputs, *max(found, key=lambda pair: (pair[0], pair[1]), default=(0.0, "")))


def _named(name: str, result: Any) -> dict[str, Any]:
    leaves: list[Any] = []
    names = Tree.of(result, leaves).names(name)
    return {name: from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in zip(names, leaves, strict=True)}


def _located(result: Verification, fast: CompiledModule, source: Source, leaves: Sequence[Any]) -> Verification:
    """`result`, with the op at fault or else what is known instead."""
    program = runner_of(fast).program
    point = program.signature.bind(leaves)
    variant = next(variant for variant in program.variants if sizes.evaluate(variant.condition, point))
    if not Saved(program).portable:
        return replace(result, note="To find the op at fault, compile again, or save with `portable=True`.")
    try:
        options = recipe_of(fast).options
    except StrettoError:  # Another version of Stretto saved it.
        options = Options(program.report.precision)
    try:
        with warnings.catch_warnings(action="ignore"):
            paths = capture(source).paths
        traced = next((path.graph for path in paths if sizes.evaluate(path.condition, point)), paths[0].graph)
        graph = optimize(options.forced(traced), None, lambda node: False)
        expected = Interpreter(_CPU, keeps_all=True).run(graph, copied(leaves, _CPU), point, graph.state).values
    except Exception as error:
        return replace(result, note=f"No op can be named, as the source cannot be run op by op ({summarize(error)}).")
    counts = {node.origin.name: {expected[var].numel() for var in node.outputs} for node in graph.nodes}
    with _same_state(fast, source.module):
        ours = copied(leaves, runner_of(fast).device)
        seen = probe.run_variant(program, variant, runner_of(fast).state, runner_of(fast).device, ours, point, counts)
    if found := first_divergence(graph, expected, seen, result.tolerance):
        return replace(result, culprit=explain(found, graph, expected, options))
    return replace(
        result,
        note="Taken one by one, the ops agree with a trace of the source. So either the source does something that "
        "tracing does not see, or TensorRT goes wrong where it fuses ops: leave parts out with `in_pytorch`.",
    )
