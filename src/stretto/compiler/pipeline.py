"""The stages of a compile, in order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from stretto.compiler.calibration import Calibration, calibrate
from stretto.compiler.mixed_types import check_float_types
from stretto.compiler.options import Options
from stretto.compiler.quantization import summary
from stretto.compiler.variants import Compilation
from stretto.errors import StrettoError
from stretto.frontends.torch.capture import Capture, capture
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.sparing import captured_around, outermost
from stretto.frontends.torch.trace import without_autocast
from stretto.program.report import Report
from stretto.program.signature import Signature
from stretto.program.steps import Program
from stretto.progress import Announce, progress
from stretto.runtime.store import Store, current_gpu
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import processes


def building_for(device: torch.device) -> torch.cuda.device:
    """Engines are built for the current GPU, so in this block it is the model's, if the model is on one."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def trace_model(source: Source) -> Capture:
    """The first half of a compile, which needs the model."""
    with building_for(source.device):
        processes.prepare(library.choose(torch.cuda.is_available()), current_gpu())
    with progress() as announce:
        announce("Tracing the model")
        captured = capture(source)
    with without_autocast():
        check_float_types(source.signature, (node for path in captured.paths for node in path.graph.walk()))
    return captured


def trace_sparing(source: Source, options: Options) -> tuple[Capture, Options]:
    """If the model does not export, the submodules that `in_pytorch` names are not traced, but called as they are."""
    try:
        return trace_model(source), options
    except StrettoError:
        if not (spared := outermost(source.module, options.in_pytorch)):
            raise
    names = tuple(name for name in options.in_pytorch if not name.startswith(tuple(f"{outer}." for outer in spared)))
    return captured_around(source, spared, trace_model), replace(options, in_pytorch=names)


class Compiler:
    """The second half, which needs only the graphs. It may build them several times, with different options."""

    def __init__(self, signature: Signature, captured: Capture, store: Store | None) -> None:
        self.signature, self.captured, self.store = signature, captured, store
        self.tensorrt = library.choose(torch.cuda.is_available())
        self.calibration: Calibration | None = None

    def calibrate(self, options: Options, calls: Iterable[list[Any]]) -> None:
        with progress() as announce:
            program, _ = self._program(options, announce, builds=False)
            announce("Calibrating")
            with torch.no_grad(), without_autocast():
                device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
                self.calibration = calibrate(program, calls, device)

    def build(self, options: Options, quiet: bool = False) -> Program:
        return self.build_with_rewrites(options, quiet)[0]

    def build_with_rewrites(self, options: Options, quiet: bool = False) -> tuple[Program, dict[str, bool]]:
        """The program, and the rewrites that it had a place for, with whether each was made."""
        if options.eight_bits and self.calibration is None:
            raise StrettoError(
                f"In {options.precision}, scales come from sample inputs, and there are none for these weights. "
                "Call `stretto.compile` on the model, with a few dozen real inputs as `calibration`."
            )
        with progress(quiet) as announce:
            program, compilation = self._program(options, announce, builds=True)
        while compilation.found.borrowed:
            compilation.found.borrowed.pop().own()
        notes = [summary(options.eight_bits, compilation.found.products)] if options.eight_bits else []
        if compilation.was_cut:
            notes.append("An engine gave wrong results when it was tried, so it is cut into smaller ones that do not")
        return replace(program, report=replace(program.report, notes=tuple(notes))), compilation.rewrites

    def _program(self, options: Options, announce: Announce, builds: bool) -> tuple[Program, Compilation]:
        paths, refusals = self.captured.paths, tuple(self.captured.refusals)
        options.check_names(path.graph for path in paths)
        compilation = Compilation(self.tensorrt, self.store, self.calibration, options, announce, builds)
        with torch.no_grad(), without_autocast():
            variants = tuple(compilation.variant(path, len(paths) == 1) for path in paths)
        inputs, release = [str(spec) for spec in self.signature.inputs], library.load(self.tensorrt).name
        report = Report(compilation.found.engines, compilation.found.fallbacks, inputs, options.precision, release)
        state = {var.name: value for path in paths for var, value in path.graph.state.items()}
        program = Program(self.signature, variants, refusals, state, self.tensorrt, report)
        return replace(program, kernels=options.allows_kernels, skip_padding=options.skip_padding), compilation
