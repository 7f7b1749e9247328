"""Writes values as the text of a Triton kernel.

Sizes, scales and addresses are parameters, so all blocks and all buckets of a model share a few kernels.
The layers may come from a file, so nothing of theirs is put in the text but whole numbers.
"""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from stretto.targets.kernels.blocks.indices import Position, fixed, flattened, whole
from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.values import Count, Matrix, Output, Product, Value, walk
from stretto.targets.kernels.kernel import Argument, Kernel, Launch, Pointer, Tiled
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.layers.graph import Tensor

MAX_PARTS = 4
"""How many partial sums a product may leave for its reader to add up."""
LOG2_E = math.log2(math.e)
TYPES = {
    "float32": ("fp32", "tl.float32"),
    "float16": ("fp16", "tl.float16"),
    "bfloat16": ("bf16", "tl.bfloat16"),
    "fp8": ("fp8e4nv", "tl.float8e4nv"),
    "int8": ("i8", "tl.int8"),
    "bool": ("i8", "tl.int8"),
    "int32": ("i32", "tl.int32"),
    "int64": ("i64", "tl.int64"),
}
"""As a parameter, and in a kernel."""
_TANH = f"(1.0 - 2.0 / (tl.exp2(({{}}) * {2 * LOG2_E}) + 1.0))"
FORMULAS = {
    "sum": "{0} + {1}",
    "sub": "{0} - {1}",
    "prod": "{0} * {1}",
    "div": "{0} / {1}",
    "min": "tl.where({1} < {0}, {1}, {0})",
    "max": "tl.where({1} > {0}, {1}, {0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "equal": "{0} == {1}",
    "greater": "{0} > {1}",
    "less": "{0} < {1}",
    "select": "tl.where({0}, {1}, {2})",
    "not": "{0} == 0",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "recip": "1.0 / {0}",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "erf": "tl.erf({0})",
    "isnan": "{0} != {0}",
    "isinf": "tl.abs({0}) == float('inf')",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "leaky_relu": "tl.where({0} < 0.0, {0} * {1}, {0})",
    "clip": "tl.where({0} < {1}, {1}, tl.where({0} > {2}, {2}, {0}))",
    "sigmoid": f"1.0 / (tl.exp2({{0}} * {-LOG2_E}) + 1.0)",
    "tanh": _TANH.format("{0}"),
    "gelu_erf": f"0.5 * {{0}} * (1.0 + tl.erf({{0}} * {math.sqrt(0.5)}))",
    "gelu_tanh": "0.5 * {0} * (1.0 + " + _TANH.format("{0} * (0.7978845608 + 0.0356774081 * {0} * {0})") + ")",
}
_QUICK_TANH = "tl.inline_asm_elementwise('tanh.approx.f32 $0, $1;', '=f,f', [{0}], tl.float32, True, 1)"
"""For the epilogue of a product that is stored in a half type or in 8 bits. The GPU's tanh has a half's 11 bits."""
_ROUNDER = 3 << 22
"""Adding it to a float32 leaves no bits for a fraction."""


class Table(Enum):
    """Where the rows of a packed stack are listed."""

    SIZES = "the true sizes of the call"
    COUNT = "how many rows there are"
    SPANS = "for each sequence: its first row, its first place, and how many it has"
    KEYS = "for each sequence: how many of its keys come before the first masked one, and up to the last open one"
    PLACES = "for each row: its sequence and its place"


@dataclass(frozen=True)
class Setting:
    """What the kernels of one bucket are written for."""

    capability: int
    """Such as 90. With 0, they use none of the GPU's own instructions, and so run in Triton's interpreter."""
    processors: int
    sequences: int
    length: int
    """The most that there is room for."""
    is_packed: bool
    masks: tuple[Value, ...]
    """The masks on keys, if every attention has one."""
    shape_of: Callable[[Tensor], tuple[int, ...]]
    joins_weights: bool = True
    """Whether the matrices of one product are copied into one, or else are each read where they lie."""

    @property
    def has_copy_engine(self) -> bool:
        """Whether the kernels use one. Those GPUs have room for deep tiles too."""
        return self.capability in range(90, 110)

    @property
    def rows(self) -> int:
        return self.sequences * self.length

    @property
    def room(self) -> int:
        """The rows of a buffer. A tile that reached past its end would load several times as slowly."""
        return math.ceil(self.rows / 128) * 128


