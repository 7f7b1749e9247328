"""Compiles small random graphs with random dynamic shapes, and prints a reproduction for each that is wrong.

With a GPU, the engines are compared with the evaluator, and that with eager. Without one, the evaluator is compared
with eager, both as it is and padded.
"""

import argparse
import faulthandler
import itertools
import os
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from unittest import mock

import torch
import torch.nn.functional as F

import stretto
from stretto.compiled import CompiledModule, runner_of
from tests.conformance.processes import Processes
from tests.harness import DEVICE, GPU, Fn, assert_same
from tests.spoiling import left_out, spoiled_padding

# x and y are earlier results, d and e axes of x, k a small number. These keep whole numbers whole.
EXACT = """
    x + y; x - y * k; x * y; torch.maximum(x, y); -x; x.abs(); x.relu(); x.clamp(-k, k); x + x.shape[d]
    torch.where(x > y, x, y * 2); x.sum(d); x.sum((d, e), keepdim=True); x.amax(d, keepdim=True); x.cumsum(d)
    x.transpose(d, e); x.movedim(d, e); x.unsqueeze(d); x.flatten(); x.flatten(d); x.reshape(x.shape[d], -1)
    x.flip(d); x.roll(k, d); x.roll(-x.shape[e], d); x.select(d, -1); x.narrow(d, 0, (x.shape[d] + 1) // 2)
    x[::k]; x[..., -k:]; x[None].expand(y.shape[0], *x.shape); x.repeat_interleave(k, d); x.tile(k)
    torch.cat([x, y], d); torch.stack([x, -x], d); x.diagonal(0, d, e); x.tril(k - 2); x.sort(d).values
    F.pad(x, (k, 1), value=2); F.pad(x, (0, -x.shape[-1] % k)); F.pad(x, (1, k), "replicate"); x.topk(1, d).values
    F.max_pool1d(x, 3, k, 1); F.interpolate(x, scale_factor=k + 0.5); x.select_scatter(x.sum(d), d, 0)
    x.slice_scatter(x.flip(d), d); x.index_fill(d, torch.zeros_like(x.flatten()[:1]).long(), k)
""".replace("\n", ";").split(";")
# These would turn a rounding error into a large one, or round to 10 bits, so they take only whole numbers.
DISCONTINUOUS = """
    x % k; x // k; (x > y).float(); x.argmax(d).float(); x.argsort(dim=d, stable=True).float(); x.masked_fill(y == 0, k)
    x.gather(d, x.long() % x.shape[d]); x.scatter_add(d, x.long() % x.shape[d], x); x[y.long() % x.shape[0]]
    x.scatter_reduce(d, x.long() % x.shape[d], -x, "amin"); x.index_put((x > 0,), y.amax()); x.median(d).values
    x.index_add(d, x.movedim(d, 0).reshape(x.shape[d], -1)[:, 0].long() % x.shape[d], x)
    x @ x.mT; F.conv1d(x.reshape(-1, 1, x.shape[-1]), torch.ones(2, 1, 3).to(x), None, k, 1); (x.half() + k).float() * y
""".replace("\n", ";").split(";")
ROUNDED = """
    x.tanh(); x.sigmoid() * y; F.gelu(x); x.softmax(d); x.mean(d); x / (y.abs() + 1); x.logsumexp(d)
    F.avg_pool1d(x, 3, k, 1, count_include_pad=False); F.adaptive_avg_pool1d(x, k + 1)
    F.interpolate(x, x.shape[-1] + k, mode="linear"); torch.fft.rfft(x, dim=d, norm="forward").real
""".replace("\n", ";").split(";")
STEPS = 10
FLOAT32 = 1e-4
"""Sums of up to 200 in size carry the rounding of the steps before them."""
SECONDS_PER_GRAPH = 300


def random_inputs(rng):
    """Two inputs' shapes in the short form, and calls at sizes that include both ends of each range."""
    ranges = {name: (low := rng.randint(1, 3), low + rng.randint(4, 7)) for name in "abc"}
    first = rng.sample([*ranges, 1, 2, 3], rng.randint(2, 4))
    first[0] = first[0] if set(first) & set(ranges) else "a"
    dims = [first, [rng.choice([size, size, 1]) for size in first[rng.randint(0, 1) :]]]
    ends = [dict(zip(ranges, corner, strict=True)) for corner in itertools.product(*ranges.values())]
    example = {name: low + 1 + index for index, (name, (low, _)) in enumerate(ranges.items())}
    inside = [{name: rng.randint(*limits) for name, limits in ranges.items()} for _ in range(3)]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    calls = [
        tuple(
            torch.randint(-3, 4, [point.get(size, size) for size in shape], generator=generator).float()
            for shape in dims
        )
        for point in (example, *ends, *inside)
    ]
    spelled = {name: f"{name}={low}..{high}" for name, (low, high) in ranges.items()}
    return [",".join(str(spelled.get(size, size)) for size in shape) for shape in dims], calls


