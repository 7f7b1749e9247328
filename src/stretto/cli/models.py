"""Turns a MODEL on the command line into a model, and --shape into `shapes`."""

import difflib
import inspect
import json
import logging
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from stretto.cli.console import import_users, users_fault
from stretto.errors import StrettoError, StrettoWarning, summarize
from stretto.frontends import onnx, paddle
from stretto.frontends.shapes import labelled
from stretto.frontends.torch.source import prepare

BATCH = "batch=1..8@1"
MAX_TOKENS = 512

_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.(?i:py)):(?P<name>[^\W\d][\w.]*)")


@dataclass(frozen=True)
class Model:
    source: Any
    """What `stretto.compile` takes."""
    spec: str
    """How to name it again from any folder."""
    stem: str
    args: Any = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    shapes: dict[str, str] = field(default_factory=dict)
    """The usual ranges for its kind."""

    def input_names(self) -> list[str]:
        if onnx.is_onnx(self.source):
            return onnx.names_in_shapes(self.source)
        if paddle.is_paddle(self.source) and isinstance(self.source, torch.nn.Module):
            return list(self.source.inputs)  # type: ignore[arg-type]
        if isinstance(self.source, Path | torch.jit.ScriptModule):
            with warnings.catch_warnings(action="ignore"):
                return [spec.name for spec in prepare(self.source, (), None, None, None).signature.inputs]
        forward = getattr(self.source, "forward", None)
        return list(inspect.signature(forward).parameters) if forward else []


def is_code(spec: str) -> bool:
    return not spec.startswith(("timm:", "hf:")) and not os.path.exists(spec) and bool(_FACTORY.fullmatch(spec))


def as_saved(spec: str, file: Path) -> str:
    """`spec` with its path made relative to a saved file, which must tell nothing of this machine's folders."""
    path = spec.removeprefix("hf:")
    if not os.path.isabs(path):
        return spec
    folder, name = os.path.split(path)
    way = Path()
    with suppress(ValueError):  # Windows has no way from one drive to another.
        way = Path(os.path.relpath(os.path.realpath(folder), file.expanduser().resolve().parent))
    return f"{spec.removesuffix(path)}./{(way / name).as_posix()}"


def from_saved(spec: str, file: Path) -> str:
    path = spec.removeprefix("hf:")
    if not path.startswith("./"):
        return spec
    return spec.removesuffix(path) + os.path.normpath(file.expanduser().resolve().parent / path)


def load(spec: str) -> Model:
    spec = spec.strip()
    hub, _, name = spec.partition(":")
    if hub in ("timm", "hf") and not os.path.exists(spec):
        return _from_hub(hub, name.strip())
    if is_code(spec):
        return _from_factory(spec)
    path = Path(spec).expanduser().absolute()
    if onnx.is_onnx(path):
        return Model(onnx.load(path), str(path), path.stem)
    if spec and paddle.is_paddle(path):
        generic = path.is_file() and path.stem.lower() in ("inference", "model")
        return Model(
            paddle.from_paddle(path), str(path), path.resolve().parent.name if generic else path.resolve().stem
        )
    if not path.is_file():
        raise StrettoError(
            f"There is no model '{spec}'. "
            "Give a .pt2 or .onnx file, a Paddle model, timm:NAME, hf:NAME or package.module:factory."
        )
    logging.getLogger("torch.export").addFilter(_has_no_traceback)
    return Model(path, str(path), path.stem)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """PyTorch logs one for a file that is no exported program, before it raises an error that says the same."""
    return not record.exc_info


def _from_hub(hub: str, name: str) -> Model:
    package = "timm" if hub == "timm" else "transformers"
    try:
        library = import_module(package)
    except ImportError as error:
        raise StrettoError(
            f"{hub}: models need {package} ({summarize(error)}). Run `pip install {package}`."
        ) from error
    if hub == "hf" and os.path.isdir(folder := os.path.expanduser(name)):
        name = os.path.abspath(folder)
    try:
        module, shapes = (_timm if hub == "timm" else _transformers)(library, name)
    except Exception as error:
        raise StrettoError(
            f"{package} cannot load '{name}' ({summarize(error)}). Check the name, and that its hub can be reached."
        ) from error
    return Model(module.eval(), f"{hub}:{name}", re.split("[/:]", name)[-1], shapes=shapes)


def _timm(timm: Any, name: str) -> tuple[Any, dict[str, str]]:
    model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    return model, {"x": ",".join([BATCH, *map(str, model.pretrained_cfg["input_size"])])}


