"""`stretto.verify`."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from stretto.compiled import CompiledModule, recipe_of, runner_of
from stretto.compiler.options import Options
from stretto.errors import StrettoError
from stretto.program.paddle_tensors import from_paddle_tensors
from stretto.runtime.calls import read_calls
from stretto.verification import samples
from stretto.verification.advice import explained
from stretto.verification.judge import Judge, LazyTrace
from stretto.verification.result import MismatchError, Verification
from stretto.verification.source import runnable, traceable

__all__ = ["verify"]


def verify(
    fast: CompiledModule, model: Any, calls: Iterable[Any] | None = None, *, tolerance: float | None = None
) -> Verification:
    """Compare a compiled model with its source. Neither is changed.

    Args:
        fast: What `stretto.compile` or `stretto.load` returned.
        model: The source, in any form that `stretto.compile` takes, or a function that gives the right results.
        calls: Each a tensor, a tuple of arguments, a dict of keyword arguments, or `(args, kwargs)`.
            By default, made-up inputs at the smallest, tuned and largest shapes.
        tolerance: The largest error allowed. By default it follows from the precision, and from how
            far rounding to that precision moves this source.

    Raises:
        StrettoError: If they differ. It names the first op that diverges, and its `result` has the details.
    """
    if not isinstance(fast, CompiledModule):
        raise StrettoError(f"`fast` is a {type(fast).__name__}. Pass the compiled model first, then its source.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise StrettoError(f"`tolerance` is {tolerance}. Give a relative error, such as 0.01.")
    program, on_gpu = runner_of(fast).program, runner_of(fast).device.type == "cuda"
    source = runnable(model, program.signature)
    judge = Judge(source, LazyTrace(partial(traceable, model, source)), program, _options(fast), on_gpu, tolerance)
    compared, failing = [], []
    with torch.no_grad():
        for label, leaves in _calls(fast, calls):
            compared.append(judge.compare(fast, label, leaves))
            failing += [leaves] * bool(compared[-1].problem)
        if not compared:
            raise StrettoError("`calls` is empty. Give at least one, or leave it out to have them made up.")
        ran_on = torch.cuda.get_device_name(runner_of(fast).device) if on_gpu else "the reference evaluator"
        result = Verification(compared, judge.tolerance, ran_on)
        if failing:
            raise MismatchError(explained(result, fast, judge, failing))
    return result


def _options(fast: CompiledModule) -> Options:
    try:
        return recipe_of(fast).options
    except StrettoError:  # It was saved without its trace, or by another version of Stretto.
        return Options(runner_of(fast).program.report.precision)


def _calls(fast: CompiledModule, calls: Any) -> Iterator[tuple[str, list[Any]]]:
    signature = runner_of(fast).program.signature
    if calls is None:
        for label, point in samples.points(runner_of(fast).program).items():
            yield label, samples.sample(signature, point)
        return
    for index, leaves in enumerate(read_calls(signature, from_paddle_tensors(calls))):
        yield f"call {index}", leaves
