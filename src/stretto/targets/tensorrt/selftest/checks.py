"""Runs cases and examples in child processes, and says how their results differ from the right ones."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from stretto.errors import StrettoError
from stretto.targets.tensorrt import layers, library, reference
from stretto.targets.tensorrt.quirks.examples import Example
from stretto.targets.tensorrt.quirks.table import QUIRKS
from stretto.targets.tensorrt.selftest.cases import CASES, RECORDED, ROUNDING, Bytes, Case, key
from stretto.targets.tensorrt.selftest.children import Children
from stretto.targets.tensorrt.selftest.launching import example_inputs, run_cases, run_example

CASES_PER_ENGINE = 4
EXAMPLE_TOLERANCE = 5e-2
"""Room for sums in a half type. The faults are much further off."""


@dataclass(frozen=True)
class Outcome:
    examples: dict[str, str | None]
    """For each fault that has an example, what went wrong with it, if anything."""
    cases: dict[str, str | None]
    """The same for each recorded case."""


def _read(data: Bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(data.copy()).view(dtype) if data.size else torch.empty(0, dtype=dtype)


def _difference(got: torch.Tensor, right: torch.Tensor, allowed: float, undefined: Sequence[int] = ()) -> str | None:
    close = torch.isclose(got, right, allowed, allowed, equal_nan=True) if right.is_floating_point() else got == right
    wrong = [place for place in (~close).nonzero().flatten().tolist() if place not in undefined]
    if not wrong:
        return None
    return f"{len(wrong)} of {len(right)} values differ, such as {got[wrong[0]].item()} for {right[wrong[0]].item()}"


def judge_case(name: str, outputs: Sequence[Bytes], recorded: Mapping[str, Bytes]) -> str | None:
    case = CASES[name]
    for index, (tensor, got) in enumerate(zip(case.graph.outputs, outputs, strict=True)):
        dtype = getattr(torch, tensor.dtype)
        allowed = ROUNDING.get(dtype, 0) if case.tolerance is None else case.tolerance
        if found := _difference(_read(got, dtype), _read(recorded[key(name, index)], dtype), allowed, case.undefined):
            return found
    return None


def right_outputs(example: Example) -> list[torch.Tensor]:
    graph = example.meaning or example.graph
    calls = enumerate(example.points)
    return [x for call, point in calls for x in reference.evaluate(graph, example_inputs(graph, point, call), point)]


def judge_example(example: Example, outputs: Sequence[Bytes]) -> str | None:
    for got, right in zip(outputs, right_outputs(example), strict=True):
        if found := _difference(_read(got, right.dtype), right.flatten(), EXAMPLE_TOLERANCE):
            return found
    return None


def suits(case: Case, trt: library.Library, gpu: tuple[int, ...]) -> bool:
    """Whether a GPU of that compute capability can run the case."""
    made = case.graph.layers
    if any(trt.cannot_run(layer, gpu) for layer in made):
        return False
    return not any(isinstance(x.op, layers.QuantizedMatMul) and trt.obstacle_to(x.op.kind, gpu) for x in made)


def batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + CASES_PER_ENGINE] for start in range(0, len(names), CASES_PER_ENGINE))


def attempt(children: Children, batch: Sequence[str]) -> dict[str, list[Bytes] | StrettoError]:
    """Each case's outputs or error. If their engine fails, each gets one of its own."""
    try:
        return dict(children.call(partial(run_cases, batch)))
    except StrettoError as error:
        if len(batch) == 1:
            return {batch[0]: error}
    return {name: attempt(children, [name])[name] for name in batch}


def check(faults: Sequence[str], cases: Sequence[str], processes: int) -> Outcome:
    with np.load(RECORDED) as file:
        recorded = dict(file)

    def try_example(name: str, example: Example) -> str | None:
        try:
            return judge_example(example, children.call(partial(run_example, name)))
        except StrettoError as error:
            return str(error)

    # The children end first, so that Ctrl-C does not wait for the threads. Examples go first, as some cost a process.
    with ThreadPoolExecutor(processes) as threads, Children() as children:
        tried = {name: threads.submit(try_example, name, make()) for name in faults if (make := QUIRKS[name].example)}
        verdicts = {
            name: str(result) if isinstance(result, StrettoError) else judge_case(name, result, recorded)
            for results in threads.map(partial(attempt, children), batches(cases))
            for name, result in results.items()
        }
        return Outcome({name: verdict.result() for name, verdict in tried.items()}, verdicts)
