"""`stretto compile`, `run`, `verify`, `export` and `ops`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import stretto
from stretto.archive import format as saved_file
from stretto.archive.atomic import replacing
from stretto.cli import arrays, models
from stretto.cli.console import Exit, Output, table
from stretto.cli.files import DESCRIPTION, MODEL, PLAN, check_writable, traced_graphs
from stretto.compiled import CompiledModule, notes_of, runner_of
from stretto.errors import StrettoError
from stretto.integrations import plan
from stretto.integrations.triton_server.outputs import output_ports
from stretto.integrations.triton_server.repository import write as write_repository
from stretto.program.ports import as_call, named_outputs
from stretto.program.signature import dtype_name
from stretto.targets.tensorrt.converters.catalog import converted_ops
from stretto.verification import samples, verify
from stretto.verification.result import MismatchError


def compile_model(
    out: Output,
    spec: str,
    output: Path | None,
    shape_words: Sequence[str],
    example_files: Sequence[str],
    portable: bool,
    options: dict[str, Any],
) -> None:
    if output:
        check_writable(output, spec, *example_files, *options["calibration"] or (), kind=MODEL)
    with out.working(f"Loading {spec}"):
        model = models.load(spec)
    output = output or check_writable(Path(f"{model.stem}.stretto"), spec)
    args, kwargs = arrays.read(example_files) if example_files else (model.args, model.kwargs)
    has_examples = bool(example_files or kwargs) or not isinstance(args, tuple | list) or len(args) > 0
    shapes = models.parse_shapes(shape_words, model) if shape_words else None if has_examples else model.shapes or None
    has_ranges = isinstance(model.source, Path | torch.export.ExportedProgram) or hasattr(model.source, "inputs")
    if isinstance(model.source, torch.nn.Module) and not (shapes or has_examples or has_ranges):
        raise StrettoError(
            f"The sizes of the inputs of '{spec}' are unknown. Give them as in --shape x=1..8,3,224,224, "
            f"or give examples with --input. Its arguments are {model.input_names()}."
        )
    for name in ("in_pytorch", "in_fp32"):
        options[name] = [part for word in options[name] for part in word.split(",")]
    options["precision"] = options["precision"] and options["precision"].strip().lower()
    options["specialize"] = list(map(models.parse_sizes, options["specialize"])) or True
    options["calibration"] = options["calibration"] and [arrays.read([file]) for file in options["calibration"]]
    fast = stretto.compile(model.source, args, kwargs, shapes=shapes, **options)
    notes_of(fast)["source"] = models.as_saved(model.spec, output)
    with out.working(f"Saving {output}"):
        fast.save(output, portable=portable)
    size = output.expanduser().stat().st_size
    facts = {"file": str(output), "bytes": size, **asdict(fast.report)}
    out.result(facts, fast.report, f"Saved {output} ({size / 2**20:.1f} MiB).")


def load(out: Output, file: Path, allow_ops: Sequence[str]) -> CompiledModule:
    with out.working(f"Loading {file}"):
        return stretto.load(file, allow_ops=list(allow_ops))


def run_model(
    out: Output, file: Path, inputs: Sequence[str], output: Path | None, random: bool, allow_ops: Sequence[str]
) -> None:
    if random and inputs:
        raise StrettoError("Both --random and input files are given. Keep one.")
    if output:
        arrays.check_format(check_writable(output, file, *inputs))
    fast = load(out, file, allow_ops)
    signature = runner_of(fast).program.signature
    if random:
        leaves = samples.sample(signature, samples.usual_point(runner_of(fast).program))
    elif not inputs and signature.inputs:
        usage = "; ".join(fast.report.inputs)
        raise StrettoError(f"The model takes ({usage}). Give a file for each input, or --random to make them up.")
    else:
        leaves = arrays.read_call(out, signature, inputs)
    args, kwargs = as_call(signature, leaves)
    try:
        outputs = named_outputs(fast(*args, **kwargs))
    except (IndexError, RuntimeError) as error:  # From an op that checks its operands' values.
        raise StrettoError(f"The model fails on these inputs ({error}). Check their values.") from error
    if output:
        arrays.write(output, outputs)
    rows = [_summary(name, tensor) for name, tensor in outputs.items()]
    shown = ([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows)
    out.result(
        {"file": output and str(output), "outputs": rows},
        table(["Output", "Type", "Shape", "Min", "Mean", "Max"], shown),
        f"Saved {output}." if output else "To keep the outputs, add --output FILE.",
    )


def _summary(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    values = (tensor.abs() if tensor.is_complex() else tensor).double()
    figures = {key: float(getattr(values, key)()) if values.numel() else None for key in ("min", "mean", "max")}
    return {"name": name, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), **figures}


def verify_model(
    out: Output, file: Path, spec: str | None, inputs: Sequence[str], tolerance: float | None, allow_ops: Sequence[str]
) -> None:
    fast = load(out, file, allow_ops)
    if spec is None:
        spec = models.from_saved(notes_of(fast).get("source", ""), file)
        if not spec or models.is_code(spec):  # Code runs only where the user names it.
            command = shlex.join(["stretto", "verify", str(file), spec or "MODEL"])
            raise StrettoError(f"Name the model to compare with, as in `{command}`.")
    signature = runner_of(fast).program.signature
    calls = [as_call(signature, arrays.read_call(out, signature, inputs))] if inputs else None
    with out.working(f"Loading {spec}"):
        source = models.load(spec).source
    try:
        with out.working("Comparing"):
            result = verify(fast, source, calls, tolerance=tolerance)
    except MismatchError as error:
        result, out.status = error.result, Exit.CHECK_FAILED
    shown, culprit = [repr(result)], result.culprit
    if culprit and culprit.in_fp32:
        flags = shlex.join(word for name in culprit.in_fp32 for word in ("--in-fp32", name))
        shown = [repr(replace(result, culprit=replace(culprit, in_fp32=()))), f"  Compile with {flags}"]
    out.result({"ok": result.ok, **asdict(result)}, *shown)


def export_model(
    out: Output,
    file: Path,
    plan_file: Path | None,
    repository: Path | None,
    name: str | None,
    batching: bool,
    keep_names: bool,
    allow_ops: Sequence[str],
) -> None:
    if (plan_file is None) == (repository is None):
        raise StrettoError("Give one of --plan PLAN and --triton FOLDER.")
    if plan_file and (name or batching):
        raise StrettoError("--name and --batching are for --triton. Leave them out.")
    if repository and keep_names:
        raise StrettoError("--keep-names is for --plan. Leave it out.")
    saved = saved_file.read(file, allow_ops)
    program = saved.program
    if plan_file:
        description, json_file = plan.describe(program), Path(f"{plan_file}.json")
        check_writable(plan_file, file, kind=PLAN)
        check_writable(json_file, file, kind=DESCRIPTION)
        content = plan.only_engine(program).plan
        if keep_names:
            with out.working("Building the plan"):
                content, description = plan.with_own_names(program)
        with replacing(json_file) as text, replacing(plan_file) as binary:
            binary.write(content)
            text.write(json.dumps(description, indent=2).encode() + b"\n")
        facts = {"plan": str(plan_file), "description": str(json_file), **description}
        out.result(facts, f"Saved {plan_file}, a plan for {description['tensorrt']}, and its description {json_file}.")
    elif repository:
        outputs = output_ports(program, traced_graphs(saved, allow_ops))
        with out.working("Writing the repository"):
            facts = write_repository(
                repository.expanduser(), name or file.stem, file.expanduser(), program, outputs, batching, allow_ops
            )
        how = (
            "TensorRT back end" if facts["backend"] == "tensorrt" else "Python back end, which needs Stretto installed"
        )
        out.result(facts, f"Saved version {facts['version']} in {facts['folder']}, for Triton's {how}.")


def list_ops(out: Output, search: str) -> None:
    wanted = search.strip().lower().replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    matching = {family: [op for op in ops if wanted in op.lower()] for family, ops in converted_ops().items()}
    families = {family: ops for family, ops in matching.items() if ops}
    count = sum(map(len, families.values()))
    out.result(
        {"count": count, "ops": families},
        *[table(["Family", "Ops"], ((family, ", ".join(ops)) for family, ops in families.items()))] * bool(count),
        f"{count} ops have a converter. Others compile where PyTorch can decompose them into these.",
    )