@dataclass
class Scope:
    """The tile that values are computed for. It has `row`, `column`, `sequence` and `place`, and perhaps `key`."""

    width: int
    masks: dict[str, str]
    """For a variable that may be out of range, the name of the mask that says where it is not."""
    names: dict[Value, str] = field(default_factory=dict)
    head_size: int = 0
    """If the tile is one head, whose first column is `origin`."""


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Writer:
    def __init__(self, setting: Setting, operation: Operation | None = None, parts: Mapping[Buffer, int] = {}) -> None:
        """`parts` says which buffers hold partial sums, and how many."""
        self.setting, self._parts = setting, parts
        self._results = operation.results if operation else ()
        self._reads: Mapping[Value | Matrix, Buffer] = operation.reads if operation else {}
        is_epilogue = operation and isinstance(operation.core, Product) and setting.capability
        self._is_quick = is_epilogue and all(value.dtype != "float32" for value, _ in self._results)
        self._lines: list[str] = []
        self._parameters: list[tuple[str, Argument]] = []
        self.depth = 1

    def add(self, text: str) -> None:
        self._lines += textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * self.depth).rstrip().splitlines()

    def _parameter(self, kind: str, argument: Argument) -> str:
        self._parameters.append((kind, argument))
        return f"p{len(self._parameters) - 1}"

    def integer(self, number: int, hints: bool = False) -> str:
        """If it `hints` at a multiple of 16, loads can be wider, but other numbers need another kernel."""
        return self._parameter("i32" + ":16" * (hints and number % 16 == 0), fixed(number))

    def number(self, number: float) -> str:
        return self._parameter("fp32", float(number))

    def pointer(self, memory: object, dtype: str, offset: int = 0) -> str:
        return self._parameter(f"*{TYPES[dtype][0]}" + ":16" * (offset % 16 == 0), Pointer(memory, dtype, offset))

    def tiled(self, matrix: Tiled, rows: int, columns: int) -> str:
        return self._parameter(f"tensordesc<{TYPES[matrix.dtype][0]}[{rows}, {columns}]>", matrix)

    def count_rows(self) -> None:
        packed = self.setting.is_packed
        self.add(f"count = tl.load({self.pointer(Table.COUNT, 'int32')})" if packed else "")
        self.add("" if packed else f"count = {self.integer(self.setting.rows)}")

    def find_tokens(self) -> None:
        """From `row`. The compiler drops this if nothing uses it."""
        if self.setting.is_packed:
            places = self.pointer(Table.PLACES, "int32")
            self.add(f"sequence, place = tl.load({places} + 2 * row), tl.load({places} + 2 * row + 1)")
        else:
            length = self.integer(self.setting.length)
            self.add(f"sequence, place = row // {length}, row % {length}")

    def wait(self, roots: Sequence[Value] = (), scope: Scope | None = None) -> None:
        """For the kernel before this one. The next may start then, and get as far as its own wait.

        The weights in `roots` are loaded first, as they need not wait.
        """
        for value in (x for x in walk(roots, self._reads.__contains__) if x not in self._reads):
            if scope and value.function == "outside" and isinstance(value.detail[0], Constant):
                self.value(value, scope)
        if self.setting.capability >= 90:
            self.add("tl.extra.cuda.gdc_wait()\ntl.extra.cuda.gdc_launch_dependents()")

    def position(self, at: Position, scope: Scope, hints: bool = True) -> str:
        terms = [str(fixed(at.offset))] if at.offset or not at.terms else []
        for (variable, unit, extent), step in at.terms:
            if variable == "c":
                column = "origin" if scope.head_size and unit % scope.head_size == 0 else "column"
                digit = column + f" // {fixed(unit)}" * (unit > 1)
                digit += f" % {fixed(extent)}" * (unit * extent < scope.width)
                factor = str(fixed(step)) if at.variables <= set("cbs") else self.integer(fixed(step), hints)
            else:
                digit = {"b": "sequence", "s": "place", "t": "key"}[variable]
                factor = "1" if step == 1 and variable == "t" else self.integer(fixed(step), hints)
            terms.append(f"{digit} * {factor}")
        return f"({' + '.join(terms)})"

    def address(self, buffer: Buffer, at: Position, scope: Scope, row: str = "row") -> str:
        """The width is in the text, as all blocks of a model have the same few."""
        dtype = "float32" if buffer in self._parts else buffer.dtype
        return f"{self.pointer(buffer, dtype)} + {row} * {fixed(buffer.width)} + {self.position(at, scope)}"

    def _load(self, buffer: Buffer, at: Position, scope: Scope) -> str:
        address = self.address(buffer, at, scope)
        if buffer not in self._parts:
            return widened(_guarded(address, scope), buffer.dtype)
        parts, apart = self.integer(self._parts[buffer]), self.integer(self.setting.room * buffer.width, hints=True)
        return " + ".join(_guarded(f"{address} + {n} * {apart}", scope, f"({n} < {parts})") for n in range(MAX_PARTS))

    def _outside(self, value: Value, scope: Scope) -> str:
        tensor, index = value.detail
        at = flattened(index, tensor.shape if isinstance(tensor, Constant) else self.setting.shape_of(tensor))
        is_wide = at.variables >= set("st") or ("c" in at.variables and "t" not in at.variables)
        address = f"{self.pointer(tensor, value.dtype)} + {self.position(at, scope, hints=is_wide)}"
        return widened(_guarded(address, scope), value.dtype)

    def _looked_up(self, value: Value, number: str, scope: Scope) -> str:
        """A row that the table lacks is zeros, as in TensorRT."""
        table, at = value.detail
        there = f"({number} >= 0) & ({number} < {self.integer(table.shape[0])})"
        row = f"{self.pointer(table, value.dtype)} + {number}.to(tl.int64) * {fixed(table.shape[1])}"
        return widened(_guarded(f"{row} + {self.position(at, scope)}", scope, there), value.dtype)

    def _formula(self, value: Value, scope: Scope) -> str:
        if value in self._reads:
            buffer = self._reads[value]
            return self._load(buffer, whole("c", math.gcd(buffer.width, scope.width)), scope)
        args = [self.value(arg, scope) for arg in value.args]
        match value.function:
            case "number":
                return self.number(value.detail)
            case "integer":
                return self.integer(value.detail) + " != 0" * (value.dtype == "bool")
            case "index":
                return self.position(value.detail, scope, hints=False)
            case "outside":
                return self._outside(value, scope)
            case "read":
                return self._load(self._reads[value.detail[0]], value.detail[1], scope)
            case "count":
                return f"tl.load({self.pointer(value.detail[0], 'float32')})"
            case "is":
                return f"{self.position(value.detail[0], scope)} == {fixed(value.detail[1])}"
            case "row_sum":
                return f"tl.sum(tl.where(inside, {args[0]}, 0.0), 1)[:, None]"
            case "row_max":
                return f"tl.max(tl.where(inside, {args[0]}, -float('inf')), 1)[:, None]"
            case "cast":
                return cast(args[0], value.dtype)
            case "tanh" if self._is_quick:
                return _QUICK_TANH.format(*args)
            case "lookup":
                return self._looked_up(value, args[0], scope)
        return FORMULAS[value.function].format(*args)

    def named(self, formula: str) -> str:
        name = f"v{len(self._lines)}"
        self.add(f"{name} = {formula}")
        return name

    def value(self, value: Value, scope: Scope) -> str:
        if value not in scope.names:
            scope.names[value] = self.named(self._formula(value, scope))
        return scope.names[value]

    def store_results(
        self, scope: Scope, by_tiles: Callable[[Buffer, str], None] | None = None, of: Operation | None = None
    ) -> None:
        """Where `live` rows and columns `inside` meet."""
        results = of.results if of else self._results
        names = [self.value(value, scope) for value, _ in results]
        for name, (_, target) in zip(names, results, strict=True):
            if isinstance(target, Count):
                self.add(f"""
                    found = tl.sum(tl.where(live & inside, {name}, 0.0))
                    tl.atomic_add({self.pointer(target, "float32")}, found, found > 0)
                """)
            elif isinstance(target, Output):
                at = flattened(target.index, self.setting.shape_of(target.tensor))
                address = f"{self.pointer(target.tensor, target.tensor.dtype)} + {self.position(at, scope)}"
                self.add(f"tl.store({address}, {name}, live & inside)")
            elif by_tiles:
                by_tiles(target, name)
            else:
                self.add(f"tl.store({self.address(target, whole('c', target.width), scope)}, {name}, live & inside)")

    def launch(self, name: str, programs: int, warps: int, stages: int = 1, registers: int = 0) -> Launch:
        head = f"def {name}({', '.join(f'p{number}' for number in range(len(self._parameters)))}):"
        kernel = Kernel(
            "\n".join([head, *self._lines, ""]), name, tuple(k for k, _ in self._parameters), warps, stages, registers
        )
        return Launch(kernel, programs, tuple(argument for _, argument in self._parameters))


