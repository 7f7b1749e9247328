import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, sample

# Float32 places a pixel a few roundings off, and neighbours in noise differ by several units.
PLACEMENT = 1e-4
TARGETS = [{"size": (5, 13)}, {"size": (1, 3)}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}]
MODES = {
    "nearest": [{"mode": "nearest"}, {"mode": "nearest-exact"}],
    **{
        f"{mode}{'-antialias' * smooth}": [
            {"mode": mode, "antialias": smooth, "align_corners": corners} for corners in (False, True)
        ]
        for mode in ("bilinear", "bicubic")
        for smooth in (False, True)
    },
}


@pytest.mark.parametrize("shapes", [None, ["1..2,2,4..20,4..20"]], ids=["static", "dynamic"])
@pytest.mark.parametrize("mode", [pytest.param(m, marks=[pytest.mark.slow] * (m == "bicubic")) for m in MODES])
def test_interpolate(mode, shapes):
    def f(x):
        return [F.interpolate(x, **target, **options) for target in TARGETS for options in MODES[mode]]

    sizes = [(2, 2, 9, 7), (1, 2, 4, 20), (2, 2, 20, 13)]
    check(f, *[sample(*size) for size in sizes[: 3 if shapes else 1]], shapes=shapes, float32=PLACEMENT)


@pytest.mark.oldest
def test_interpolate_lines_volumes_and_other_types():
    def f(line, volume):
        return (
            [F.interpolate(line, scale_factor=s, mode=m) for s in (4, 1.3) for m in ("nearest", "linear")],
            [F.interpolate(volume, scale_factor=s, mode=m) for s in (2, 0.7) for m in ("nearest-exact", "trilinear")],
            F.interpolate(volume, (2, 5, 3), mode="trilinear", align_corners=True),
            F.interpolate(volume[0], (7, 3), mode="area"),
            [F.interpolate(volume[0], scale_factor=s, mode="bicubic") for s in (2, 1.3)],
            F.interpolate(volume[0].half(), (7, 9), mode="bilinear").half(),
            F.interpolate((volume[0].abs() * 50).to(torch.uint8), scale_factor=2),
        )

    check(f, (sample(2, 3, 9), sample(1, 2, 3, 4, 5)), float32=PLACEMENT)


def test_nearest_rounds_as_pytorch_does_at_every_pair_of_sizes():
    def f(x, like):
        return [F.interpolate(x, (1, like.shape[0]), mode=mode) for mode in ("nearest", "nearest-exact")]

    pairs = [(9, 7), *itertools.product((1, 2, 6, 14, 26, 62), range(1, 100, 3)), (2, 82), (14, 46), (26, 22)]
    check(f, *[(sample(1, 1, 1, n), sample(m)) for n, m in pairs], shapes=["1,1,1,1..62", "1..100"])


@pytest.mark.parametrize(
    ("rank", "corners"),
    [(4, False), (5, True), *(pytest.param(*p, marks=pytest.mark.slow) for p in [(4, True), (5, False)])],
)
def test_grid_sample(rank, corners):
    def f(x, grid):
        modes = itertools.product(["bilinear", "nearest", "bicubic"][: 7 - rank], ["zeros", "border", "reflection"])
        return [F.grid_sample(x, grid, mode, padding, corners) for mode, padding in modes]

    def make(b, h):
        return sample(b, 2, h, *[4, 5][: rank - 3]), sample(b, *[3] * (rank - 2), rank - 2) * 1.5

    shapes = ["b=1..3,2,1..6,4", "b,3,3,2"] if rank == 4 else ["b=1..3,2,1..6,4,5", "b,3,3,3,3"]
    check(f, make(2, 3), make(1, 1), make(3, 6), shapes=shapes, float32=PLACEMENT)


def test_affine_grid():
    def f(theta, x):
        sizes = [(theta[:, :2, :3], x.shape), (theta, (*x.shape, 2))]
        return [F.affine_grid(matrix, size, corners) for matrix, size in sizes for corners in (False, True)]

    calls = [(sample(b, 3, 4), sample(b, 1, h, 5)) for b, h in [(2, 4), (1, 2), (3, 7)]]
    check(f, *calls, shapes=["b=1..3,3,4", "b,1,2..7,5"])
