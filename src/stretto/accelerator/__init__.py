"""`stretto.accelerate` and `stretto.acceleration`.

Each method that could be a part gets an `entry`, which learns from the calls that pass through it. A part is compiled
inside a real call, with that call as its example. If it does not compile, the same call goes on into its children.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stretto.accelerator import saving
from stretto.accelerator.builds import Phase
from stretto.accelerator.modules import roots_of
from stretto.accelerator.options import Choices
from stretto.accelerator.state import Acceleration, entries_of
from stretto.archive.format import File
from stretto.errors import StrettoError, StrettoWarning

Thing = TypeVar("Thing")


def accelerate(
    thing: Thing,
    sample: Callable[[], object] | None = None,
    *,
    precision: Any = None,
    shapes: Any = None,
    saved: File | None = None,
    **options: Any,
) -> Thing:
    """Make the models in `thing` run on TensorRT, in place, and return `thing`.

    A call that no engine takes runs the original code, and leads to a wider build.

    Args:
        thing: A module, or an object that holds some, such as a pipeline.
        sample: A function with no arguments that uses `thing` as the application will. It is run twice: to learn
            the sizes, and to compile. Without one, the first real calls do both.
        precision: As for `compile`.
        shapes: Ranges to use in place of learnt ones, as for `compile`, or a dict of such dicts by part.
        saved: A file from `acceleration(thing).save`, whose engines are used in place of compiling.
        options: Other options of `compile`, and `allow_ops` of `load`.

    Raises:
        StrettoError: If an argument is wrong. A part that does not compile is no error: see `acceleration`.
    """
    if not (roots := roots_of(thing)):
        raise StrettoError(
            f"This {type(thing).__name__} is no `nn.Module`, and holds none. Pass a model, or a pipeline that has one. "
            "For the file of a model, use `stretto.compile`."
        )
    if sample is not None and not _takes_nothing(sample):
        raise StrettoError(
            f"`sample` is a {type(sample).__name__} that cannot be called as `sample()`. "
            "Give a function with no arguments that uses the model, such as `lambda: model(x)`."
        )
    choices = Choices(roots, precision, shapes, options)
    state = Acceleration(roots, choices, None if saved is None else _read(saved, roots, choices))
    try:
        if not state.entries:
            raise StrettoError(
                f"This {type(thing).__name__} has no Python method to compile. Pass the `nn.Module` itself, and not "
                "its TorchScript or a `DataParallel` around it."
            )
        if not torch.cuda.is_available():
            message = "There is no usable GPU, so compiled calls run on the slow reference evaluator, not on TensorRT."
            warnings.warn(message, StrettoWarning, stacklevel=2)
        if sample is not None:
            _run_sample(state, sample)
        elif saved is not None:
            state.shared.phase = Phase.SAMPLED
    except BaseException:
        state.restore()
        raise
    return thing


def acceleration(thing: Any) -> Acceleration:
    """The state of something that `accelerate` has changed. It prints as a table of the parts."""
    for module in (module for root in roots_of(thing).values() for module in root.modules()):
        for entry in entries_of(module):
            return entry.state
    raise StrettoError(f"This {type(thing).__name__} is not accelerated. Call `stretto.accelerate` on it first.")


def _takes_nothing(sample: Any) -> bool:
    try:
        inspect.signature(sample).bind()
    except ValueError:  # A builtin may have no signature.
        return True
    except TypeError:
        return False
    return not isinstance(sample, torch.nn.Module)


def _read(file: File, roots: dict[str, torch.nn.Module], choices: Choices) -> saving.Saved:
    saved = saving.read(file)
    if set(saved.models).isdisjoint(map(saving.architecture, roots.values())):
        kinds = ", ".join(sorted({model.partition(" ")[0] for model in saved.models}))
        raise StrettoError(
            f"`saved` was made for another model (a {kinds}), whose class or layers differ from this one's. "
            "Leave it out, and save this model's own."
        )
    if choices.precision not in (None, saved.precision):
        raise StrettoError(
            f"`precision` is {choices.precision!r}, but `saved` was made with {saved.precision!r}. Leave one out."
        )
    choices.precision = saved.precision
    return saved


def _run_sample(state: Acceleration, sample: Callable[[], object]) -> None:
    for phase in (Phase.WATCHING_SAMPLE, Phase.COMPILING_SAMPLE):
        state.shared.phase = phase
        sample()
        if state.compiled_calls and not state.eager_calls:  # The saved engines took it all.
            break
    state.shared.phase = Phase.SAMPLED
    for part, name in sorted(state.shared.choices.unused, key=str):
        raise StrettoError(
            f"`shapes` names '{name}', but the sample gave no such tensor to {repr(part) if part else 'any part'}. "
            f"Use the names in this table.\n{state}"
        )
    if not state.compiled_calls:
        warnings.warn(f"Nothing that the sample ran was compiled.\n{state}", StrettoWarning, stacklevel=3)
    for each in state.parts:
        each.start_counting()
