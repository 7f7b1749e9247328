"""Compiles the samples of one entry and gives each group of them a verdict."""

import contextlib
import io
import time
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stretto
from tests.conformance import table
from tests.conformance.samples import LeftOut, other_sizes, pick, tensors_in
from tests.harness import DEVICE, GPU, TOLERANCE
from tests.spoiling import left_out, padded_share, spoiled_padding

FAILURES = ("wrong", "raised", "crashed", "unexpected fallback", "stale fallback")
VERDICTS = ("whole", "fallback", "left out", *FAILURES)
TF32 = 2**-9
"""Both operands of a product lose all but 10 bits."""


@dataclass
class Result:
    entry: str
    verdict: str
    detail: str = ""
    dynamic: bool = False
    dtypes: list = field(default_factory=list)
    samples: int = 0
    seconds: float = 0.0
    padding: str = ""


class _Model(torch.nn.Module):
    """Many samples as one model, because each compile has a fixed cost."""

    def __init__(self, samples):
        super().__init__()
        self.samples = lambda: samples  # Out of sight of export, which would take their tensors for weights.

    def forward(self, *tensors):
        given = iter(tensors)
        return [sample.apply([next(given) for _ in sample.tensors]) for sample in self.samples()]


def _inputs(samples, device="cpu"):
    return tuple(tensor.to(device, copy=True) for sample in samples for tensor in sample.tensors)


class _BiasAfterRounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.addmm.default, torch.ops.aten.baddbmm.default) and not kwargs:
            return args[1] @ args[2] + args[0]
        return op(*args, **(kwargs or {}))


