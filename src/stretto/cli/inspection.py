"""`stretto inspect`: one description of a saved model, printed as tables, as JSON or as a page."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from stretto.archive import format as saved_file
from stretto.archive.atomic import replacing
from stretto.archive.ops import ANY_OP
from stretto.archive.walk import instances
from stretto.aten.graph import AtenGraph
from stretto.cli import arrays, page, timing
from stretto.cli.commands import load
from stretto.cli.console import Output, table
from stretto.cli.files import check_writable, traced_graphs
from stretto.errors import StrettoError
from stretto.ir import sizes
from stretto.runtime.program import EngineStep, Program, Slot, TorchStep, Variant
from stretto.serving.ports import output_names
from stretto.verification import samples

SLOWEST_SHOWN = 15

Times = Mapping[EngineStep, Mapping[str, float]]


def inspect_model(
    out: Output, file: Path, html: Path | None, profile: bool, inputs: Sequence[str], allow_ops: Sequence[str]
) -> None:
    if html:
        check_writable(html, file, *inputs)
    if profile:
        timing.need_gpu("--profile")
    elif inputs:
        raise StrettoError("--input is for --profile. Add that, or leave it out.")
    with out.working(f"Reading {file}"):
        saved = saved_file.read(file, [ANY_OP])  # Reading calls no op.
    program, times, profiled = saved.program, dict[EngineStep, dict[str, float]](), None
    if profile:
        fast = load(out, file, allow_ops)
        program, signature = fast._program, fast._program.signature
        given = arrays.read_call(out, signature, inputs) if inputs else None
        leaves = given or samples.sample(signature, samples.usual_point(program))
        with out.working("Timing each layer"):
            times = timing.profile(fast, leaves)
        profiled = {"gpu": torch.cuda.get_device_name(fast._device), "inputs": samples.describe_call(signature, leaves)}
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
    numbers = {step: index for index, step in enumerate(instances(program, EngineStep))}
    paths = [
        {
            "condition": None if sizes.known(variant.condition) else str(variant.condition),
            "steps": _steps(program, variant, graphs[index] if graphs else None, numbers, times),
        }
        for index, variant in enumerate(program.variants)
    ]
    refusals = [{"condition": str(condition), "reason": reason} for condition, reason in program.refusals]
    return {**asdict(program.report), "paths": paths, "refusals": refusals}


def _steps(
    program: Program, variant: Variant, graph: AtenGraph | None, numbers: Mapping[EngineStep, int], times: Times
) -> list[dict[str, Any]]:
    nodes = {node.origin.name: node for node in graph.nodes} if graph else {}
    makers = dict.fromkeys(range(len(program.signature.inputs)), 0)
    steps: list[dict[str, Any]] = [{"kind": "inputs", "title": "Inputs", "lines": program.report.inputs, "reads": []}]

    def reads(slots: Any) -> list[int]:
        return sorted({makers[slot] for slot in slots if slot in makers})

    for step in variant.steps:
        if isinstance(step, EngineStep):
            origins = dict.fromkeys(layer.origin for layer in step.graph.layers)
            ops = Counter(str(nodes[name].op) for name in origins if name in nodes)
            layers = []
            for name, milliseconds in times.get(step, {}).items():
                within = [nodes[origin].origin for origin in re.findall(r"(\w+)#\d+", name) if origin in nodes]
                modules, lines = (list(dict.fromkeys(filter(None, (getattr(o, f) for o in within)))) for f in _PLACES)
                layers.append({"name": name, "ms": milliseconds, "modules": modules, "sources": lines})
            made = {"kind": "engine", "title": f"Engine {numbers[step]}", "engine": numbers[step]}
            made |= {"ops": dict(ops.most_common()), "times": layers, "reads": reads(step.inputs)}
        else:
            assert isinstance(step, TorchStep)
            reasons = dict.fromkeys(f.reason for f in program.report.fallbacks if f.op == str(step.op))
            made = {"kind": "pytorch", "title": str(step.op), "lines": list(reasons)}
            made["reads"] = reads(slot.index for slot in instances(step.args, Slot))
        makers |= {slot: len(steps) for slot in step.outputs if slot is not None}
        steps.append(made)
    results = [leaf.index for leaf in (*variant.outputs, *variant.writes.values()) if isinstance(leaf, Slot)]
    return [
        *steps,
        {"kind": "outputs", "title": "Outputs", "lines": output_names(variant.tree), "reads": reads(results)},
    ]


_PLACES = ("module", "source")
