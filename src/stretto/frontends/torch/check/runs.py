"""Runs the model, or its trace, on calls in a row, and leaves no mark of it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.torch.capture import Capture
from stretto.frontends.torch.check.calls import Call, path_at
from stretto.frontends.torch.check.outcomes import Outcome, outcome_of, random_tensors
from stretto.frontends.torch.check.sandbox import SEED, Inconclusive, Sandbox
from stretto.frontends.torch.encoders import padded_rows_zeroed
from stretto.frontends.torch.launches import launches_as_ops
from stretto.frontends.torch.snapshot import Contents, Place, Snapshot, differing
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.trace import EXPORTING, quietly, without_autocast
from stretto.graph import sizes
from stretto.graph.aten import Node, Var, data_dependent_symbols
from stretto.graph.interpreter import Interpreter
from stretto.program.objects import with_effects

MANY_CALLS = 36_036_000
"""A multiple of most periods that a model might count in."""


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """The settings under which both sides run."""
    backends, gpus = torch.backends, [device] if device.type == "cuda" else []
    with ExitStack() as scopes:
        for scope in (EXPORTING, quietly(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng(gpus)):
            scopes.enter_context(scope)
        for mode in (torch.inference_mode(False), torch.no_grad(), padded_rows_zeroed(), launches_as_ops()):
            scopes.enter_context(mode)
        # PyTorch's fused attention layers read a float mask as a bool one. cuDNN takes long to load and to plan.
        for get, put in (
            (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
            (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
            compat.CUDNN_SWITCH,
        ):
            scopes.callback(put, get())
            put(False)
        torch.default_generator.manual_seed(SEED)
        if gpus:  # The build needs the memory.
            scopes.callback(torch.cuda.empty_cache)
        yield


@dataclass(frozen=True)
class Sides:
    """Each side gives an outcome for each call, up to the first that it cannot run."""

    source: Source
    captured: Capture
    hurries: bool = False
    """Whether, after two calls, the model's counters jump to where they would be after very many."""
    watch: Callable[[Any], None] | None = field(default=None, kw_only=True)

    def model(self, calls: Sequence[Call], before: Callable[[int, Snapshot], object] | None = None) -> list[Outcome]:
        """`before` is told the index of each call that is about to be made."""
        source, sandbox, outcomes = self.source, self._sandbox(calls), list[Outcome]()
        snapshot, counts = Snapshot(source.module, (spec.value for spec in source.signature.inputs)), []
        try:
            with suppress(Exception, Inconclusive), torch.compiler.set_stance("force_eager"):
                for index, call in enumerate(calls):
                    if self.hurries and index in (1, 2):
                        counts.append(snapshot.contents())
                        if index == 2 and not _hurry(*counts):
                            break
                    if before:
                        before(index, snapshot)
                    arguments, draws = source.arguments(self._copied(call)), sandbox.draws
                    # Libraries take shortcuts when they are not exported, which hold only for sensible inputs.
                    with nullcontext() if call.plausible else compat.as_if_exporting(), sandbox:
                        result = source.call_with(arguments)
                    outcomes.append(outcome_of(result, arguments, sandbox.foreign, sandbox.draws > draws))
        finally:
            sandbox.undo_writes()
            snapshot.restore()
        if sandbox.seeded is not None and any(outcome.random for outcome in self.trace(calls[:1])):
            raise StrettoError(
                f"The model sets a seed before it draws random numbers ({sandbox.seeded}), and a trace forgets the "
                "seed. Draw them once, into a buffer, or set the seed before each call."
            )
        return outcomes

    def trace(
        self, calls: Sequence[Call], before: Callable[[Node, Any], Any] = lambda node, args: args
    ) -> list[Outcome]:
        """`before` is the interpreter's."""
        device, sandbox, outcomes = self.source.device, self._sandbox(calls), list[Outcome]()
        graphs = [path.graph for path in self.captured.paths]
        random = random_tensors(graphs)
        with suppress(Exception, Inconclusive), without_autocast():
            state = {var.name: x.to(device, copy=True) for graph in graphs for var, x in graph.state.items()}
            for call in calls:
                path, leaves = path_at(self.captured, call.point), self._copied(call)
                assert path
                draws = sandbox.draws
                graph, held = path.graph, {var: state[var.name] for var in path.graph.state}
                with sandbox:
                    run = Interpreter(device, before=before).run(graph, leaves, call.point, held)
                decided = data_dependent_symbols([node.results for node in graph.nodes])
                in_range = all(s.low <= run.point[s.name] <= s.high for s in decided if s.name in run.point)
                known = [c for c in graph.checks if all(s.name in run.point for s in sizes.symbols(c))]
                if not in_range or not all(sizes.evaluate(check, run.point) for check in known):
                    break  # A compiled model refuses this call.
                written = {target: run.resolve(value) for target, value in graph.writes.items()}
                state |= {var.name: written[var] for var in held if var in written}
                arguments = self.source.arguments(list(map(written.get, graph.inputs, leaves)))
                outputs = list(map(run.resolve, graph.outputs))
                result = path.tree.build(iter(outputs))
                result = with_effects(result, arguments) if path.tree.kind == "effects" else result
                sure = [
                    x
                    for leaf, x in zip(graph.outputs, outputs, strict=True)
                    if isinstance(leaf, Var) and leaf not in random
                ]
                outcomes.append(
                    outcome_of(result, arguments, sandbox.foreign, sandbox.draws > draws, sure if random else None)
                )
        return outcomes

    def _sandbox(self, calls: Sequence[Call]) -> Sandbox:
        nodes = max(sum(1 for _ in path.graph.walk()) for path in self.captured.paths)
        return Sandbox(len(calls) * (4000 + 40 * nodes), self.watch)

    def _copied(self, call: Call) -> list[Any]:
        """Laid out as tracing takes inputs to be. A tensor that is given twice is still one."""
        copies = {
            id(x): x.detach().to(self.source.device).clone(memory_format=torch.contiguous_format)
            for x in call.leaves
            if isinstance(x, torch.Tensor)
        }
        return [copies.get(id(x), x) for x in call.leaves]


def _hurry(first: dict[Place, Contents], second: dict[Place, Contents]) -> bool:
    """Advance each int that two calls have moved by the same step, to one step short of a round number."""
    found = False
    for place, now in second.items():
        for key in differing(first[place], now):
            a, b, c = values = [contents.get(key) for contents in (place.before, first[place], now)]
            if all(type(value) is int for value in values) and b - a == c - b:  # type: ignore[operator]
                place.write(place.read() | {key: (c - b) * (MANY_CALLS - 1)})  # type: ignore[operator]
                found = True
    return found
