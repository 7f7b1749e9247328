"""`stretto inspect`: one description of a saved model, printed as tables, as JSON or as a page."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from stretto.archive import format as saved_file
from stretto.archive.atomic import replacing
from stretto.archive.ops import ANY_OP
from stretto.cli import arrays, page, timing
from stretto.cli.commands import load
from stretto.cli.console import Output, table
from stretto.cli.files import PAGE, check_writable, traced_graphs
from stretto.compiled import runner_of
from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, leaves
from stretto.graph.conditions import in_words
from stretto.program.ports import output_names
from stretto.program.report import EngineReport
from stretto.program.steps import ControlStep, Program, Variant
from stretto.targets.interface import Slot
from stretto.targets.pytorch.step import TorchStep
from stretto.targets.tensorrt.step import EngineStep
from stretto.verification import samples

SLOWEST_SHOWN = 15
_CONTROL = {
    "cond": ("Branch", "it picks one of the two parts that follow"),
    "while": ("Loop", "it repeats the test and the step that follow"),
}

Times = Mapping[EngineStep, Mapping[str, float]]


def inspect_model(
    out: Output, file: Path, html: Path | None, profile: bool, inputs: Sequence[str], allow_ops: Sequence[str]
) -> None:
    if html:
        check_writable(html, file, *inputs, kind=PAGE)
    if profile:
        timing.need_gpu("--profile")
    elif inputs:
        raise StrettoError("--input is for --profile. Add that, or leave it out.")
    with out.working(f"Reading {file}"):
        saved = saved_file.read(file, [ANY_OP])  # Reading calls no op.
    program, times, profiled = saved.program, dict[EngineStep, dict[str, float]](), None
    if profile:
        fast = load(out, file, allow_ops)
        program, signature = runner_of(fast).program, runner_of(fast).program.signature
        given = arrays.read_call(out, signature, inputs) if inputs else None
        call = given or samples.sample(signature, samples.usual_point(program))
        with out.working("Timing each layer"):
            times = timing.profile(fast, call)
        profiled = {
            "gpu": torch.cuda.get_device_name(runner_of(fast).device),
            "inputs": samples.describe_call(signature, call),
        }
    facts = {
        "file": file.name,
        "bytes": file.expanduser().stat().st_size,
        "stretto": saved.stretto,
        "source": saved.notes.get("source"),
        "portable": saved.portable,
        "profile": profiled,
        **describe(program, traced_graphs(saved, [ANY_OP]), times),
    }
    heading = f"{file}: {facts['bytes'] / 2**20:.1f} MiB, saved by Stretto {saved.stretto}"
    heading += f" from {facts['source']}" * bool(facts["source"]) + ", not portable" * (not saved.portable)
    shown: list[Any] = [heading, program.report]
    if layers := [(s["title"], x) for path in facts["paths"] for s in path["steps"] for x in s.get("times", ())]:
        slowest = sorted(layers, key=lambda pair: -pair[1]["ms"])[:SLOWEST_SHOWN]
        rows = ((title, x["name"][:80], ", ".join(x["modules"])[:60], f"{x['ms']:.4f} ms") for title, x in slowest)
        shown += [table(["In", "Slowest layers", "Submodules", "Time"], rows)]
    if html:
        with replacing(html) as written:
            written.write(page.render(facts).encode(errors="replace"))
        shown.append(f"Saved {html}.")
    out.result(facts, *shown)


def describe(program: Program, graphs: Sequence[AtenGraph], times: Times) -> dict[str, Any]:
    """The report, and for each path through the model its steps in order, with the earlier ones that each reads."""
    unclaimed = dict(enumerate(program.report.engines))
    paths = []
    for index, variant in enumerate(program.variants):
        outline = _Outline(program, graphs[index] if graphs else None, times, unclaimed)
        start = outline.add("inputs", "Inputs", [], lines=program.report.inputs)
        ends = outline.follow(variant, dict.fromkeys(range(len(program.signature.inputs)), start))
        outline.add("outputs", "Outputs", ends, lines=output_names(variant.tree))
        condition = None if sizes.known(variant.condition) else in_words(variant.condition)
        paths.append({"condition": condition, "steps": outline.steps})
    refusals = [{"condition": in_words(condition), "reason": reason} for condition, reason in program.refusals]
    return {**asdict(program.report), "paths": paths, "refusals": refusals}


class _Outline:
    def __init__(
        self, program: Program, graph: AtenGraph | None, times: Times, unclaimed: dict[int, EngineReport]
    ) -> None:
        self.program, self.times, self.unclaimed = program, times, unclaimed
        # An engine may hold a cast of a fallback's operand, under that op's name.
        left = {(fallback.op, fallback.source) for fallback in program.report.fallbacks}
        self.nodes = {
            n.origin.name: n for n in (graph.nodes if graph else ()) if (str(n.op), n.origin.source) not in left
        }
        self.steps: list[dict[str, Any]] = []

    def add(self, kind: str, title: str, reads: Iterable[int], **facts: Any) -> list[int]:
        self.steps.append({"kind": kind, "title": title, "reads": sorted(set(reads)), **facts})
        return [len(self.steps) - 1]

    def follow(self, variant: Variant, makers: dict[int, list[int]], nested: bool = False) -> list[int]:
        """Add the steps. `makers` has those that fill each slot. Returns those that make the results."""

        def reads(slots: Iterable[int | None]) -> list[int]:
            return [maker for slot in slots if slot is not None for maker in makers.get(slot, ())]

        for step in variant.steps:
            if isinstance(step, EngineStep):
                made = self._engine(step, reads(step.inputs), {} if nested else self.nodes)
            elif isinstance(step, TorchStep):
                reasons = dict.fromkeys(f.reason for f in self.program.report.fallbacks if f.op == str(step.op))
                made = self.add("pytorch", str(step.op), reads(_slots(step.args)), lines=list(reasons))
            else:
                assert isinstance(step, ControlStep)
                title, what = _CONTROL[step.kind]
                start = self.add("pytorch", title, reads(_slots(step.args)), lines=[what])
                inputs = dict.fromkeys(range(len(step.args) - (step.kind == "cond")), start)
                made = [end for block in step.blocks for end in self.follow(block, dict(inputs), True)] or start
            makers |= {slot: made for slot in step.outputs if slot is not None}
        return reads(_slots((variant.outputs, tuple(variant.writes.values()))))

    def _engine(self, step: EngineStep, reads: list[int], nodes: Mapping[str, Node]) -> list[int]:
        # The report lists engines in the order of building, which in a branch is not that of running.
        number = next(n for n, engine in self.unclaimed.items() if engine.plan_bytes == len(step.plan))
        del self.unclaimed[number]
        origins = dict.fromkeys(layer.origin for layer in step.graph.layers)
        ops = Counter(str(nodes[name].op) for name in origins if name in nodes)
        layers = []
        for name, milliseconds in self.times.get(step, {}).items():
            within = [nodes[origin].origin for origin in re.findall(r"(\w+)#\d+", name) if origin in nodes]
            modules = list(dict.fromkeys(origin.module for origin in within if origin.module))
            sources = list(dict.fromkeys(origin.source for origin in within if origin.source))
            layers.append({"name": name, "ms": milliseconds, "modules": modules, "sources": sources})
        return self.add("engine", f"Engine {number}", reads, engine=number, ops=dict(ops.most_common()), times=layers)


def _slots(arguments: Any) -> list[int]:
    return [leaf.index for leaf in leaves(arguments) if isinstance(leaf, Slot)]
