"""Starts a saved program, building its engines again where the saved plans do not fit."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from stretto.archive.format import Saved, refusing
from stretto.archive.walk import instances, rewritten
from stretto.errors import StrettoError, StrettoWarning
from stretto.program.report import EngineReport
from stretto.program.steps import Program
from stretto.runtime.store import Store, plan_for
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.step import Bucket, EngineStep

Started = TypeVar("Started")


def gpu_model(tensorrt: str, device: torch.device | None = None) -> str:
    """Classic TensorRT loads a plan from another model of GPU with only a warning that it may fail or deadlock."""
    return torch.cuda.get_device_name(device) if tensorrt == library.CLASSIC and torch.cuda.is_available() else ""


def start(saved: Saved, store: Store | None, run: Callable[[Program], Started]) -> Started:
    """`run(program)`, which raises `StrettoError` if TensorRT refuses a plan."""
    program, gpu = saved.program, torch.cuda.is_available()
    if not instances(program, EngineStep):
        return run(program)
    if not saved.portable and not gpu:
        raise StrettoError(
            "The model was saved with `portable=False`, so it runs only on a GPU, and there is no usable one. "
            "Load it where there is, or save it again without that option."
        )
    # A plan that cannot be built again goes to its own flavour of TensorRT, even if another is preferred.
    tensorrt = library.choose(gpu) if saved.portable or not library.installed(program.tensorrt) else program.tensorrt
    release = library.load(tensorrt).name
    if (tensorrt, release) != (program.tensorrt, program.report.tensorrt):
        misfit = f"The model's engines were built by {program.report.tensorrt}, and this is {release}."
    elif saved.gpu and saved.gpu != (here := gpu_model(tensorrt)):
        misfit = f"The model's engines were built for the {saved.gpu}, and this is {here or 'no GPU'}."
    else:
        try:
            return run(program)
        except StrettoError as error:
            misfit = str(error)
    if not saved.portable:
        raise StrettoError(
            f"{misfit} It was saved with `portable=False`, so they cannot be built again. Load it with the "
            "TensorRT and the kind of GPU that built it, or compile it here."
        )
    warnings.warn(
        f"{misfit} Building the engines again from their layers; save the model again to keep them.",
        StrettoWarning,
        stacklevel=3,
    )
    return run(_rebuilt(program, tensorrt, release, store))


def _rebuilt(program: Program, tensorrt: str, release: str, store: Store | None) -> Program:
    earlier = iter(program.report.engines)
    engines: list[EngineReport] = []

    def rebuild(step: EngineStep) -> EngineStep:
        with refusing("the model"):
            step.graph.verify()
            report = next(earlier)
        began = time.perf_counter()
        plan = plan_for(step.graph, tensorrt, store, awaited=True)
        engines.append(replace(report, plan_bytes=len(plan), build_seconds=time.perf_counter() - began))
        return replace(step, plan=plan, buckets=tuple(Bucket(b.ranges, b.listed) for b in step.buckets), choices=())

    program = rewritten(program, EngineStep, rebuild)
    return replace(program, tensorrt=tensorrt, report=replace(program.report, engines=engines, tensorrt=release))
