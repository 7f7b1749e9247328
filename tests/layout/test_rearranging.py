import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, sample

aten = torch.ops.aten
STATIC_AND_DYNAMIC = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def check_images(f, dynamic, dtype=torch.float32):
    sizes = [(2, 6, 7), (1, 4, 9), (3, 9, 4)] if dynamic else [(2, 6, 7)]
    check(f, *[sample(b, 4, h, w, dtype=dtype) for b, h, w in sizes], shapes=["1..3,4,4..9,4..9"] if dynamic else None)


@STATIC_AND_DYNAMIC
@pytest.mark.parametrize("dtype", [torch.float16, torch.bool])
def test_flips_rolls_and_diagonals(dynamic, dtype):
    def f(x):
        return (
            x.flip(0, -1), x.flip([]), x.rot90(1, (2, 3)), x.roll(3), x.roll((-1, 20, 2), (0, 2, 2)),
            x.roll(x.shape[2] // 2, 3), x.diagonal(0, 2, 3), x.diagonal(-1, 3, 1), x.diagonal(2, 1, 2),
            x[0, 0].diag_embed(-1, 2, 0), x[0, 0, 0].diag(1), x.movedim((0, -1), (2, 0)),
        )  # fmt: skip

    check_images(f, dynamic, dtype)


@STATIC_AND_DYNAMIC
def test_patches_and_shuffles(dynamic):
    def f(x):
        geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 0), "stride": (2, 1)}
        patches = F.unfold(x, **geometry)
        larger = F.pixel_shuffle(x, 2)
        return (
            patches, F.fold(patches, x.shape[2:], **geometry), x.unfold(2, 3, 2), x.unfold(-1, 2, 1),
            larger, F.pixel_unshuffle(larger.flip(2), 2), F.channel_shuffle(x, 2),
        )  # fmt: skip

    check_images(f, dynamic)


@STATIC_AND_DYNAMIC
def test_repeats(dynamic):
    def f(x):
        times = (x[0, :, 0, 0] > 99) + torch.tensor([2, 0, 1, 3], device=x.device)
        return (
            x.repeat_interleave(2), x.repeat_interleave(3, -2), x.repeat_interleave(x.shape[0], 1), x.tile(2, 1),
            x.tile(2, 1, 1, 1, 3), x.repeat_interleave(times, 1, output_size=6),
            times.repeat_interleave(times, output_size=6),
        )  # fmt: skip

    check_images(f, dynamic)


@STATIC_AND_DYNAMIC
def test_copying_twins_of_views(dynamic):
    def f(x):
        return (
            aten.view_copy(x, [-1, 2]), aten.permute_copy(x, [3, 0, 2, 1]), aten.t_copy(x[0, 0]),
            aten.expand_copy(x[:, :1], [2, -1, 3, -1, -1]), aten.select_copy(x, 2, -1), aten.slice_copy(x, 3, 1, -1, 2),
            aten.narrow_copy(x, 2, -3, 2), aten.unbind_copy(x, 1), aten.split_with_sizes_copy(x, [1, 3], 1),
            aten.diagonal_copy(x, 1, 1, 2), aten.unfold_copy(x, 1, 2, 2), x.tensor_split(3, 1), x.unsafe_chunk(2, 1),
            x.tensor_split([1, 3, -1], 2),
        )  # fmt: skip

    check_images(f, dynamic)


@pytest.mark.parametrize("shapes", [None, ["2,1..7,4"]])
def test_a_stride_along_an_axis_that_a_reduction_has_kept(shapes):
    def model(x):
        return (
            x.sum((2, 0), keepdim=True).flip(0),
            x.amax(2, keepdim=True)[..., ::2],
            x.mean(0, keepdim=True).flip(0, 1),
        )

    check(model, sample(2, 3, 4), shapes=shapes)