def cast(x: str, dtype: str) -> str:
    """Storing a value finishes its cast to 8 bits. The GPU saturates FP8 by itself."""
    if dtype == "bool":
        return f"{x} != 0"
    if dtype == "int8":
        return f"tl.clamp({x}, -128.0, 127.0) + {_ROUNDER}.0 - {_ROUNDER}.0"
    if dtype == "fp8":
        return x
    narrow = f"tl.cast({x}, {TYPES[dtype][1]})"
    return narrow if dtype.startswith("int") else f"tl.cast({narrow}, tl.float32)"


def dot(a: str, b: str, total: str, dtype: str) -> str:
    """Float32 operands take three passes through the tensor cores, which keeps their digits."""
    return f"tl.dot({a}, {b}, {total}" + ", input_precision='tf32x3'" * (dtype == "float32") + ")"


def _guarded(address: str, scope: Scope, *conditions: str) -> str:
    masks = [*conditions, *(mask for variable, mask in scope.masks.items() if variable in address)]
    return f"tl.load({address}, {' & '.join(masks)}, 0.0)" if masks else f"tl.load({address})"


def widened(load: str, dtype: str) -> str:
    return f"({load} != 0)" if dtype == "bool" else load if dtype.startswith("int") else f"{load}.to(tl.float32)"
