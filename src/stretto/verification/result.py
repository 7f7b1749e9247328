"""What `stretto.verify` found."""

from dataclasses import dataclass

from stretto.errors import StrettoError


@dataclass(frozen=True)
class Comparison:
    """One call. `error` is the largest in any result, relative to the value and to its tensor's usual size."""

    label: str
    inputs: str
    error: float
    problem: str
    """What differs. Empty if the call agrees."""
    rounding: float | None = None
    """The source's own error when its products are rounded, if that explains an error past the tolerance."""

    def __str__(self) -> str:
        beside = f", where rounding alone gives {self.rounding:.1e}" if self.rounding else ""
        return f"{self.label} ({self.inputs}): {self.problem or f'error {self.error:.1e}'}{beside}"


@dataclass(frozen=True)
class Culprit:
    op: str
    source: str
    """The line of the model, as `file:line: code`."""
    module: str
    problem: str
    in_fp32: tuple[str, ...] = ()
    """If narrowing is the cause, a value of `in_fp32` with which the model was seen to agree."""

    def __str__(self) -> str:
        lines = [f"First op to diverge: {self.op}" + (f" in '{self.module}'" if self.module else "")]
        lines += [f"  {line}" for line in (self.source, self.problem) if line]
        if self.in_fp32:
            lines.append(f"  Compile with in_fp32={list(self.in_fp32)}.")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Verification:
    calls: list[Comparison]
    tolerance: float
    ran_on: str
    culprit: Culprit | None = None
    note: str = ""

    @property
    def ok(self) -> bool:
        return not any(call.problem for call in self.calls)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "agrees with" if self.ok else "differs from"
        lines = [f"The compiled model {verdict} its source (on {self.ran_on}, tolerance {self.tolerance:g})."]
        lines += [f"  {call}" for call in self.calls]
        return "\n".join(filter(None, [*lines, str(self.culprit or ""), self.note]))


class MismatchError(StrettoError):
    """A compiled model differs from its source. `result` has the details."""

    def __init__(self, result: Verification) -> None:
        super().__init__(result)
        self.result = result
