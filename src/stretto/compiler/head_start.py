"""Tracing keeps one core busy. The others start the processes that will work beside the build of the engine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from stretto.compiler.options import Options
from stretto.compiler.pipeline import building_for
from stretto.frontends.torch.source import Source
from stretto.runtime.store import CORES_EACH
from stretto.system import cores
from stretto.targets.kernels import is_available
from stretto.targets.kernels.compiling import compile_all
from stretto.targets.kernels.convolutions.claims import MIN_WEIGHTS
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import jobs, processes


@contextmanager
def head_start(source: Source, options: Options) -> Iterator[None]:
    """For a model of fixed shapes that is large enough to need them. Those that get no job end with the block."""
    weights = (*source.module.parameters(), *source.module.buffers())
    is_large = sum(x.numel() for x in weights if not torch.nn.parameter.is_lazy(x)) >= MIN_WEIGHTS
    with ExitStack() as started:
        if is_large and not source.symbols and torch.cuda.is_available() and library.choose(True) == library.RTX:
            with building_for(source.device):
                _start(started, options.allows_kernels and is_available())
        yield


def _start(started: ExitStack, has_kernels: bool) -> None:
    ahead = partial(processes.started_ahead, module=library.RTX, gpu=torch.cuda.current_device())
    if has_kernels and cores() >= 2:
        major, minor = torch.cuda.get_device_capability()
        rehearsal = partial(compile_all, kernels=[], capability=10 * major + minor, threads=1)
        started.enter_context(ahead(compile_all, rehearsal=rehearsal))
    if cores() >= CORES_EACH:
        started.enter_context(ahead(jobs.compile_kernels))
    if cores() >= CORES_EACH and has_kernels:
        started.enter_context(ahead(jobs.build_bucket))
