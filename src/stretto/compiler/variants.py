"""From one traced path to a variant with built engines, giving ground step by step where TensorRT fails."""

import time
from dataclasses import dataclass, field, replace
from functools import cache, partial

from stretto.compiler import cuts
from stretto.compiler.blame import blame
from stretto.compiler.calibration import Calibration
from stretto.compiler.decompose import Decomposer
from stretto.compiler.lowering import lower
from stretto.compiler.options import HALF_TYPES, Options, selects
from stretto.compiler.partition import partition
from stretto.compiler.quantization import quantized
from stretto.errors import BuildError, StrettoError
from stretto.frontends.torch.capture import Path
from stretto.graph.aten import AtenGraph, Node
from stretto.graph.conditions import in_words
from stretto.graph.fused import Fused
from stretto.graph.passes.data_dependent import index_by_tensor, postpone_selections
from stretto.graph.passes.experts import find_experts
from stretto.graph.passes.schedule import fuse, optimize
from stretto.graph.passes.updates import write_in_parts
from stretto.graph.rewrites import choosing
from stretto.program.report import EngineReport, Fallback
from stretto.program.steps import Variant
from stretto.program.tree import LEAF
from stretto.progress import Announce
from stretto.runtime.choosing import prepare_kernels
from stretto.runtime.store import Store, gpu_capability, plan_for
from stretto.runtime.trial import is_miscompiled
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.padding import padding_of
from stretto.targets.tensorrt.step import EngineStep

MAX_ATTEMPTS = 12
"""After this many, the fault is more likely the installation's."""


@dataclass
class Findings:
    engines: list[EngineReport] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    borrowed: list[Constant] = field(default_factory=list)
    products: list[tuple[str, bool]] = field(default_factory=list)
    """Where each product that could run in 8 bits is, and whether it does."""

    def add(self, other: "Findings") -> None:
        for name, found in vars(self).items():
            found.extend(getattr(other, name))


@dataclass(frozen=True)
class _Attempt:
    graph: AtenGraph
    longest: int
    plain: bool = False
    """Whether to do without the rewrites for speed, which must never cost a fallback."""
    cause: str = ""
    """Why the attempt before this one failed."""


