"""The `stretto` command: its options and help. The work is imported on use, so that --help is quick."""

# ruff: noqa: PLC0415

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import stretto
from stretto.cli.console import reporting

app = typer.Typer(
    help="Compile PyTorch, ONNX and PaddlePaddle models to TensorRT engines, then check, time and ship them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODELS = "A .pt2 or .onnx file, a Paddle model, timm:NAME, hf:NAME or package.module:factory."
_INPUTS = "A .npy, .npz or .safetensors file, or NAME=FILE. Arrays go by name, or else in order."
_TRTEXEC = "In place of --shape, as trtexec takes it: x:1x3x224x224,mask:1x224."

File = Annotated[Path, Argument(metavar="FILE", help="A file that `stretto compile` or `save` wrote.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, even for an error.")]
Inputs = Annotated[list[str] | None, Option("--input", "-i", metavar="FILE", help=_INPUTS)]
AllowOps = Annotated[list[str] | None, Option("--allow-op", metavar="OP", help="An op of your own that FILE may call.")]
Imports = Annotated[
    list[str] | None, Option("--import", metavar="MODULE", help="A module or file with your ops and converters.")
]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"stretto {stretto.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


@app.command("compile")
def compile_(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODELS)],
    output: Annotated[Path | None, Option("--output", "-o", help="By default, the model's name + .stretto.")] = None,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", "--shapes", "-s", metavar="[INPUT=]SIZES", help="For each input, as in x=1..8,3,224,224."),
    ] = None,
    smallest: Annotated[str | None, Option("--min-shapes", "--minShapes", metavar="SHAPES", help=_TRTEXEC)] = None,
    tuned: Annotated[str | None, Option("--opt-shapes", "--optShapes", metavar="SHAPES", help=_TRTEXEC)] = None,
    largest: Annotated[str | None, Option("--max-shapes", "--maxShapes", metavar="SHAPES", help=_TRTEXEC)] = None,
    examples: Inputs = None,
    precision: Annotated[str | None, Option("--precision", "-p", help="fp16, bf16, fp8 or int8.")] = None,
    calibration: Annotated[
        list[str] | None, Option(metavar="FILE", help="For fp8 and int8, the inputs of one real call. Give many.")
    ] = None,
    tune: Annotated[bool, Option(help="Time other ways to run it on this GPU, and keep the fastest.")] = False,
    fallback: Annotated[bool, Option(help="Let PyTorch run the ops that TensorRT cannot.")] = True,
    kernels: Annotated[bool, Option(help="Let Stretto's own GPU kernels run what they run faster.")] = True,
    skip_padding: Annotated[bool, Option(help="Let them leave out the positions that attention's mask hides.")] = False,
    in_pytorch: Annotated[list[str] | None, Option(metavar="NAME", help="An op or submodule for PyTorch.")] = None,
    in_fp32: Annotated[list[str] | None, Option(metavar="NAME", help="An op or submodule not to narrow.")] = None,
    specialize: Annotated[
        list[str] | None, Option(metavar="SIZES", help="Add a static engine, as for batch=1,tokens=128.")
    ] = None,
    buckets: Annotated[
        bool | None, Option(help="Cover the range with static engines now. By default, only if there is a GPU.")
    ] = None,
    portable: Annotated[bool, Option(help="Keep the layers, so that any TensorRT can build them again.")] = True,
    cache: Annotated[bool, Option(help="Use the engine cache.")] = True,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Compile a model and save it."""
    with reporting(as_json, imports) as out:
        from stretto.cli.commands import compile_model

        options = {
            "precision": precision,
            "calibration": calibration,
            "tune": tune,
            "fallback": fallback,
            "kernels": kernels,
            "skip_padding": skip_padding,
            "cache": cache,
            "buckets": buckets,
        }
        names = {"in_pytorch": in_pytorch or [], "in_fp32": in_fp32 or [], "specialize": specialize or []}
        ends = {"min": smallest, "opt": tuned, "max": largest}
        words = [*(f"--{end}Shapes={given}" for end, given in ends.items() if given), *(shapes or [])]
        compile_model(out, model, output, words, examples or [], portable, options | names)


@app.command()
def run(
    file: File,
    inputs: Annotated[list[str] | None, Argument(metavar="[INPUT]...", help=_INPUTS)] = None,
    more_inputs: Inputs = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npy, .npz or .safetensors file.")] = None,
    random: Annotated[bool, Option("--random", help="Make up inputs of the tuned shapes.")] = False,
    allow_ops: AllowOps = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run a compiled model on arrays from files."""
    with reporting(as_json, imports) as out:
        from stretto.cli.commands import run_model

        run_model(out, file, [*(inputs or []), *(more_inputs or [])], output, random, allow_ops or [])


