"""Compiles a model and runs it on the kernels: on the GPU, or with none in Triton's interpreter."""

import copy
import math

import torch

import stretto
from stretto.compiled import runner_of
from stretto.runtime import bucketing, choosing
from stretto.runtime.trial import relative_error
from stretto.targets.kernels.blocks import bucket, claims, tiles
from stretto.targets.kernels.blocks.tiles import LIBRARY, AttentionTile, ProductTile
from stretto.targets.kernels.parts import split
from stretto.targets.tensorrt.layers.graph import Graph
from tests.harness import DEVICE, GPU
from tests.kernels.stacks import run_parts
from tests.spoiling import spoiled_padding

RANGES = ["batch=1..5,length=2..40"] * 2


def prefer_kernels(monkeypatch):
    monkeypatch.setattr(claims, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(choosing, "HANDICAP", math.inf)
    monkeypatch.setattr(bucketing, "MAX_FIRST", 1)
    use_tiles(monkeypatch, ProductTile(64, 64, 128, 4, 3), AttentionTile(16, 16, 4, 2))


def use_tiles(monkeypatch, product, attention):
    def product_tiles(operation, setting, may_split):
        if product == LIBRARY:
            return [LIBRARY if tiles.has_library(operation) else ProductTile(64, 64, 128, 4, 3)]
        return [product if may_split else product._replace(parts=1)]

    monkeypatch.setattr(bucket, "product_tiles", product_tiles)
    monkeypatch.setattr(bucket, "attention_tiles", lambda *_: [attention])


class OnKernels:
    def __init__(self, model, args, **options):
        self.model, self.skips_padding = model, options.get("skip_padding", False)
        self.fast = stretto.compile(model, args, **options)
        self.program = runner_of(self.fast).program
        (self.step,) = self.program.variants[0].steps
        self.stacks = [part for part in split(self.step.graph) if not isinstance(part, Graph)]
        self.rows = None
        """How many each stack worked on in the last call. Only the interpreter tells."""

    def __call__(self, *args):
        assert self.stacks
        if GPU:
            assert {x.runs_on for x in self.fast.report.blocks} == {"kernels"}, self.fast.report
            with spoiled_padding(self.fast):
                results = self.fast(*(x.to(DEVICE) for x in args))
            return [x.cpu() for x in (results if isinstance(results, tuple) else [results])]
        point = self.program.signature.bind(list(args))
        inputs = [args[slot] for slot in self.step.inputs]
        results, self.rows = run_parts(self.step.graph, inputs, point, skips_padding=self.skips_padding)
        return results

    def check(self, *args, where=..., most=1.5):
        """Against float32, it is about as close as the model in its own half type."""
        with torch.no_grad():
            exact = copy.deepcopy(self.model).float()(*(x.float() if x.is_floating_point() else x for x in args))
            eager = self.model(*args)
        exact, eager = ((x if isinstance(x, tuple) else (x,)) for x in (exact, eager))
        for ours, theirs, right in zip(self(*args), eager, exact, strict=True):
            assert ours.dtype == theirs.dtype
            assert relative_error(ours[where], right[where]) <= most * relative_error(theirs[where], right[where])
