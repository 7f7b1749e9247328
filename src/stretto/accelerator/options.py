"""The options of `accelerate`, checked, and what they come to for one part."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.nn import Module

from stretto import api
from stretto.accelerator.calls import Call
from stretto.accelerator.modules import joined
from stretto.archive.cache import open_cache
from stretto.compiler.options import Options, names_of
from stretto.errors import StrettoError
from stretto.frontends import shapes as short_form
from stretto.graph.sizes import Shape

SELECTIONS = ("in_pytorch", "in_fp32")
_NOT_PASSED = ("model", "args", "kwargs", "dynamic_shapes", "shapes", "precision")
_FOR_LOADING = ("allow_ops", "cuda_graphs", "cache")


class Choices:
    def __init__(self, roots: dict[str, Module], precision: Any, shapes: Any, others: dict[str, Any]) -> None:
        known = [name for name in inspect.signature(api.compile).parameters if name not in _NOT_PASSED]
        for name in others.keys() - {*known, "allow_ops"}:
            raise StrettoError(
                f"`accelerate` has no option `{name}`. It learns the calls from `sample`, and takes `precision`, "
                f"`shapes`, `saved`, {', '.join(f'`{name}`' for name in known)} and `allow_ops`."
            )
        checked = Options(precision, **{name: others[name] for name in ("kernels", "skip_padding") if name in others})
        if checked.eight_bits and others.get("calibration") is None:
            raise StrettoError(f"In {precision}, scales come from sample inputs. Give real ones as `calibration`.")
        open_cache(others.get("cache", True))
        self.precision, self.others = checked.precision, others
        self._selected = {option: _selected(option, others.get(option), roots) for option in SELECTIONS}
        self._shapes = _by_part(shapes)
        self.unused = {(part, name) for part, given in self._shapes.items() for name in _inputs(given)}
        """The entries of `shapes` that no call has had an input for."""

    @property
    def for_loading(self) -> dict[str, Any]:
        return {name: self.others[name] for name in _FOR_LOADING if name in self.others}

    def for_compiling(self, path: str) -> dict[str, Any]:
        options = {name: value for name, value in self.others.items() if name != "allow_ops"}
        return options | {option: self.selected(option, path) for option in SELECTIONS} | {"precision": self.precision}

    def selected(self, option: str, path: str) -> list[str]:
        """The ops, and the submodules as the module at `path` names them. An empty name stands for all of it."""
        ops, modules = self._selected[option]
        if any(not name or f"{path}.".startswith(f"{name}.") for name in modules):
            return [""]
        prefix = f"{path}." if path else ""
        return ops + [name.removeprefix(prefix) for name in modules if name.startswith(prefix)]

    def declared(self, part: str, call: Call, outermost: bool) -> dict[int, Shape]:
        """The user's ranges for this call, by leaf. Those that name no part are for the application's own calls."""
        key = part if part in self._shapes else None
        if key not in self._shapes or not (key or outermost):
            return {}
        given = self._shapes[key]
        tensors = {call.names[i]: i for i, leaf in enumerate(call.leaves) if any(leaf is x for x in call.tensors)}
        if isinstance(given, Mapping):  # An entry of a dict may go by its key alone.
            wanted = {n: name for name in given for n in tensors if n == name or n.endswith(f"[{name!r}]")}
            texts = {n: given[name] for n, name in wanted.items()}
            self.unused -= {(key, name) for name in wanted.values()}
        else:
            order = [*call.positional, *call.kwargs]
            names = [n for name in order for n in call.trees[name].names(name) if n in tensors]
            texts = short_form.by_name(given, names)
        examples = {name: call.leaves[tensors[name]].shape for name in texts}
        return {tensors[name]: found.shape for name, found in short_form.parse(texts, examples).items()}


def _inputs(shapes: Any) -> list[str]:
    return list(shapes) if isinstance(shapes, Mapping) else []


def _by_part(shapes: Any) -> dict[str | None, Any]:
    if shapes is None:
        return {}
    found: dict[str | None, Any] = {None: shapes}
    if isinstance(shapes, Mapping):
        found = {part: given for part, given in shapes.items() if isinstance(given, Mapping)}
        if rest := {name: given for name, given in shapes.items() if name not in found and given is not None}:
            found[None] = rest
    for given in found.values():
        count = len(given) if isinstance(given, list | tuple) else 1
        texts = [given] if isinstance(given, str) else given if isinstance(given, list | tuple) else []
        labels = [name for text in texts if isinstance(text, str) for name, _ in short_form.labelled(text)]
        short_form.parse(short_form.by_name(given, _inputs(given) or labels or list(map(str, range(count)))), {})
    return found


def _selected(option: str, selection: Any, roots: dict[str, Module]) -> tuple[list[str], list[str]]:
    """The ops, and the paths of the submodules."""
    paths = {name for path, root in roots.items() for name, _ in root.named_modules(prefix=path)}
    several = isinstance(selection, list | tuple | set | frozenset)
    ops, modules = list[str](), list[str]()
    for item in selection if several else [] if selection is None else [selection]:
        found: list[str] = []
        for path, root in roots.items():
            with suppress(StrettoError):
                for name in names_of(item, root):
                    full = joined(path, name).rstrip(".")
                    found += [name] if name in paths and isinstance(item, str) else [full] if full in paths else []
        if not found and not any("." in name for name in names_of(item)):
            raise StrettoError(
                f"`{option}` names '{item}', which is no op or submodule. Name an op as in 'aten.softmax', or a "
                "submodule as `named_modules()` does."
            )
        modules += found
        ops += [] if found else names_of(item)
    return ops, modules