@app.command()
def verify(
    file: File,
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="By default, what FILE was compiled from.")] = None,
    inputs: Inputs = None,
    tolerance: Annotated[float | None, Option(help="The largest relative error to allow.")] = None,
    allow_ops: AllowOps = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Compare a compiled model with its source. Exits with 1 if they differ."""
    with reporting(as_json, imports) as out:
        from stretto.cli.commands import verify_model

        verify_model(out, file, model, inputs or [], tolerance, allow_ops or [])


@app.command()
def bench(
    file: File,
    inputs: Inputs = None,
    calls: Annotated[int, Option(min=1, max=1_000_000, help="How many calls to time at each shape.")] = 200,
    against: Annotated[str | None, Option(metavar="MODEL", help="Also time this source in PyTorch.")] = None,
    allow_ops: AllowOps = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Time a compiled model on the GPU."""
    with reporting(as_json, imports) as out:
        from stretto.cli.timing import bench_model

        bench_model(out, file, inputs or [], calls, against, allow_ops or [])


@app.command()
def inspect(
    file: File,
    html: Annotated[Path | None, Option(metavar="PAGE", help="Also write one self-contained page.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each layer on the GPU.")] = False,
    inputs: Inputs = None,
    allow_ops: AllowOps = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show a compiled model's inputs, engines and fallbacks."""
    with reporting(as_json, imports) as out:
        from stretto.cli.inspection import inspect_model

        inspect_model(out, file, html, profile, inputs or [], allow_ops or [])


@app.command()
def export(
    file: File,
    plan: Annotated[Path | None, Option("--plan", metavar="PLAN", help="Write the plan, and PLAN.json.")] = None,
    triton: Annotated[Path | None, Option(metavar="FOLDER", help="Add the model to this Triton repository.")] = None,
    name: Annotated[str | None, Option(help="The model's name in Triton. By default, FILE's.")] = None,
    batching: Annotated[
        bool, Option("--batching", help="Let Triton join requests. Rows must not affect each other.")
    ] = False,
    keep_names: Annotated[bool, Option("--keep-names", help="Name the plan's tensors as the model does.")] = False,
    allow_ops: AllowOps = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write a bare TensorRT plan, or a Triton model repository."""
    with reporting(as_json, imports) as out:
        from stretto.cli.commands import export_model

        export_model(out, file, plan, triton, name, batching, keep_names, allow_ops or [])


@app.command()
def ops(
    search: Annotated[str, Argument(metavar="[TEXT]", help="List only the ops whose names hold this.")] = "",
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """List the ops that have a converter."""
    with reporting(as_json, imports) as out:
        from stretto.cli.commands import list_ops

        list_ops(out, search)


@app.command()
def doctor(
    check: Annotated[bool, Option("--check", help="Also test TensorRT's layers and known faults on the GPU.")] = False,
    as_json: Json = False,
) -> None:
    """Check that the GPU, driver, PyTorch and TensorRT go together. Exits with 1 if not."""
    with reporting(as_json, None) as out:
        from stretto.cli.doctor import examine

        examine(out, check)


def main() -> None:
    app(prog_name="stretto")