def _transformers(transformers: Any, name: str) -> tuple[Any, dict[str, str]]:
    """The class that the checkpoint was saved from, so that its head is kept and no weight is random."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    model = kind.from_pretrained(name, config=config)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        return model, {"pixel_values": f"{BATCH},{getattr(config, 'num_channels', 3)},{sides[0]},{sides[1]}"}
    if model.main_input_name != "input_ids":
        return model, {}
    most = min(getattr(config, "max_position_embeddings", None) or MAX_TOKENS, MAX_TOKENS)
    tokens = f"1..{most}@{min(most, 128)}"
    shapes = {"input_ids": f"{BATCH},tokens={tokens}", "attention_mask": "batch,tokens"}
    if getattr(config, "type_vocab_size", 0) > 1:
        shapes["token_type_ids"] = "batch,tokens"
    if getattr(config, "is_encoder_decoder", False):
        shapes["decoder_input_ids"] = f"batch,{tokens}"
    return model, shapes


def _from_factory(spec: str) -> Model:
    """A factory gives a model, `(model, args)` or `(model, args, kwargs)`. A model itself will also do."""
    where, _, name = spec.rpartition(":")
    if where.lower().endswith(".py"):
        file = Path(where).expanduser().absolute()
        if not file.is_file():
            raise StrettoError(f"There is no file '{where}'. Give its path, then ':' and the factory's name.")
        spec = f"{file}:{name}"
    torch.manual_seed(0)  # So that `verify` gets the same random weights as `compile` did.
    module = import_users(where)
    try:
        made = reduce(getattr, name.split("."), module)
        if callable(made) and not isinstance(made, torch.nn.Module) and not paddle.is_paddle(made):
            made = made()
    except (Exception, SystemExit) as error:
        raise StrettoError(
            f"'{spec}' gives no model: {users_fault(error)}. Name a function that takes no arguments and returns one."
        ) from error
    model, *examples = made if isinstance(made, tuple) and 1 <= len(made) <= 3 else (made,)
    if len(examples) == 1 and isinstance(examples[0], Mapping):
        examples.insert(0, ())
    if isinstance(model, torch.nn.Module) and not isinstance(model, torch.fx.GraphModule):
        model.eval()
    return Model(model, spec, name.rpartition(".")[2], *examples)


def parse_shapes(words: Sequence[str], model: Model) -> dict[str, str] | list[str]:
    """`x=1..8,3` gives input x its sizes if the model has an input x. If not, x names the first size."""
    if len(words) == 1 and words[0].lstrip().startswith("{"):
        try:
            return dict(json.loads(words[0]))
        except ValueError as error:
            raise StrettoError(f"`shapes` is not JSON ({error}). Write it as INPUT=SIZES for each input.") from error
    if words[0].startswith("--"):  # These are trtexec's flags.
        if not words[-1].startswith("--"):
            raise StrettoError("Both --shape and --min-shapes or its kin are given. They say the same thing: keep one.")
        return list(words)
    names = model.input_names()
    named: dict[str, str] = {}
    in_order = []
    for word in words:
        name, equals, rest = (part.strip() for part in word.partition("="))
        is_named = equals and "," not in name and (name in names or re.match(r"[\[(]|[^\W\d]\w*\s*=", rest))
        pairs = labelled(word) or [(name, rest)] * bool(is_named)
        in_order += [word] * (not pairs)
        for name, rest in pairs:
            if named.setdefault(name, rest) != rest:
                raise StrettoError(f"`shapes` is given twice for input '{name}'. Keep one.")
    if named and in_order:
        raise StrettoError(
            f"`shapes` '{in_order[0]}' begins with none of the model's inputs, {names}. "
            "Name an input in all or in none."
        )
    for word, taker in zip(in_order, names, strict=False):
        _check_label(word, taker, names, " ".join(words))
    return named or in_order


def _check_label(word: str, taker: str, names: Sequence[str], all_words: str) -> None:
    """A name before a shape that is no input's names its first size. It may have been meant for another input."""
    match = re.match(r"\s*(\w+)\s*=\s*([0-9]+\s*\.\.)?", word)
    if not match or len(names) < 2 or re.search(rf"\b{match[1]}\b(?!\s*=)", all_words):  # Another size is tied to it.
        return
    problem = f"`shapes` '{word}' would go to input '{taker}', since the model has no input '{match[1]}'."
    other_way = f"'{taker}={word.strip()}' if '{match[1]}' names a size"
    by_case = {name.casefold(): name for name in names}
    close = difflib.get_close_matches(match[1].casefold(), by_case, 1, 0.75)
    if close and by_case[close[0]] != taker:
        raise StrettoError(f"{problem} Write '{by_case[close[0]]}=' if you mean that input, or {other_way}.")
    if not close and not match[2]:  # A fixed size has little use for a name.
        warnings.warn(f"{problem} Use one of {list(names)}, or write {other_way}.", StrettoWarning, stacklevel=1)


def parse_sizes(word: str) -> dict[str, int]:
    parts = re.split(r"\s*,\s*|\s+", re.sub(r"\s*=\s*", "=", word.strip()))
    pairs = [re.fullmatch(r"(.+)=([0-9]{1,18})", part) for part in parts]
    if len(point := {pair[1]: int(pair[2]) for pair in pairs if pair}) < len(parts):
        raise StrettoError(f"`specialize` is '{word}'. Give each named size one value, as in batch=1,tokens=128.")
    return point
