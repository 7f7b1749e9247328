"""The stages of a compile, in order."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from stretto.aten.fused import Fused
from stretto.aten.graph import AtenGraph, Node
from stretto.compiler import cuts
from stretto.compiler.blame import blame
from stretto.compiler.calibration import Calibration, calibrate
from stretto.compiler.decompose import Decomposer
from stretto.compiler.lowering import lower
from stretto.compiler.options import HALF_TYPES, Options, selects
from stretto.compiler.partition import partition
from stretto.compiler.progress import Announce, progress
from stretto.compiler.proof import is_miscompiled
from stretto.compiler.quantization import quantized, summary
from stretto.errors import BuildError, StrettoError
from stretto.frontends.torch.capture import Capture, Path, capture
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.trace import without_autocast
from stretto.ir.graph import Graph
from stretto.ir.layers import Constant
from stretto.passes.data_dependent import index_by_tensor, postpone_selections
from stretto.passes.schedule import fuse, optimize
from stretto.runtime.program import EngineStep, Program, Step, Variant
from stretto.runtime.report import EngineReport, Fallback, Report
from stretto.runtime.signature import Signature
from stretto.runtime.store import Store, plan_for
from stretto.runtime.tree import LEAF
from stretto.spelling import spelled
from stretto.trt import build, library

MAX_BUILD_FAILURES = 12
"""After this many tries, the fault is more likely the installation's."""


class _Compilation:
    def __init__(self, compiler: "Compiler", options: Options, builds: bool, announce: Announce) -> None:
        self.tensorrt, self.store, self.calibration = compiler.tensorrt, compiler.store, compiler.calibration
        self.options, self.builds, self.announce = options, builds, announce
        self.was_cut = False
        self.decompose = Decomposer()
        self.engines: list[EngineReport] = []
        self.fallbacks: list[Fallback] = []
        self.borrowed: list[Constant] = []
        self.rewrites: dict[str, bool] = {}
        self.products: list[tuple[str, bool]] = []
        """Where each product that could run in 8 bits is, and whether it does."""

    def build(self, graph: Graph) -> bytes:
        return plan_for(graph, self.tensorrt, self.store) if self.builds else b""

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

        plain, longest = False, cuts.MAX_LAYERS
        for _ in range(MAX_BUILD_FAILURES):
            with spelled(self.options.flipped, plain) as spelling:
                lowered = lower(fuse(graph), self.decompose)
            self.rewrites |= spelling.met
            if any(isinstance(step, Node) and isinstance(step.op, Fused) for step in lowered.steps):
                plain = True
                continue
            fallbacks = [
                Fallback(str(n.op), n.refusal or "", n.origin.source) for n in lowered.steps if isinstance(n, Node)
            ]
            if fallbacks and not self.options.fallback:
                raise _no_fallback_allowed(fallbacks)
            variant = partition(graph, lowered, path.condition, path.tree, block, longest)
            variant, products = self._quantized(variant, graph)
            engines: list[EngineReport] = []
            steps: list[Step] = []
            try:
                for step in variant.steps:
                    steps.append(self._build(step, when, engines) if isinstance(step, EngineStep) else step)
            except BuildError as error:
                assert isinstance(step, EngineStep)
                failure = error
                if any(spelling.met.values()):  # A rewrite for speed must never cost a fallback.
                    plain = True
                else:
                    graph = self._without_culprit(graph, step, error)
                continue
            built = (step for step in steps if isinstance(step, EngineStep))
            if wrong := next(filter(self._is_miscompiled, built), None):
                # Each op alone is known to be right, and smaller engines fuse less.
                longest = max(1, min(longest, sum(bool(layer.inputs) for layer in wrong.graph.layers)) // 2)
                failure = BuildError("its engines give wrong results when sizes vary")
                continue
            self.was_cut |= longest < cuts.MAX_LAYERS
            self.borrowed += lowered.borrowed
            self.engines += engines
            self.fallbacks += fallbacks
            self.products += products
            return replace(variant, steps=tuple(steps))
        raise BuildError(f"TensorRT keeps failing to build this model: {failure}. Try another release of it.")

    def _is_miscompiled(self, step: EngineStep) -> bool:
        self.announce("Trying the engine")
        return self.builds and is_miscompiled(step, self.build, self.tensorrt, self.store)

    def _quantized(self, variant: Variant, graph: AtenGraph) -> tuple[Variant, list[tuple[str, bool]]]:
        kind, calibration = self.options.eight_bits, self.calibration
        if kind is None or calibration is None:
            return variant, []
        self.announce(f"Choosing the layers for {kind}")
        modules = {node.origin.name: node.origin.module for node in graph.nodes}
        steps, products = list(variant.steps), []
        for index, step in enumerate(steps):
            if isinstance(step, EngineStep):
                layers, chosen = quantized(step.graph, kind, calibration)
                steps[index] = replace(step, graph=layers)
                products += [(modules.get(layer.origin) or layer.origin, done) for layer, done in chosen.items()]
        return replace(variant, steps=tuple(steps)), products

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


class Compiler:
    """The second half, which needs only the graphs. It may build them several times, with different options."""

    def __init__(self, signature: Signature, captured: Capture, store: Store | None) -> None:
        self.signature, self.captured, self.store = signature, captured, store
        self.rewrites: dict[str, bool] = {}
        """Those that the last build had a place for, and whether it made them."""
        self.tensorrt = library.choose(torch.cuda.is_available())
        self.calibration: Calibration | None = None

    def calibrate(self, options: Options, calls: Iterable[list[Any]]) -> None:
        with progress() as announce:
            program, _ = self._program(options, False, announce)
            announce("Calibrating")
            with torch.no_grad(), without_autocast():
                device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
                self.calibration = calibrate(program, calls, device)

    def build(self, options: Options, quiet: bool = False) -> Program:
        if options.eight_bits and self.calibration is None:
            raise StrettoError(
                f"In {options.precision}, scales come from sample inputs, and there are none for these weights. "
                "Call `stretto.compile` on the model, with a few dozen real inputs as `calibration`."
            )
        with progress(quiet) as announce:
            program, compilation = self._program(options, True, announce)
        while compilation.borrowed:
            compilation.borrowed.pop().own()
        self.rewrites = compilation.rewrites
        notes = [summary(options.eight_bits, compilation.products)] if options.eight_bits else []
        if compilation.was_cut:
            notes.append("An engine gave wrong results when it was tried, so it is cut into smaller ones that do not")
        return replace(program, report=replace(program.report, notes=tuple(notes)))

    def _program(self, options: Options, builds: bool, announce: Announce) -> tuple[Program, _Compilation]:
        paths = self.captured.paths
        options.check_names(path.graph for path in paths)
        with torch.no_grad(), without_autocast():
            compilation = _Compilation(self, options, builds, announce)
            variants = tuple(compilation.variant(path, len(paths) == 1) for path in paths)
        inputs, release = [str(spec) for spec in self.signature.inputs], library.load(self.tensorrt).name
        report = Report(compilation.engines, compilation.fallbacks, inputs, options.precision, release)
        state = {var.name: value for path in paths for var, value in path.graph.state.items()}
        return Program(
            self.signature, variants, tuple(self.captured.refusals), state, self.tensorrt, report
        ), compilation
