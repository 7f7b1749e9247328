"""Composes small graphs at random, with random dynamic shapes, and compares them with eager.

A failure prints its program. `-m slow` runs ten times as many seeds.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check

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
# These would turn a rounding error into a large one, so they take only whole numbers.
DISCONTINUOUS = """
    x % k; x // k; (x > y).float(); x.argmax(d).float(); x.argsort(dim=d, stable=True).float(); x.masked_fill(y == 0, k)
    x.gather(d, x.long() % x.shape[d]); x.scatter_add(d, x.long() % x.shape[d], x); x[y.long() % x.shape[0]]
    x.scatter_reduce(d, x.long() % x.shape[d], -x, "amin"); x.index_put((x > 0,), y.amax()); x.median(d).values
    x.index_add(d, x.movedim(d, 0).reshape(x.shape[d], -1)[:, 0].long() % x.shape[d], x)
""".replace("\n", ";").split(";")
ROUNDED = """
    x.tanh(); x.sigmoid() * y; F.gelu(x); x.softmax(d); x.mean(d); x / (y.abs() + 1); x.logsumexp(d)
    F.avg_pool1d(x, 3, k, 1, count_include_pad=False); F.adaptive_avg_pool1d(x, k + 1)
    F.interpolate(x, x.shape[-1] + k, mode="linear")
""".replace("\n", ";").split(";")
STEPS = 10


def random_inputs(rng):
    """Two inputs' shapes in the short form, and calls at sizes that include both ends of each range."""
    ranges = {name: (low := rng.randint(1, 3), low + rng.randint(4, 7)) for name in "abc"}
    first = rng.sample([*ranges, 1, 2, 3], rng.randint(2, 4))
    first[0] = first[0] if set(first) & set(ranges) else "a"
    dims = [first, [rng.choice([size, size, 1]) for size in first[rng.randint(0, 1) :]]]
    ends = [dict(zip(ranges, corner, strict=True)) for corner in itertools.product(*ranges.values())]
    example = {name: low + 1 + index for index, (name, (low, _)) in enumerate(ranges.items())}
    inside = [{name: rng.randint(*limits) for name, limits in ranges.items()} for _ in range(3)]
    calls = [
        tuple(torch.randint(-3, 4, [point.get(size, size) for size in shape]).float() for shape in dims)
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


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 110))])
def test_a_random_graph_matches_eager(seed):
    rng = random.Random(seed)
    shapes, calls = random_inputs(rng)
    program = random_program(rng, calls)
    print(shapes, *program, sep="\n")

    def f(a, b):
        values = [a, b]
        for expression, arguments in program:
            values.append(step(expression, values, *arguments))
        return values[2:]

    # Sums of up to 200 in size carry the rounding of the steps before them.
    check(f, *calls, shapes=shapes, float32=1e-4)


def test_a_remainder_beside_a_dynamic_reduction():
    """With a deep chain of layers for the remainder, TensorRT's build of this never ends."""
    check(lambda x: x % 3 + x.amax(), torch.randn(2, 3) * 9, torch.randn(6, 3) * 9, shapes=["1..6,3"])
