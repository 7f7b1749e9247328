"""Convolutional networks on Stretto's own kernels, against the same model in float32."""

import math
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto.runtime import choosing
from stretto.runtime.trial import relative_error
from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.compiling import compile_kernel
from stretto.targets.kernels.convolutions import claims, tiles
from stretto.targets.kernels.convolutions.images import Product
from stretto.targets.kernels.convolutions.tiles import PixelTile
from stretto.targets.kernels.kernel import Launch
from stretto.targets.kernels.parts import split
from stretto.targets.tensorrt.layers.graph import Graph
from tests.harness import DEVICE, GPU
from tests.kernels.on_kernels import OnKernels
from tests.kernels.stacks import in_bucket
from tests.kernels.test_choice import reloaded, runs_on_kernels
from tests.kernels.without_gpu import SHARED_BYTES


@pytest.fixture(autouse=True)
def _small_models_count(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(claims, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(claims, "MIN_CONVOLUTIONS", 1)
    monkeypatch.setattr(choosing, "HANDICAP", math.inf)


class Net(nn.Module):
    """Calls `function` with the input and the layers."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval().half().requires_grad_(False)

    def forward(self, x):
        return self.function(x, *self.parts)


def chain(*parts):
    return Net(lambda x, layers: layers(x), nn.Sequential(*parts))


def conv(inputs, outputs, size=1, stride=1, **options):
    return nn.Conv2d(inputs, outputs, size, stride, **{"padding": size // 2} | options)


def excited(x, first, depthwise, squeeze, excite, last):
    y = F.hardswish(depthwise(F.relu6(first(x))))
    return last(y * F.hardsigmoid(excite(squeeze(y.mean((2, 3), keepdim=True)).relu()))) + x


def inverted_residual():
    return Net(excited, conv(16, 72), conv(72, 72, 5, groups=72), conv(72, 24), conv(24, 72), conv(72, 16))


def bottleneck(width=32):
    parts = conv(16, width), conv(width, width, 3, 2), conv(width, 2 * width), conv(16, 2 * width, 1, 2)
    return Net(lambda x, a, b, c, shortcut: (c(b(a(x).relu()).relu()) + shortcut(x)).relu(), *parts)


def halves(x, first, inner, last):
    left, right = F.silu(first(x)).chunk(2, 1)
    return last(torch.cat([left, right, right + F.silu(inner(right))], 1))


def pyramid(x, fine, coarse, head):
    near = fine(x)
    return head(near + F.interpolate(far := coarse(near), scale_factor=2)), far


def pre_activated(x, first, norm, second):
    return (y := first(x)) + second(norm(y).relu())


FORMS = {
    "residual": (bottleneck, (2, 16, 9, 11), 5),
    "squeeze and excite": (inverted_residual, (3, 16, 7, 10), 8),
    "stem and max pool": (
        lambda: chain(conv(3, 16, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), conv(16, 8)),
        (2, 3, 24, 32),
        4,
    ),
    "stem on odd sizes": (lambda: chain(conv(3, 16, 7, 2), nn.ReLU(), conv(16, 8, 3)), (1, 3, 21, 17), 4),
    "classifier": (
        lambda: chain(conv(1, 24, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10)),
        (3, 1, 9, 9),
        4,
    ),
    "row by row": (lambda: chain(conv(128, 16, 3, 2), nn.GELU()), (1, 128, 7, 6), 2),
    "odd widths": (
        lambda: chain(conv(5, 13, 3), nn.PReLU(13), conv(13, 13, 3, groups=13), conv(13, 1)),
        (2, 5, 6, 7),
        4,
    ),
    "groups": (
        lambda: chain(conv(64, 96, 3, groups=8), conv(96, 96, groups=2), conv(96, 18, groups=3)),
        (1, 64, 5, 6),
        4,
    ),
    "more than one filter a channel": (lambda: chain(conv(16, 64, 3, groups=16)), (1, 16, 5, 6), 2),
    "dilation": (
        lambda: chain(nn.Conv2d(8, 8, (2, 5), (2, 1), (3, 0), (3, 2)), nn.Conv2d(8, 8, 4, padding="same", groups=8)),
        (2, 8, 9, 14),
        3,
    ),
    "pools": (
        lambda: chain(conv(8, 8), nn.AvgPool2d(3, 2, 1, count_include_pad=True), nn.MaxPool2d(2, ceil_mode=True)),
        (1, 8, 13, 10),
        4,
    ),
    "slices and joins": (lambda: Net(halves, conv(8, 32), conv(16, 16, 3), conv(48, 8)), (2, 8, 5, 7), 5),
    "pyramid": (lambda: Net(pyramid, conv(8, 16, 3), conv(16, 16, 3, 2), conv(16, 8, 3)), (2, 8, 6, 8), 5),
    "pre-activation": (lambda: Net(pre_activated, conv(8, 8), nn.BatchNorm2d(8), conv(8, 8, 3)), (1, 8, 6, 6), 4),
    "one axis": (
        lambda: chain(
            nn.Conv1d(6, 16, 5, 2), nn.Tanh(), nn.Conv1d(16, 16, 3, padding=1, groups=16), nn.Conv1d(16, 4, 1)
        ),
        (2, 6, 41),
        4,
    ),
}
"""A model, its input's shape, and how many kernels it takes."""


def images(*shape):
    return torch.randn(shape).half()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_runs_whole_with_its_elementwise_work_fused(form):
    make, shape, kernels = FORMS[form]
    fast = OnKernels(make(), (x := images(*shape),))
    (whole,) = split(fast.step.graph)
    assert len(whole.operations) == kernels
    fast.check(x)


@pytest.mark.parametrize(
    "model",
    [
        lambda: chain(conv(8, 16, 3), conv(16, 16), nn.Upsample(scale_factor=2, mode="bilinear"), conv(16, 8, 3)),
        lambda: chain(conv(8, 16), nn.ConvTranspose2d(16, 8, 2, 2), nn.ReLU(), nn.PixelShuffle(2), conv(2, 8)),
        lambda: chain(nn.ReflectionPad2d(2), conv(8, 8, 3), nn.ReLU(), conv(8, 8), nn.Softmax(1), conv(8, 8)),
        lambda: Net(lambda x, a: a(x.cumsum(2)).permute(0, 2, 3, 1).reshape(2, -1, 4).sigmoid(), conv(8, 12)),
    ],
    ids=["upsampling", "transposed", "before and after", "channels last"],
)
def test_tensorrt_keeps_what_the_kernels_cannot_take(model):
    OnKernels(model(), (x := images(2, 8, 6, 8),)).check(x)


@pytest.mark.parametrize(("steps", "is_claimed"), [(30, True), (700, False)])
def test_a_long_formula_is_one_kernel_or_stays_with_tensorrt(steps, is_claimed):
    model = Net(lambda x, a: reduce(lambda y, _: y.tanh() * 1.5, range(steps), a(x)), conv(8, 8))
    fast = OnKernels(model, (x := images(1, 8, 4, 4),), kernels=is_claimed)
    assert bool(fast.stacks) == is_claimed
    assert not is_claimed or relative_error(fast(x)[0], model(x)) < 1e-2


def use_tiles(monkeypatch, product, pixels):
    if GPU and torch.cuda.get_device_capability()[0] not in (9, 10):
        product = product._replace(mode="pointers")

    def expected_times(operation, setting, usual=tiles.expected_times):
        if isinstance(operation.core, Product):
            return {product: 1}
        return {pixels: 1} if pixels.span in operation.results and not operation.core else usual(operation, setting)

    monkeypatch.setattr(tiles, "expected_times", expected_times)


@pytest.mark.parametrize(
    ("product", "pixels"),
    [
        (ProductTile(64, 64, 256, 4, 3, 3, "loads"), PixelTile(2, 1)),
        (ProductTile(128, 128, 128, 4, 3, 1, "stores"), PixelTile(1, 1)),
        (ProductTile(128, 32, 128, 4, 3, 8), PixelTile(1, 2)),
    ],
    ids=lambda tile: getattr(tile, "mode", ""),
)
def test_each_kind_of_tile(product, pixels, monkeypatch):
    use_tiles(monkeypatch, product, pixels)
    model = chain(bottleneck(136), conv(272, 272), conv(272, 16), inverted_residual())
    OnKernels(model, (x := images(2, 16, 21, 25),)).check(x)


def test_a_nan_reaches_the_same_results_as_in_pytorch():
    model, x = (
        chain(conv(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), inverted_residual().parts[0], nn.Hardswish()),
        images(2, 8, 8, 8),
    )
    x[0, 3, 2, 5] = math.nan
    (result,) = OnKernels(model, (x,))(x)
    assert torch.equal(result.isnan(), model(x).isnan()) and 0 < result.isnan().float().mean() < 0.5


def test_dynamic_shapes_and_float32_stay_with_tensorrt():
    x = images(2, 16, 8, 8)
    for model, given, options in (
        (bottleneck(), x, {"shapes": ["1..2,16,8,8"]}),
        (bottleneck().float(), x.float(), {}),
    ):
        fast = OnKernels(model, (given,), buckets=False, **options)
        assert all(isinstance(part, Graph) for part in split(fast.step.graph)) and not fast.fast.report.blocks


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_tile_compiles_and_fits(capability, monkeypatch):
    fast = OnKernels(
        chain(bottleneck(136), conv(272, 16), inverted_residual()).bfloat16(), (images(2, 16, 21, 25).bfloat16(),)
    )
    placed = in_bucket(fast.stacks[0], fast.step.graph, capability)
    kernels = {x.kernel for x in placed.actions([choices[0] for choices in placed.choices]) if isinstance(x, Launch)}
    window = next(
        x for x in fast.stacks[0].operations if isinstance(x.core, Product) and x.core.filters.window == (3, 3)
    )
    for tile in (*tiles._PRODUCTS, tiles._SPLIT._replace(parts=2)):
        kernels.add(placed._launch(window, tile if capability == 90 else tile._replace(mode="pointers")).kernel)
    assert max(compile_kernel(kernel, capability).shared_bytes for kernel in kernels) <= SHARED_BYTES[capability]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_choice_is_kept_and_every_call_gives_the_same_bits(dtype, monkeypatch):
    use_tiles(monkeypatch, ProductTile(64, 64, 256, 4, 3, 4, "loads"), PixelTile(2, 1))
    model = chain(*(x for _ in range(3) for x in (inverted_residual(), bottleneck(128), conv(256, 16)))).to(
        DEVICE, dtype
    )
    calls = [images(2, 16, 64, 64).to(DEVICE, dtype) for _ in range(3)]
    fast = stretto.compile(model, (calls[0],))
    first = [fast(x) for x in calls]
    assert runs_on_kernels(fast) and all(relative_error(y, model(x)) < 2e-2 for x, y in zip(calls, first, strict=True))
    assert all(torch.equal(fast(x), y) for _ in range(300) for x, y in zip(calls, first, strict=True))
    monkeypatch.setattr(choosing, "Stopwatch", None)
    again = reloaded(fast, cache=False)
    assert runs_on_kernels(again) and torch.equal(again(calls[1]), first[1])
