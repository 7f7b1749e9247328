"""Decides whether a compiled model's results are close enough to its source's."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from stretto.archive.walk import instances
from stretto.compiled import CompiledModule
from stretto.compiler.options import Options, selects
from stretto.frontends.torch.capture import Capture, capture
from stretto.frontends.torch.source import Source
from stretto.graph import sizes
from stretto.graph.passes.schedule import optimize
from stretto.program.signature import dtype_name
from stretto.program.steps import Program
from stretto.targets.tensorrt.step import EngineStep
from stretto.verification.compare import default_tolerance, difference
from stretto.verification.result import Comparison
from stretto.verification.rounding import USELESS, Drift, Experiment, is_product, kept_bits
from stretto.verification.runs import Outcome, run_both
from stretto.verification.samples import describe_call


@dataclass
class LazyTrace:
    """The source is traced only once a call needs explaining, and is not tried again if that fails."""

    source: Callable[[], Source]

    @cached_property
    def _outcome(self) -> Capture | Exception:
        try:
            with warnings.catch_warnings(action="ignore"):
                return capture(self.source())
        except Exception as error:
            return error

    @property
    def captured(self) -> Capture:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


@dataclass(frozen=True)
class Judge:
    source: Source
    trace: LazyTrace
    program: Program
    options: Options
    on_gpu: bool
    given_tolerance: float | None

    @property
    def allows_rounding(self) -> bool:
        """Whether an error past the tolerance is accepted where rounding the source gives as much."""
        return self.given_tolerance is None

    @cached_property
    def _dtypes(self) -> set[str]:
        graphs = [step.graph for step in instances(self.program, EngineStep)]
        dtypes = {str(t.dtype) for graph in graphs for t in (*graph.inputs, *graph.outputs)}
        dtypes |= {str(t.dtype) for graph in graphs for layer in graph.layers for t in layer.outputs}
        return dtypes | {dtype_name(spec.dtype) for spec in self.program.signature.inputs if spec.dtype}

    @property
    def tolerance(self) -> float:
        if self.given_tolerance is not None:
            return self.given_tolerance
        return default_tolerance(self.options.precision, self._dtypes, self.on_gpu)

    @property
    def bits(self) -> int | None:
        return kept_bits(self.options.precision, self._dtypes, self.on_gpu)

    def experiment(self, leaves: Sequence[Any]) -> Experiment:
        point, paths = self.source.signature.bind(leaves), self.trace.captured.paths
        traced = next((path.graph for path in paths if sizes.evaluate(path.condition, point)), paths[0].graph)
        graph = optimize(self.options.forced(traced), None, lambda node: False)
        wide = () if self.on_gpu else self.options.in_fp32  # On a GPU, float32 products round too.
        products = [node for node in graph.nodes if is_product(node) and not node.refusal and not selects(wide, node)]
        return Experiment(graph, leaves, point, self.bits, products)

    def compare(self, fast: CompiledModule, label: str, leaves: list[Any]) -> Comparison:
        first, *later = (self._judged(label, outcome) for outcome in run_both(fast, self.source, leaves))
        if not first.problem and later and later[0].problem:
            return replace(later[0], problem=f"in a second call, {later[0].problem}")
        return first

    def _judged(self, label: str, outcome: Outcome) -> Comparison:
        inputs = describe_call(self.source.signature, outcome.leaves)
        if outcome.actual.keys() != outcome.expected.keys():
            return Comparison(label, inputs, math.inf, f"it gives {list(outcome.actual)}, not {list(outcome.expected)}")
        found = [Comparison(label, inputs, 0.0, "")]
        experiment = None
        for name, expected in outcome.expected.items():
            actual = outcome.actual[name]
            found.append(Comparison(label, inputs, *difference(name, actual, expected, self.tolerance)))
            if found[-1].problem and self.bits and _comparable(actual, expected):
                with suppress(Exception):  # Without a trace that runs, the tolerance alone decides.
                    experiment = experiment or self.experiment(outcome.leaves)
                    found[-1] = self._beside(found[-1], Drift.of(actual, expected), experiment.drift_of(expected))
        return max(found, key=lambda comparison: (bool(comparison.problem), comparison.error))

    def _beside(self, comparison: Comparison, drift: Drift, rounding: Drift) -> Comparison:
        if not rounding.explains(drift):
            return comparison
        counted = math.isinf(drift.worst)  # Some integers differ, and the figures are their shares.
        comparison = replace(comparison, rounding=rounding.overall if counted else rounding.worst)
        if not self.allows_rounding or drift.overall > USELESS:
            return comparison
        return replace(comparison, error=drift.overall if counted else drift.worst, problem="")


def _comparable(actual: Any, expected: Any) -> bool:
    tensors = isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)
    return tensors and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