class _AsTF32(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        count = 3 if "attention" in name else 2 if name in ("mm", "bmm", "addmm", "baddbmm") else 0
        first = name in ("addmm", "baddbmm")
        rounded = [((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in args[first : first + count]]
        return op(*args[:first], *rounded, *args[first + count :], **(kwargs or {}))


def _moved_by_tf32(sample):
    """The most that eager's own results change when the operands of its products are rounded to TF32."""
    with _AsTF32():
        rounded = sample.eager()
    return max(
        _largest(a - b)
        for a, b in zip(tensors_in(rounded), tensors_in(sample.eager()), strict=True)
        if a.is_floating_point()
    )


def _references(name, sample):
    """Eager's answers: on the CPU, on the GPU, and in float64, where they differ by eager's own rounding."""
    yield sample.eager()
    if table.rules(name, "late bias", sample.dtype):
        with _BiasAfterRounding():
            late = sample.eager()
        yield late
    changes = [lambda t: t.to(DEVICE)] * GPU + [lambda t: t.double() if t.is_floating_point() else t]
    for change in changes:
        with contextlib.suppress(LeftOut):
            yield sample.eager(change)


def _largest(tensor):
    return float(tensor.abs().double().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def _close(got, want, name, sample):
    """Which elements agree."""
    got, want = got.cpu().to_dense(), want.cpu().to_dense().to(got.dtype)
    if not (got.is_floating_point() or got.is_complex()):
        return got == want
    real = got.dtype.to_real()
    narrowest = [real, *(t.dtype for t in sample.tensors if t.dtype in TOLERANCE)]
    relative = max(TOLERANCE.get(dtype, 1e-9) for dtype in narrowest)
    relative = max([relative, *(rule.tolerance for rule in table.rules(name, "tolerance", sample.dtype))])
    got, want = (t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (got, want))
    typical = float(want.abs().nan_to_num(0, 0, 0).median()) if want.numel() else 0.0
    absolute = relative * max(typical, 1)
    if GPU and real == torch.float32 and table.rules(name, "tf32", sample.dtype):
        operand = max((_largest(t) for t in sample.tensors if t.is_floating_point()), default=0)
        absolute = max(absolute, TF32 * max(_largest(want), operand**2))
    if GPU and table.rules(name, "magnified tf32", sample.dtype):
        absolute = max(absolute, 2 * _moved_by_tf32(sample))
    if table.rules(name, "poles", sample.dtype):
        want = want.where(~(got.isinf() & (sample.tensors[0].cpu() % 1 == 0)), got)
    return torch.isclose(got, want, rtol=relative, atol=absolute, equal_nan=True)


def _difference(name, sample, actual):
    """What is wrong with the results and the inputs after the call, or None."""
    references = _references(name, sample)
    seen = [next(references)]
    if len(actual) != len(seen[0]):
        return f"{len(actual)} results and inputs, not {len(seen[0])}"
    for index, (got, want) in enumerate(zip(actual, seen[0], strict=True)):
        if not isinstance(want, torch.Tensor):
            if type(got) is not type(want) or got != want:
                return f"result {index} is {got!r}, not {want!r}"
            continue
        if GPU and (got.dtype, got.shape) != (want.dtype, want.shape):  # Some saved statistics differ by device.
            with contextlib.suppress(LeftOut):
                want = sample.eager(lambda t: t.to(DEVICE))[index]  # noqa: PLW2901
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {index} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        last_result = index == len(actual) - len(sample.tensors) - 1
        is_indices = last_result and table.rules(name, "ties") and (index > 0 or name == "argsort")
        if is_indices and _differ_only_in_ties(sample, got, want):
            continue
        right = _close(got, want, name, sample)
        if not right.all():
            seen += references
            for other in tensors_in([reference[index] for reference in seen[1:]]):
                if other.shape == got.shape:
                    right |= _close(got, other, name, sample)
        if not right.all():
            got, want = got.cpu().to_dense()[~right], want.cpu().to_dense()[~right]  # noqa: PLW2901
            return f"result {index}: {len(got)} of {right.numel()} differ, {got[:3].tolist()} for {want[:3].tolist()}"
    return None


def _differ_only_in_ties(sample, got, want):
    """Whether two tensors of indices pick equal values along some axis, and ours picks none twice."""
    source = sample.tensors[0]
    for axis in range(source.ndim * (not sample.arguments[1].get("stable"))):
        ours, theirs = (t.cpu() if t.ndim == source.ndim else t.cpu().unsqueeze(axis) for t in (got, want))
        with contextlib.suppress(RuntimeError):
            distinct = ours.sort(axis).values.diff(dim=axis).all()
            if distinct and torch.equal(source.gather(axis, ours), source.gather(axis, theirs)):
                return True
    return False


def _exports(samples, ranges):
    dims = tuple([torch.export.Dim.DYNAMIC if size in ranges else None for size in t.shape] for t in _inputs(samples))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(_Model(samples), _inputs(samples), dynamic_shapes=(dims,) if ranges else None)
            if ranges:  # Some in-place ops fail with dynamic sizes only when export makes them functional.
                program.run_decompositions({})
    except Exception:
        return False
    return True


def _verdict(name, samples, ranges, others):
    shapes = [
        ",".join("n{}={}..{}".format(size, *ranges[size]) if size in ranges else str(size) for size in tensor.shape)
        for tensor in _inputs(samples)
    ]
    try:
        with warnings.catch_warnings(action="ignore"):
            fast = stretto.compile(_Model(samples).eval(), _inputs(samples), shapes=shapes if ranges else None)
            calls = [(call, _inputs(call, DEVICE)) for call in [samples, *([other] for other in others)]]
            answers = [fast(*inputs) for _, inputs in calls]
            if ranges:
                again = [(call, _inputs(call, DEVICE)) for call, _ in calls]
                with spoiled_padding(fast):
                    answers += [fast(*inputs) for _, inputs in again]
                calls += again
    except Exception as error:
        if not _exports(samples, ranges):
            return "left out", "torch.export refuses it"
        if others and (exported := [other for other in others if _exports([other], {})]) != others:
            return _verdict(name, samples, ranges, exported)
        return "raised", f"{samples[0].label}: {type(error).__name__}: {str(error)[:400]}"
    for (call, inputs), answer in zip(calls, answers, strict=True):
        after = iter(inputs)
        for sample, results in zip(call, answer, strict=True):
            if problem := _difference(name, sample, [*results, *(next(after) for _ in sample.tensors)]):
                return "wrong", f"{sample.label} at {[list(t.shape) for t in sample.tensors]}: {problem}"
    if notes := left_out(fast):
        return "wrong", f"{samples[0].label}: {notes[0]}"
    reasons = dict.fromkeys(f"{fallback.op}: {fallback.reason}" for fallback in fast.report.fallbacks)
    return "fallback" if reasons else "whole", "; ".join(reasons), padded_share(fast)


def _judge(name, samples, ranges=None, others=()):
    """Results for samples that the table treats alike. A group that fails is split, to name the samples at fault."""
    start = time.perf_counter()
    verdict, detail, *padding = _verdict(name, samples, ranges or {}, others)
    expected = table.rules(name, "fallback", samples[0].dtype, dynamic=bool(ranges))
    if verdict == "fallback" and not expected:
        verdict = "unexpected fallback"
    elif verdict == "whole" and any(rule.always for rule in expected):
        verdict = "stale fallback"
    dtypes = list(dict.fromkeys(sample.dtype for sample in samples))
    if verdict in ("left out", "raised", "wrong", "unexpected fallback") and len(dtypes) > 1:
        return [result for dtype in dtypes for result in _judge(name, [s for s in samples if s.dtype == dtype])]
    if verdict in ("left out", "raised") and len(samples) > 1:
        return [result for sample in samples for result in _judge(name, [sample])]
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    return [Result(name, verdict, detail, bool(ranges), names, len(samples), time.perf_counter() - start, *padding)]


def judge(name, dtypes=(torch.float32,), count=1, dynamic=0, fixed=True):
    """Results for `count` samples of each dtype at fixed sizes, and for `dynamic` of them over ranges of sizes."""
    if rules := table.rules(name, "left out"):
        return [Result(name, "left out", rules[0].reason)]
    groups, picked, reasons = {}, [], []
    for dtype in dtypes:
        try:
            picked.append(pick(name, dtype, count))
        except LeftOut as reason:
            reasons.append(str(reason))
            continue
        groups.setdefault(tuple(table.rules(name, "fallback", dtype)), []).extend(picked[-1])
    if not picked:
        return [Result(name, "left out", reasons[0])]
    results = [result for samples in groups.values() if fixed for result in _judge(name, samples)]
    if (
        fixed and count == 1 and all(result.verdict == "left out" for result in results)
    ):  # Export may take another sample.
        others = (_judge(name, [sample]) for sample in pick(name, picked[0][0].dtype, 5)[1:])
        results = next((found for found in others if found[0].verdict != "left out"), results)
    if table.rules(name, "fixed sizes"):
        return results or [Result(name, "left out", "it needs fixed sizes")]
    # The first dtype always, and then the others from a place that differs between entries.
    turn = 1 + sum(name.encode()) % len(picked)
    for index, samples in enumerate([picked[0], *picked[turn:], *picked[1:turn]][:dynamic]):
        sample = samples[index % len(samples)]
        held = [t for t in sample.tensors[1:] if table.rules(name, "fixed operands", t.dtype)]
        with contextlib.suppress(LeftOut):
            results += _judge(name, [sample], *other_sizes(sample, {size for t in held for size in t.shape}))
    return results or [Result(name, "left out", "no sample of it runs at other sizes")]