def step(expression, values, i, j, d, e, k):
    return eval(expression, {"torch": torch, "F": F, "x": values[i], "y": values[j], "d": d, "e": e, "k": k})


def random_program(rng, calls):
    """Steps that eager can run on every call, with results of a moderate size."""
    program, runs, exact = [], [list(call) for call in calls], [True, True]
    while len(program) < STEPS:
        i, j = max(rng.randrange(len(exact)), rng.randrange(len(exact))), rng.randrange(len(exact))
        whole, rank = exact[i] and exact[j], runs[0][i].ndim
        expression = rng.choice([text for text in EXACT + ROUNDED + DISCONTINUOUS * whole if text.strip()])
        arguments = i, j, rng.randrange(-rank, rank), rng.randrange(rank), rng.randint(1, 3)
        if not whole and ">" in expression:  # A comparison is discontinuous too.
            continue
        try:
            results = [step(expression.strip(), values, *arguments) for values in runs]
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(0 < x.numel() < 20_000 and 0 < x.ndim < 6 and x.abs().max() < 200 for x in results):
            program.append((expression.strip(), arguments))
            exact.append(whole and expression not in ROUNDED)
            for values, result in zip(runs, results, strict=True):
                values.append(result)
    return program


def source_of(program):
    """The program as a function that returns the result of every step."""
    lines = ["def f(v0, v1):"]
    for index, (expression, (i, j, d, e, k)) in enumerate(program, 2):
        names = {"x": f"v{i}", "y": f"v{j}", "d": str(d), "e": str(e), "k": str(k)}
        lines.append(
            f"    v{index} = " + re.sub(r"\b[xydek]\b", lambda found, names=names: names[found[0]], expression)
        )
    return "\n".join([*lines, "    return " + ", ".join(f"v{index + 2}" for index in range(len(program)))])


def random_graph(seed):
    """The source of a function, its inputs' shapes, and calls of it."""
    rng = random.Random(seed)
    shapes, calls = random_inputs(rng)
    return source_of(random_program(rng, calls)), shapes, calls


def _evaluated(fast, calls):
    """What the same program gives where there is no GPU."""
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        twin = CompiledModule(runner_of(fast).program)
        return [twin(*call) for call in calls]


def _differences(f, fast, call, evaluated):
    with spoiled_padding(fast):
        actual = fast(*(x.to(DEVICE) for x in call))
    pairs = {"the evaluator differs from eager": (evaluated, f(*call))}
    pairs["the engine differs from the evaluator" if GPU else "padding changes the result"] = actual, evaluated
    for verdict, pair in pairs.items():
        try:
            assert_same(*pair, FLOAT32)
        except AssertionError as error:
            yield verdict, f"At {[list(x.shape) for x in call]}, where leaf 0 is v2: {error}"


def judge(seed):
    """A verdict and its details. On a GPU, odd seeds do without buckets, so that the dynamic engine gets every call."""
    source, shapes, calls = random_graph(seed)
    exec(source, scope := {"torch": torch, "F": F})
    options = {"buckets": False} if GPU and seed % 2 else {}
    fast = stretto.compile(Fn(scope["f"]), calls[0], shapes=shapes, fallback=False, **options)
    for call, evaluated in zip(calls, _evaluated(fast, calls), strict=True):
        for found in _differences(scope["f"], fast, call, evaluated):
            return found
    caught = [*left_out(fast), *(note for note in fast.report.notes if "wrong results" in note)]
    return ("right after its trial failed", "\n".join(caught)) if caught else ("right", "")


def _judge_in_child(seed):
    faulthandler.dump_traceback_later(SECONDS_PER_GRAPH, exit=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            return judge(seed)
    except Exception as error:
        return "raised", f"{type(error).__name__}: {error}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def reproduction(seed):
    source, shapes, _ = random_graph(seed)
    return f"{source}\n# shapes={shapes}\n# python -m tests.layout.random_graphs --seed {seed} --count 1"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.layout.random_graphs", description=__doc__)
    parser.add_argument("--count", type=int, default=100, metavar="N", help="graphs (100)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="that of the first graph; they count up (0)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes (1)")
    options = parser.parse_args(arguments)
    if min(options.count, options.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    processes = Processes()

    def run(seed):
        try:
            verdict, details = processes.call(_judge_in_child, seed)
        except BrokenExecutor:
            verdict, details = "crashed", f"Its process died, or took over {SECONDS_PER_GRAPH} s."
        if verdict == "raised":  # A fault on the GPU would spoil every later graph in that process.
            processes.pool.shutdown()
            processes.pool = None
        if verdict != "right":
            print(f"Seed {seed}: {verdict}\n{details}\n{reproduction(seed)}\n", flush=True)
        return verdict

    with ThreadPoolExecutor(options.jobs) as threads:
        verdicts = Counter(threads.map(run, range(options.seed, options.seed + options.count)))
    print(*(f"{count:6} {verdict}" for verdict, count in verdicts.most_common()), sep="\n")
    return any(not verdict.startswith("right") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
