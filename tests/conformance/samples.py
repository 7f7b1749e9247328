"""Picks real samples from the OpInfo database, and makes them again at other sizes."""

import functools
import importlib.util
import itertools
import random
import sys
import types
import unittest
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils import _pytree as pytree

MAX_SAMPLES = 400
MAX_DYNAMIC_SIZES = 2


@functools.cache
def database():
    """Every entry by name. The import takes many seconds."""
    if not importlib.util.find_spec("expecttest"):  # PyTorch wants it only as the base of its own test class.
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        sys.modules["expecttest"].TestCase = unittest.TestCase
    from torch.testing._internal import common_methods_invocations as module

    # Importing it forbids setting backend flags, which other tests in this process may do.
    setattr(sys.modules["torch.backends"], "__allow_nonbracketed_mutation_flag", True)
    # Without this wrapper, the generator's state shows which samples draw random numbers.
    module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in module.op_db}


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class LeftOut(Exception):
    """Why a sample says nothing about a compiler."""


@dataclass(frozen=True, eq=False)
class Sample:
    op: object
    dtype: torch.dtype
    arguments: tuple
    """Positional and keyword arguments. The tensors among them become inputs of the compiled model."""
    tensors: tuple
    label: str

    def apply(self, tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.arguments)
        result = self.op(*args, **kwargs)
        return pytree.tree_leaves(tuple(result) if isinstance(result, torch.Size) else result)

    def eager(self, change=lambda tensor: tensor):
        """The results, and then the inputs as the op leaves them."""
        inputs = [change(tensor).clone() for tensor in self.tensors]
        state = torch.get_rng_state()
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                results = self.apply(inputs)
        except Exception as error:
            raise LeftOut("eager PyTorch refuses it") from error
        if not torch.equal(state, torch.get_rng_state()):
            raise LeftOut("it is random")
        return [*results, *inputs]

    def runs(self):
        try:
            return self.eager() is not None
        except LeftOut:
            return False

    def resized(self, sizes):
        """With each axis whose size is a key of `sizes` cut or continued to the new size."""
        return replace(self, tensors=tuple(_resized(tensor, sizes) for tensor in self.tensors))


def _resized(tensor, sizes):
    generator = torch.Generator().manual_seed(0)
    for axis, old in enumerate(tensor.shape):
        if (new := sizes.get(old, old)) > old:
            more = tensor.index_select(axis, torch.arange(new - old) % old)
            if tensor.is_floating_point():  # Near the old values, to stay in the op's domain, but with no ties.
                more = (more * (1 - 0.1 * torch.rand(more.shape, generator=generator))).to(tensor.dtype)
            tensor = torch.cat([tensor, more], axis)
        tensor = tensor.narrow(axis, 0, new)
    return tensor.contiguous()


def _plain(leaf):
    """Not sparse, and not one of the samples that OpInfo adds where there is a GPU."""
    if isinstance(leaf, torch.Tensor):
        return leaf.layout == torch.strided and not leaf.is_cuda
    return not (isinstance(leaf, str | torch.device) and str(leaf).startswith("cuda"))


def _all_samples(info, dtype):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        for index, sample in enumerate(
            itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), MAX_SAMPLES)
        ):
            arguments = (sample.input, *sample.args), sample.kwargs
            if all(map(_plain, pytree.tree_leaves(arguments))):
                tensors = [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors_in(arguments)]
                yield Sample(info.op, dtype, arguments, tuple(tensors), f"{dtype} sample {index}")


def _substantial(sample):
    if sample.tensors:
        counts = [tensor.numel() for tensor in sample.tensors]
        return min(counts) > 0 and max(counts) > 1
    return not sample.runs() or any(tensor.numel() > 1 for tensor in tensors_in(sample.eager()))


def pick(name, dtype, count):
    """Samples spread over the entry's list, the middle one first. Scalar and empty ones only if there are no others."""
    info = database()[name]
    if dtype not in info.supported_dtypes("cpu"):
        raise LeftOut("it has no such dtype")
    samples = list(_all_samples(info, dtype))
    samples = list(filter(_substantial, samples)) or samples
    picked, reason = [], LeftOut("it has no dense sample")
    for position in (0.5, 1, 0.25, 0.75, 0, 0.375, 0.625, 0.125, 0.875)[:count]:
        distances = [abs(index - int(position * len(samples))) for index in range(len(samples))]
        for index in sorted(range(len(samples)), key=distances.__getitem__):
            sample, samples[index] = samples[index], None
            try:
                if sample and sample.eager() is not None:
                    picked.append(sample)
                    break
            except LeftOut as error:
                reason = error
    if not picked:
        raise reason
    return picked


def other_sizes(sample, fixed=()):
    """Ranges for the sizes that eager lets vary, by their present value, and samples at other points in them."""
    sizes = dict.fromkeys(size for tensor in sample.tensors for size in reversed(tensor.shape) if size > 1)
    larger = {}
    for size in sizes:
        if len(larger) < MAX_DYNAMIC_SIZES and size not in fixed and sample.resized(larger | {size: size + 3}).runs():
            larger[size] = size + 3
    if not larger:
        raise LeftOut("none of its sizes can vary")
    others, ranges = [sample.resized(larger)], {size: (size, larger[size]) for size in larger}
    for smaller in (dict.fromkeys(larger, 1), {size: size - 1 for size in larger}):
        if sample.resized(smaller).runs():
            others.append(sample.resized(smaller))
            ranges = {size: (min(smaller[size], low), high) for size, (low, high) in ranges.items()}
    return ranges, others
