"""PyTorch's own shape rules for these ops fix sizes, which a narrow range would hide behind a few engines."""

import torch
import torch.nn.functional as F

from tests.harness import check, sample


def test_one_engine_serves_every_size():
    pool = torch.nn.MaxPool1d(4, 2, 1, ceil_mode=True)

    def f(x):
        return (
            pool(x), F.max_pool1d(x, 2), torch.max_pool1d(x, [3], [2], [1]),
            x.take_along_dim(x[:1].argsort(2), 2), torch.take_along_dim(x, x[:, :1].argsort(2), dim=-1),
            F.affine_grid(x[:, :2, :3], (x.shape[0], 1, x.shape[2], 5), align_corners=False),
        )  # fmt: skip

    fast = check(f, sample(3, 4, 20), sample(2, 4, 8), sample(64, 4, 300), shapes=["2..64,4,8..300"])
    assert len(fast.report.engines) == 1
