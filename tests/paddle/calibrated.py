"""The stored models with weights fit for comparing at low precision. They are still not trained.

Seeded noise makes a deep network's activations grow until its outputs saturate, and magnifies every
rounding. So each batch norm here gets the statistics of its own input, as training would give it.
"""

import tempfile

import torch
import torch.nn.functional as F

import stretto
from tests.paddle import recipes


class _Calibrate(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.batch_norm:
            x, mean, variance = args[:3]
            mean.copy_(x.mean((0, 2, 3)))
            variance.copy_(x.var((0, 2, 3)) + x.square().mean() / 10)  # The floor keeps quiet channels quiet.
        return function(*args, **kwargs)


def pictures(module, batch, height, width, seed=0):
    """Inputs for a vision model: noise at two scales, and a detector's scale factors."""
    generator = torch.Generator().manual_seed(seed)
    coarse, fine = (torch.randn(batch, 3, height // step, width // step, generator=generator) for step in (16, 1))
    image = F.interpolate(coarse, (height, width), mode="bilinear") + fine / 2
    return (image, 1 + torch.rand(batch, 2, generator=generator))[: len(module.inputs)]


def calibrated(name):
    with tempfile.TemporaryDirectory() as folder:
        recipes.write(name, folder)
        module = stretto.from_paddle(folder)
    with _Calibrate():
        module(*pictures(module, 4, 128, 128))
    return module
