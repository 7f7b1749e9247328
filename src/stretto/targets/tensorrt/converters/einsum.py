"""Einstein sums and their special cases, as transposes and matrix products."""

import itertools
import math
import string
from collections import Counter
from dataclasses import dataclass

from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder.elementwise import reduce
from stretto.targets.tensorrt.builder.layout import expand, narrow
from stretto.targets.tensorrt.builder.value import Value, result_type
from stretto.targets.tensorrt.converters.matmul import product
from stretto.targets.tensorrt.converters.registry import aten, converts

_ELLIPSIS = string.digits
"""Labels for the axes that `...` stands for, counted from the last."""


@dataclass(frozen=True, eq=False)
class _Term:
    value: Value
    labels: str

    def size(self, label: str) -> Size:
        return self.value.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, *groups: str) -> Value:
        """With one axis for each group of labels. A label that it lacks counts as size 1."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return self.value.permute(*order).reshape(*(math.prod(map(self.size, group)) for group in groups))

    def diagonal(self) -> "_Term":
        """With each label once."""
        label, count = next(iter(Counter(self.labels).most_common(1)), ("", 1))
        if count == 1:
            return self
        order = sorted(range(self.value.rank), key=lambda axis: self.labels[axis] == label)
        size, moved = self.size(label), self.value.permute(*order)
        flat = moved.reshape(*moved.shape[:-count], math.prod([size] * count))
        step: Size = sum(math.prod([size] * power) for power in range(count))
        return _Term(narrow(flat, -1, 0, size, step), self.labels.replace(label, "") + label).diagonal()

    def summed(self, kept: str) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        value = reduce("sum", self.value, axes).to(self.value.dtype) if axes else self.value
        return _Term(value, "".join(label for label in self.labels if label in kept))


def _contract(a: _Term, b: _Term, kept: str) -> _Term:
    a, b = a.summed(kept + b.labels), b.summed(kept + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in kept)
    inner = "".join(label for label in a.labels if label not in kept)
    rows, columns = ("".join(c for c in own.labels if c not in other.labels) for own, other in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not inner:
        return _Term(a.arranged(*labels) * b.arranged(*labels), labels)
    result = product(a.arranged(*batch, rows, inner), b.arranged(*batch, columns, inner), transpose_b=True)
    return _Term(result.reshape(*map(a.size, batch + rows), *map(b.size, columns)), labels)


def _spelled(labels: str, rank: int) -> str:
    return labels.replace("...", _ELLIPSIS[: max(rank - len(labels) + 3, 0)][::-1])


@converts(aten.einsum.default)
def einsum(equation: str, operands: list[Value], *, out: Var) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    wanted, dtype = _spelled(wanted, out.rank), result_type(*operands)
    terms = [
        _Term(x.to(dtype), _spelled(own, x.rank)).diagonal() for x, own in zip(operands, given.split(","), strict=True)
    ]
    lengths: dict[str, Size] = {}
    for term in terms:
        for label in term.labels:
            lengths[label] = term.size(label) if lengths.get(label, 1) == 1 else lengths[label]
    for index, term in enumerate(terms):  # An axis of size 1 broadcasts, as if it were not there.
        own = "".join(label for label in term.labels if term.size(label) != 1)
        value = term.value.reshape(*map(term.size, own))
        terms[index] = _Term(expand(value, [lengths[label] for label in own]), own)

    def work(pair: tuple[_Term, _Term]) -> int:
        return math.prod(int(sizes.tuned(lengths[label])) for label in {*pair[0].labels, *pair[1].labels})

    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=work)
        terms = [term for term in terms if term not in pair]
        terms.append(_contract(*pair, wanted + "".join(term.labels for term in terms)))
    return terms[0].summed(wanted).arranged(*wanted)


@converts(aten.outer.default, aten.ger.default)
def outer(a: Value, b: Value) -> Value:
    return a.unsqueeze(1) * b


@converts(aten.tensordot.default)
def tensordot(a: Value, b: Value, dims_a: list[int], dims_b: list[int], *, out: Var) -> Value:
    left, right = string.ascii_lowercase[: a.rank], list(string.ascii_uppercase[: b.rank])
    for dim_a, dim_b in zip(dims_a, dims_b, strict=True):
        right[dim_b] = left[dim_a]
    free = [label for label in left if label not in right] + [label for label in right if label not in left]
    return einsum(f"{left},{''.join(right)}->{''.join(free)}", [a, b], out=out)


@converts(aten.bilinear.default)
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None, *, out: Var) -> Value:
    result = einsum("...i,oij,...j->...o", [a, weight, b], out=out)
    return result if bias is None else result + bias


@converts(aten.addbmm.default)
def addbmm(bias: Value, a: Value, b: Value, beta: float, alpha: float, *, out: Var) -> Value:
    alpha, beta = (alpha, beta) if out.dtype.is_floating_point else (int(alpha), int(beta))
    result = einsum("bij,bjk->ik", [a, b], out=out) * alpha
    return result if beta == 0 else result + bias * beta


@converts(aten.trace.default)
def trace(x: Value, *, out: Var) -> Value:
    diagonal = narrow(x.reshape(-1), 0, 0, sizes.minimum(*x.shape), x.shape[1] + 1)
    return reduce("sum", diagonal.to(out.dtype), None)
