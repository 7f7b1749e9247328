"""Writes a network's values as the text of a Triton kernel. Sizes are parameters, so like layers share one kernel."""

from collections.abc import Callable, Collection, Hashable

from stretto.targets.kernels.blocks.indices import Digit, Position, fixed, weighted, whole
from stretto.targets.kernels.blocks.values import Value, walk
from stretto.targets.kernels.blocks.writing import Scope, Setting, Writer, widened
from stretto.targets.kernels.convolutions.images import MAX_ELEMENTS, VECTOR, Extent, Image, Place, Results
from stretto.targets.tensorrt.layers.graph import Tensor

_NAMES = {"b": "sample", "y": "down", "x": "along", "c": "column"}


class PixelWriter(Writer):
    """The tile has a `row` for each pixel and a `column` for each channel, and knows which are `live` and `inside`."""

    def __init__(self, setting: Setting, extent: Extent) -> None:
        super().__init__(setting)
        self.start_tile(extent)

    def start_tile(self, extent: Extent) -> None:
        self.extent, self.scope = extent, Scope(extent.channels, {"column": "inside"})
        self._named: dict[Hashable, str] = {}

    def size(self, number: int) -> str:
        """With what the compiler must know of it to move several channels at once."""
        unit = next(unit for unit in (VECTOR, VECTOR // 2, 1) if number % unit == 0)
        return f"({self.integer(number // unit)} * {unit})"

    def quotient(self, x: str, divisor: int) -> str:
        """By a multiplication, as a GPU has no instruction that divides."""
        shift = MAX_ELEMENTS.bit_length() - 1 + (divisor - 1).bit_length()
        factor = self.integer((1 << shift) // divisor + 1)
        return f"(tl.cast({x}, tl.int64) * {factor} >> {self.integer(shift)}).to(tl.int32)"

    def find_pixels(self) -> None:
        """From `row`. The compiler drops this if nothing uses it."""
        _, _, height, width = self.extent
        self.add(f"""
            line = {self.quotient("row", width)}
            sample = {self.quotient("line", height)}
            down, along = line - sample * {self.integer(height)}, row - line * {self.integer(width)}
        """)

    def _name(self, key: Hashable, formula: Callable[[], str]) -> str:
        if key not in self._named:
            self._named[key] = self.named(formula())
        return self._named[key]

    def _term(self, digit: Digit, step: int, is_address: bool) -> str:
        name = _NAMES[digit.variable] + f" // {digit.unit}" * (digit.unit > 1)
        name += f" % {digit.extent}" * (digit.unit * digit.extent < self.extent["bcyx".index(digit.variable)])
        return f"{name} * {self.size(step) if is_address and (digit.variable != 'c' or step > 1) else step}"

    def _moving(self, at: Position, is_address: bool) -> str:
        """Without its offset. In an address, `row` stands for pixels that follow each other evenly."""
        samples, _, height, width = self.extent
        pixels, terms = at.only("byx"), []
        step = min((fixed(step) for _, step in pixels.terms), default=0)
        each = whole("b", samples), whole("y", height), whole("x", width)
        if is_address and step and pixels == weighted(each, [height * width * step, width * step, step]):
            at, terms = at.only("c"), [f"row * {self.size(step)}"]
        return " + ".join(terms + [self._term(digit, fixed(step), is_address) for digit, step in at.terms]) or "0"

    def _within(self, at: Position, size: int) -> str:
        def formula() -> str:
            is_channel = "c" in at.variables
            offset, end = map(self.size, (fixed(at.offset), size)) if is_channel else (at.offset, self.integer(size))
            return f"tl.cast({self._moving(at, False)} + {offset}, tl.uint32) < tl.cast({end}, tl.uint32)"

        return self._name((at, size), formula)

    def address_of(self, place: Place) -> str:
        memory, dtype, at, _ = place
        start = self._name((memory, at.terms), lambda: f"{self.pointer(memory, dtype)} + {self._moving(at, True)}")
        return f"{start} + {self.size(fixed(at.offset))}"

    def _formula(self, value: Value, scope: Scope) -> str:
        if value.function == "core":
            return "total"
        if value.function == "within":
            return self._within(*value.detail)
        if value.function != "load":
            return super()._formula(value, scope)
        return self._loaded(value.detail, "")

    def _loaded(self, place: Place, cache: str) -> str:
        masks = [self._within(*limit) for limit in place.limits]
        masks += [*self.scope.masks.values()] * ("c" in place.at.variables)
        guard = f", {' & '.join(masks)}, 0.0" if masks else ""
        return widened(f"tl.load({self.address_of(place)}{guard}, cache_modifier={cache!r})", place.dtype)

    def load_early(self, results: Results, awaited: Collection[Hashable], only_weights: bool) -> None:
        """Before the wait. A processor's own cache may still hold what was there before, so it is passed by."""
        for value in (x for x in walk(value for value, _ in results) if x.function == "load"):
            is_weight = not isinstance(value.detail.memory, Image | Tensor)
            if is_weight or not (only_weights or value.detail.memory in awaited):
                self.scope.names[value] = self.named(self._loaded(value.detail, "" if is_weight else ".cg"))

    def computed(self, root: Value) -> str:
        """Operands first, so that a long formula needs no deep recursion."""
        return [self.value(value, self.scope) for value in walk([root])][-1]

    def finish(self, results: Results) -> None:
        names = [self.computed(value) for value, _ in results]
        for name, (_, place) in zip(names, results, strict=True):
            self.store(name, place)

    def store(self, name: str, place: Place) -> None:
        masks = ["live", *(self._within(*limit) for limit in place.limits)]
        if isinstance(place.memory, Image) and (extent := place.memory.extent).pitch > extent.channels:
            name, at = f"tl.where(inside, {name}, 0.0)", place.at.only("byx", place.at.offset)
            address = f"{self.address_of(place._replace(at=at))} + column"
            masks.append(f"(column < {self.size(extent.pitch)})")
        else:
            address = self.address_of(place)
            masks.append("inside")
        self.add(f"tl.store({address} + row * 0 + column * 0, {name}, {' & '.join(masks)})")
