"""Explains a difference. Each cure is tried, by compiling the source again with it, before it is advised."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stretto.archive.format import Saved
from stretto.compiled import CompiledModule, runner_of
from stretto.compiler.options import HALF_TYPES, Options, selects
from stretto.compiler.pipeline import Compiler, building_for
from stretto.errors import StrettoError, summarize
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.passes.schedule import optimize
from stretto.runtime.calls import copied
from stretto.verification import probe
from stretto.verification.judge import Judge
from stretto.verification.locate import Divergence, describe, first_divergence, out_of_range
from stretto.verification.result import Culprit, Verification
from stretto.verification.rounding import ROOM, USELESS, Experiment
from stretto.verification.runs import same_state

_MOST_SENSITIVE = 4
"""Past this many layers, the whole model needs the precision."""


def explained(result: Verification, fast: CompiledModule, judge: Judge, failing: list[list[Any]]) -> Verification:
    """`result`, with the op at fault and a cure, as far as they can be found."""
    if not Saved(runner_of(fast).program).portable:
        return replace(result, note="To find the op at fault, compile again, or save with `portable=True`.")
    try:
        experiment = judge.experiment(failing[0])
        counts = {n.origin.name: {experiment.exact[var].numel() for var in n.outputs} for n in experiment.graph.nodes}
        rounding = experiment.inner_drifts
    except Exception as error:
        return replace(result, note=f"No op can be named, as the source cannot be run op by op ({summarize(error)}).")
    seen = _inner_results(fast, judge, experiment, counts)
    found = first_divergence(experiment.graph, experiment.exact, seen, judge.tolerance, rounding)
    culprit = _culprit(found.node, describe(found, experiment.exact)) if found else None
    cures = partial(_cures, fast, judge, failing)
    if cures(judge.options):
        if culprit:
            changed = "A new compile of the source agrees with it, so its weights or its code have changed."
            return replace(result, culprit=replace(culprit, problem=f"{culprit.problem} {changed}"))
        return replace(result, note="A new compile of the source agrees with it. It was made with `buckets=False`.")
    for node, names in _in_fp32(found, experiment, judge):
        if cures(replace(judge.options, in_fp32=names)):
            culprit = culprit or _culprit(node, "What follows it magnifies its rounding.")
            return replace(result, culprit=replace(culprit, in_fp32=names))
    return replace(result, culprit=culprit, note=_other_cure(found, experiment.graph, judge, result, cures))


def _inner_results(fast: CompiledModule, judge: Judge, call: Experiment, counts: dict[str, set[int]]) -> probe.Seen:
    runner = runner_of(fast)
    variant = next(variant for variant in runner.program.variants if sizes.evaluate(variant.condition, call.point))
    with same_state(fast, judge.source.module):
        leaves = copied(call.leaves, runner.device)
        return probe.run_variant(runner.program, variant, runner.state, runner.device, leaves, call.point, counts)


def _culprit(node: Node, problem: str) -> Culprit:
    return Culprit(str(node.op), node.origin.source, node.origin.module, problem)


def _cures(fast: CompiledModule, judge: Judge, failing: list[list[Any]], options: Options) -> bool:
    """Whether the calls that failed would pass, if the source were compiled with `options` and verified again."""
    runner = runner_of(fast)
    try:
        with warnings.catch_warnings(action="ignore"):
            with building_for(runner.device):
                program = Compiler(runner.program.signature, judge.trace.captured, runner.store).build(
                    options, quiet=True
                )
            trial = CompiledModule(replace(program, buckets=False), device=runner.device, cuda_graphs=False)
            other = replace(judge, program=program, options=options)
            return not any(other.compare(trial, "", leaves).problem for leaves in failing)
    except StrettoError:
        return False


def _in_fp32(found: Divergence | None, call: Experiment, judge: Judge) -> Iterator[tuple[Node, tuple[str, ...]]]:
    """Values of `in_fp32` to try, each with the op that suggests it."""
    half, given = HALF_TYPES.get(judge.options.precision or ""), judge.options.in_fp32
    if half and found:
        yield found.node, _kept_wide(found.node, call.graph, call.exact, half, given)
    elif half:
        worst = (USELESS if judge.allows_rounding else judge.tolerance) / ROOM
        if nodes := call.sensitive(worst, _MOST_SENSITIVE):
            yield nodes[0], tuple(dict.fromkeys([*given, *(_name_for(node, call.graph) for node in nodes)]))


def _other_cure(
    found: Divergence | None, graph: AtenGraph, judge: Judge, result: Verification, cures: Callable[[Options], bool]
) -> str:
    options = judge.options
    if found:
        names = (*options.in_pytorch, _name_for(found.node, graph))
        if cures(replace(options, in_pytorch=names, fallback=True)):
            return f"It agrees when compiled with in_pytorch={list(names)}."
    if options.precision and cures(replace(options, precision=None)):
        return "It agrees when compiled without `precision`."
    if found:
        return "None of the options that were tried on that op makes it agree."
    if all(call.rounding for call in result.calls if call.problem):
        return "No op is at fault: rounding alone moves the source as far."
    return (
        "Taken one by one, the ops agree with a trace of the source. So either the source does something that "
        "tracing does not see, or TensorRT goes wrong where it fuses ops."
    )


def _name_for(node: Node, graph: AtenGraph) -> str:
    """Of the node's submodule and its op, the name that selects fewer others."""
    names = filter(None, [node.origin.module, str(getattr(node.op, "overloadpacket", node.op))])
    return min(names, key=lambda name: sum(selects([name], other) for other in graph.nodes))


def _kept_wide(
    culprit: Node, graph: AtenGraph, expected: dict[Var, torch.Tensor], half: torch.dtype, given: Sequence[str]
) -> tuple[str, ...]:
    """Names that keep every value outside the range of `half` out of it, since later ops would fail in turn."""
    outside = {var for var, value in expected.items() if out_of_range(value, half)}
    at_risk = [node for node in graph.nodes if not outside.isdisjoint(_narrowed_tensors(node))]
    names = [*given, _name_for(culprit, graph)]
    while True:
        narrowed = optimize(graph, half, partial(selects, names))
        narrow = {node.origin.name for node in narrowed.nodes if any(var.dtype == half for var in node.outputs)}
        left = [node for node in at_risk if node.origin.name in narrow and not selects(names, node)]
        if not left:
            return tuple(dict.fromkeys(names))
        names.append(_name_for(left[0], graph))


def _narrowed_tensors(node: Node) -> Iterator[Var]:
    """The tensors of a node that must fit its type. An attention mask need not: it stays float32."""
    attention = node.op is torch.ops.aten.scaled_dot_product_attention.default
    yield from node.inputs[:3] if attention else node.inputs
    yield from node.outputs
