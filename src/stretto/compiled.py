"""The compiled model that users hold, and `stretto.load`."""

import io
import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from stretto import compat
from stretto.archive import format as saved_file
from stretto.archive.cache import CacheOption, open_cache
from stretto.archive.codec import Encoded, decode, encode
from stretto.archive.format import File, Saved
from stretto.archive.ops import ANY_OP
from stretto.archive.rebuild import gpu_model, start
from stretto.errors import StrettoError, summarize
from stretto.program.paddle_tensors import call_in_kind
from stretto.program.report import Report
from stretto.program.steps import Program
from stretto.runtime.runner import Runner

if TYPE_CHECKING:
    from stretto.compiler.recipe import Recipe, Weights


class CompiledModule(torch.nn.Module):
    """A compiled model. Call it as you would the original; it computes no gradients."""

    def __init__(
        self,
        program: Program,
        *,
        recipe: "Recipe | Encoded | None" = None,
        allow_ops: tuple[str, ...] = (),
        notes: dict[str, str] | None = None,
        **how: Any,
    ) -> None:
        """Use `stretto.compile` or `stretto.load`. A recipe from a file stays encoded, as it needs the compiler."""
        super().__init__()
        self._runner = Runner(program, **how)
        self._recipe, self._allow_ops, self._notes = recipe, allow_ops, dict(notes or {})
        self._how: dict[str, Any] = how | {"device": self._runner.device}
        self.eval()
        compat.spare_global_hooks(self)  # They ran on the model, and what they did is in its trace.
        self.register_load_state_dict_pre_hook(_refuse_weights)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "paddle" in sys.modules:
            return call_in_kind(self._runner, args, kwargs)
        return self._runner(*args, **kwargs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """What the model's file calls its outputs, in order. A PyTorch model has no such names."""
        return self._runner.program.signature.outputs

    @property
    def report(self) -> Report:
        """The engines, their buckets, and each op that was left to PyTorch."""
        program = self._runner.with_buckets()
        return replace(program.report, engines=program.report.engines + program.listed_engines())

    def extra_repr(self) -> str:
        return "\n".join(self.report.inputs)

    def save(self, file: File, *, portable: bool = True) -> None:
        """Write the model to one file, for `stretto.load`. A file at that path is replaced whole or not at all.

        Args:
            file: A path, or a file opened in binary mode.
            portable: If False, leave out the layers and their copy of the weights. The file is then half
                the size, but needs a GPU and the TensorRT that built it, and its weights cannot be swapped.
        """
        runner = self._runner
        gpu = gpu_model(runner.program.tensorrt, runner.device)
        saved = Saved(runner.current(), runner.cuda_graphs, notes=self._notes, specialize=runner.adapt, gpu=gpu)
        saved_file.write(file, replace(saved, trace=self._trace()) if portable else saved.without_layers())

    def swap_weights(self, weights: "Weights") -> None:
        """Build the engines again with other weights, without exporting again. On an error nothing changes.

        Args:
            weights: All of the model's weights: a module like the original, its `state_dict()`, or the
                path of a `.safetensors` or `torch.save` file of that.
        """
        from stretto.compiler.pipeline import Compiler, building_for  # noqa: PLC0415 (loading needs no compiler)
        from stretto.compiler.recipe import read_weights  # noqa: PLC0415

        recipe, given, old = recipe_of(self), read_weights(weights), self._runner
        buffers = recipe.buffers(given)
        with building_for(old.device):
            program = Compiler(old.program.signature, recipe.fill(given), old.store).build(recipe.options)
        fresh = Runner(replace(program, listed=old.program.listed, buckets=old.program.buckets), **self._how)
        old.hand_over(fresh, buffers)
        self._runner = fresh

    def _trace(self) -> Encoded | None:
        if self._recipe is None or isinstance(self._recipe, Encoded):
            return self._recipe
        from stretto.compiler.recipe import TRACE_KINDS  # noqa: PLC0415

        with suppress(StrettoError):  # Only a swap needs it, and that says so.
            return encode(self._recipe, TRACE_KINDS)
        return None

    def __copy__(self) -> "CompiledModule":
        """A model with buffers and engines of its own. What never changes is shared."""
        return CompiledModule(
            self._runner.current(), recipe=self._recipe, allow_ops=self._allow_ops, notes=self._notes, **self._how
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        file = io.BytesIO()
        self.save(file)
        return _unpickle, (file.getvalue(), self._runner.store is not None)


def runner_of(model: CompiledModule) -> Runner:
    """For Stretto's own use: what runs the model."""
    return model._runner


def notes_of(model: CompiledModule) -> dict[str, str]:
    """For Stretto's own use: the text for people that is saved with the model."""
    return model._notes


def recipe_of(model: CompiledModule) -> "Recipe":
    """For Stretto's own use: the trace and the options that the model can be built again from."""
    from stretto.compiler.recipe import TRACE_KINDS, Recipe  # noqa: PLC0415

    if isinstance(model._recipe, Encoded):
        with saved_file.refusing("the model's trace"):
            model._recipe = decode(model._recipe, model._allow_ops, TRACE_KINDS)
    if not isinstance(model._recipe, Recipe):
        raise StrettoError(
            "This model holds no trace: it was saved with `portable=False`, or its trace could not be saved. "
            "Compile the model again."
        )
    return model._recipe


def _refuse_weights(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """With `strict=False`, PyTorch would drop them without a word."""
    if any(name.startswith(prefix) for name in state):
        raise StrettoError("A compiled model's weights are inside its engines. Call its `swap_weights` to change them.")


def _unpickle(content: bytes, cache: bool) -> CompiledModule:
    return load(io.BytesIO(content), allow_ops=ANY_OP, cache=cache)  # A pickle can call anything as it is.


def load(
    file: File,
    *,
    device: torch.device | str | int | None = None,
    allow_ops: Any = (),
    cuda_graphs: bool | None = None,
    specialize: bool | None = None,
    cache: CacheOption = True,
) -> CompiledModule:
    """Load a model that `save` wrote. A plan is native code: load only files that you trust.

    Args:
        file: A path, or a file opened in binary mode.
        device: The GPU to run on. By default, the current one.
        allow_ops: Ops of your own that the file may call, such as "mylib.warp", or whole namespaces.
        cuda_graphs: As for `compile`. By default, what the model was compiled with.
        specialize: If False, build no buckets besides those in the file. By default, as compiled.
        cache: As for `compile`. It keeps compiled kernels, and engines that had to be built again.

    Raises:
        StrettoError: If the file is damaged, foreign or too new, or calls an op that is not allowed.
    """
    several = isinstance(allow_ops, list | tuple | set | frozenset)
    allowed = tuple(str(op).strip().replace("::", ".") for op in (allow_ops if several else [allow_ops]))
    store, gpu = open_cache(cache), _gpu(device)
    saved = saved_file.read(file, allowed)

    def run(program: Program) -> CompiledModule:
        return CompiledModule(
            program,
            recipe=saved.trace,
            allow_ops=allowed,
            notes=saved.notes,
            device=gpu,
            cuda_graphs=saved.cuda_graphs if cuda_graphs is None else cuda_graphs,
            adapt=saved.portable and (saved.specialize if specialize is None else specialize),
            store=store,
        )

    with torch.cuda.device(gpu or -1):  # Engines are built for the current GPU; -1 leaves that as it is.
        try:
            return start(saved, store, run)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise StrettoError(
                f"Cannot load the model: its parts do not fit together ({summarize(error)}). Compile and save it again."
            ) from error


def _gpu(device: Any) -> torch.device | None:
    if device is None:
        return None
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with suppress(RuntimeError, TypeError):
        wanted = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if wanted.type == "cuda" and (wanted.index or 0) < count:
            return None if wanted.index is None else wanted
        if wanted.type == "cpu" and not count:
            return None
    raise StrettoError(f"`device` is {device!r}, but there are {count} usable GPUs. Name one as 'cuda:0', or omit it.")
