"""The stages of a compile, in order."""

import time
from dataclasses import replace
from functools import cache, partial

import torch

from stretto.aten.graph import AtenGraph, Node
from stretto.compiler.blame import blame
from stretto.compiler.decompose import Decomposer
from stretto.compiler.lowering import lower
from stretto.compiler.options import HALF_TYPES, Options, selects
from stretto.compiler.partition import partition
from stretto.compiler.progress import Announce, progress
from stretto.errors import BuildError, StrettoError
from stretto.frontends.torch.capture import Capture, Path, capture
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.trace import without_autocast
from stretto.passes.data_dependent import index_by_tensor, postpone_selections
from stretto.passes.schedule import optimize
from stretto.runtime.program import EngineStep, Program, Step, Variant
from stretto.runtime.report import EngineReport, Fallback, Report
from stretto.runtime.signature import Signature
from stretto.runtime.store import Store, plan_for
from stretto.runtime.tree import LEAF
from stretto.trt import build, library

MAX_BUILD_FAILURES = 8
"""After this many ops have been blamed for a failed build, the fault is more likely the installation's."""


class _Compilation:
    def __init__(self, options: Options, tensorrt: str, store: Store | None, announce: Announce) -> None:
        self.options, self.announce = options, announce
        self.build = partial(plan_for, tensorrt=tensorrt, store=store)
        self.decompose = Decomposer()
        self.engines: list[EngineReport] = []
        self.fallbacks: list[Fallback] = []

    def variant(self, path: Path, alone: bool) -> Variant:
        self.announce("Converting ops")
        return self._compile(
            replace(path, graph=path.graph.transformed(self._prepare)), "" if alone else str(path.condition)
        )

    def _prepare(self, graph: AtenGraph) -> AtenGraph:
        graph = index_by_tensor(postpone_selections(self.options.forced(graph)))
        return optimize(graph, HALF_TYPES.get(self.options.precision or ""), partial(selects, self.options.in_fp32))

    def _compile(self, path: Path, when: str) -> Variant:
        graph = path.graph

        @cache
        def block(body: AtenGraph) -> Variant:
            return self._compile(Path(replace(body, checks=graph.checks), LEAF, True), "in a branch or loop")

        for _ in range(MAX_BUILD_FAILURES):
            lowered = lower(graph, self.decompose)
            fallbacks = [
                Fallback(str(n.op), n.refusal or "", n.origin.source) for n in lowered.steps if isinstance(n, Node)
            ]
            if fallbacks and not self.options.fallback:
                raise _no_fallback_allowed(fallbacks)
            variant = partition(graph, lowered, path.condition, path.tree, block)
            engines: list[EngineReport] = []
            steps: list[Step] = []
            try:
                for step in variant.steps:
                    steps.append(self._build(step, when, engines) if isinstance(step, EngineStep) else step)
            except BuildError as error:
                assert isinstance(step, EngineStep)
                graph, failure = self._without_culprit(graph, step, error), error
                continue
            self.engines += engines
            self.fallbacks += fallbacks
            return replace(variant, steps=tuple(steps))
        raise BuildError(f"TensorRT keeps failing to build this model: {failure}. Try another release of it.")

    def _build(self, step: EngineStep, condition: str, reports: list[EngineReport]) -> EngineStep:
        layers = step.graph.layers
        self.announce(f"Building engine {len(self.engines) + len(reports)} ({len(layers)} layers)")
        start = time.perf_counter()
        plan = self.build(step.graph)
        ops = len({layer.origin for layer in layers})
        reports.append(EngineReport(ops, len(layers), len(plan), time.perf_counter() - start, condition))
        return replace(step, plan=plan)

    def _without_culprit(self, graph: AtenGraph, step: EngineStep, error: BuildError) -> AtenGraph:
        self.announce("Finding the op that TensorRT refuses")
        layer = blame(step.graph, error, self.build)
        if layer is None or not any(node.origin.name == layer.origin and not node.refusal for node in graph.nodes):
            raise BuildError(
                f"TensorRT cannot build this model, and no one op is at fault: {error}. Try narrower ranges."
            )
        refusal = f"TensorRT does not build it: {error}"
        return replace(
            graph, nodes=tuple(replace(n, refusal=refusal) if n.origin.name == layer.origin else n for n in graph.nodes)
        )


def _no_fallback_allowed(fallbacks: list[Fallback]) -> StrettoError:
    lines = dict.fromkeys(f"  {f.op}: {f.reason}" + (f" ({f.source})" if f.source else "") for f in fallbacks)
    return StrettoError(
        "With `fallback=False` every op must run in TensorRT, and these cannot:\n" + "\n".join(lines)
        + "\nRewrite them, or let PyTorch run them with `fallback=True`."
    )  # fmt: skip


def trace_model(source: Source) -> Capture:
    """The first half of a compile, which needs the model."""
    build.prepare(library.choose(torch.cuda.is_available()))
    with progress() as announce:
        announce("Tracing the model")
        return capture(source)


def build_program(signature: Signature, captured: Capture, options: Options, store: Store | None) -> Program:
    """The second half, which needs only the graphs."""
    options.check_names(path.graph for path in captured.paths)
    tensorrt = library.choose(torch.cuda.is_available())
    release = library.load(tensorrt).name
    with progress() as announce, torch.no_grad(), without_autocast():
        compilation = _Compilation(options, tensorrt, store, announce)
        variants = tuple(compilation.variant(path, len(captured.paths) == 1) for path in captured.paths)
    inputs = [str(spec) for spec in signature.inputs]
    report = Report(compilation.engines, compilation.fallbacks, inputs, options.precision, release)
    state = {var.name: value for path in captured.paths for var, value in path.graph.state.items()}
    return Program(signature, variants, tuple(captured.refusals), state, tensorrt, report)