@dataclass
class Compilation:
    tensorrt: str
    store: Store | None
    calibration: Calibration | None
    options: Options
    announce: Announce
    builds: bool
    found: Findings = field(default_factory=Findings)
    rewrites: dict[str, bool] = field(default_factory=dict)
    """Those that the graphs had a place for, and whether they were made."""
    was_cut: bool = False
    decompose: Decomposer = field(default_factory=Decomposer)

    def variant(self, path: Path, alone: bool) -> Variant:
        self.announce("Converting ops")
        prepared = replace(path, graph=path.graph.transformed(self._prepare))
        return self._compile(prepared, "" if alone else in_words(path.condition))

    def _prepare(self, graph: AtenGraph) -> AtenGraph:
        graph = write_in_parts(index_by_tensor(postpone_selections(self.options.forced(graph))))
        graph = find_experts(graph) if self.options.allows_kernels else graph
        return optimize(graph, HALF_TYPES.get(self.options.precision or ""), partial(selects, self.options.in_fp32))

    def _compile(self, path: Path, when: str) -> Variant:
        @cache
        def block(body: AtenGraph) -> Variant:
            return self._compile(Path(replace(body, checks=path.graph.checks), LEAF, True), "in a branch or loop")

        def outcome(attempt: _Attempt) -> Variant | _Attempt:
            with choosing(self.options.flipped, attempt.plain) as choices:
                lowered = lower(fuse(attempt.graph), self.decompose)
            self.rewrites |= choices.met
            left = [step for step in lowered.steps if isinstance(step, Node)]
            if any(isinstance(node.op, Fused) for node in left):
                return replace(attempt, plain=True, cause="it refuses a rewritten op")
            found = Findings(fallbacks=self._fallbacks(left), borrowed=lowered.borrowed)
            variant = partition(attempt.graph, lowered, path.condition, path.tree, block, attempt.longest)
            return self._with_plans(variant, attempt, any(choices.met.values()), when, found)

        attempt = _Attempt(path.graph, cuts.MAX_LAYERS)
        for _ in range(MAX_ATTEMPTS):
            if isinstance(result := outcome(attempt), Variant):
                self.was_cut |= attempt.longest < cuts.MAX_LAYERS
                return result
            attempt = result
        raise BuildError(f"TensorRT keeps failing to build this model: {attempt.cause}. Try another release of it.")

    def _fallbacks(self, nodes: list[Node]) -> list[Fallback]:
        fallbacks = [Fallback(str(node.op), node.refusal or "", node.origin.source) for node in nodes]
        if fallbacks and not self.options.fallback:
            lines = dict.fromkeys(f"  {f.op}: {f.reason}" + (f" ({f.source})" if f.source else "") for f in fallbacks)
            raise StrettoError(
                "With `fallback=False` every op must run in TensorRT, and these cannot:\n" + "\n".join(lines)
                + "\nRewrite them, or let PyTorch run them with `fallback=True`."
            )  # fmt: skip
        return fallbacks

    def _with_plans(
        self, variant: Variant, attempt: _Attempt, rewritten: bool, when: str, found: Findings
    ) -> Variant | _Attempt:
        """The variant with its own engines built and tried, or else what to attempt next."""
        steps = list(variant.steps)
        if refusals := self._beyond_the_gpu(variant):
            cause = next(iter(refusals.values()))
            if rewritten and not refusals.keys() <= {node.origin.name for node in attempt.graph.nodes}:
                return replace(attempt, plain=True, cause=cause)
            nodes = (replace(n, refusal=n.refusal or refusals.get(n.origin.name)) for n in attempt.graph.nodes)
            return replace(attempt, graph=replace(attempt.graph, nodes=tuple(nodes)), cause=cause)
        for index, step in enumerate(steps):
            if not isinstance(step, EngineStep):
                continue
            graph = self._quantized(step.graph, attempt.graph, found)
            try:
                built = steps[index] = replace(step, graph=graph, plan=self._reported_plan(graph, when, found))
            except BuildError as error:
                if rewritten:
                    return replace(attempt, plain=True, cause=str(error))
                return replace(attempt, graph=self._without_culprit(attempt.graph, graph, error), cause=str(error))
            self.announce("Trying the engine")
            if self.builds and is_miscompiled(built, self._plan, self.tensorrt, self.store):
                # Each op alone is known to be right, and smaller engines fuse less.
                half = max(1, min(attempt.longest, sum(bool(layer.inputs) for layer in graph.layers)) // 2)
                return replace(attempt, longest=half, cause="its engines give wrong results when sizes vary")
            if self.builds and graph.dynamic:
                sources = {node.origin.name: node.origin.source for node in attempt.graph.walk()}
                steps[index] = replace(built, padding=padding_of(graph, sources))
        self.found.add(found)
        return replace(variant, steps=tuple(steps))

    def _beyond_the_gpu(self, variant: Variant) -> dict[str, str]:
        """Why TensorRT cannot run an op on this GPU, for all such ops at once: a build would name only one."""
        cannot_run = partial(library.load(self.tensorrt).cannot_run, gpu=gpu_capability())
        layers = (layer for step in variant.steps if isinstance(step, EngineStep) for layer in step.graph.layers)
        return {layer.origin: reason for layer in layers if (reason := cannot_run(layer))}

    def _quantized(self, graph: Graph, source: AtenGraph, found: Findings) -> Graph:
        if (kind := self.options.eight_bits) is None or self.calibration is None:
            return graph
        self.announce(f"Choosing the layers for {kind}")
        graph, chosen = quantized(graph, kind, self.calibration)
        modules = {node.origin.name: node.origin.module for node in source.nodes}
        found.products += [(modules.get(layer.origin) or layer.origin, done) for layer, done in chosen.items()]
        return graph

    def _plan(self, graph: Graph, awaited: bool = False) -> bytes:
        return plan_for(graph, self.tensorrt, self.store, awaited) if self.builds else b""

    def _reported_plan(self, graph: Graph, when: str, found: Findings) -> bytes:
        self.announce(f"Building engine {len(self.found.engines) + len(found.engines)} ({len(graph.layers)} layers)")
        start = time.perf_counter()
        if self.builds and self.options.allows_kernels:
            prepare_kernels(graph, self.tensorrt, self.store)
        plan = self._plan(graph, awaited=True)
        ops = len({layer.origin for layer in graph.layers})
        found.engines.append(EngineReport(ops, len(graph.layers), len(plan), time.perf_counter() - start, when))
        return plan

    def _without_culprit(self, source: AtenGraph, graph: Graph, error: BuildError) -> AtenGraph:
        self.announce("Finding the op that TensorRT refuses")
        layer = blame(graph, error, self._plan)
        if layer is None or not any(node.origin.name == layer.origin and not node.refusal for node in source.nodes):
            raise BuildError(
                f"TensorRT cannot build this model, and no one op is at fault: {error}. Try narrower ranges."
            )
        refusal = f"TensorRT does not build it: {error}"
        nodes = (replace(n, refusal=refusal) if n.origin.name == layer.origin else n for n in source.nodes)
        return replace(source, nodes=tuple(nodes))
