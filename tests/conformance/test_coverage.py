"""Every forward core ATen op, and every required op, compiles or is a stated exception."""

import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import stretto
from stretto.targets.tensorrt.converters.catalog import converted_ops
from stretto.targets.tensorrt.converters.complex import converter_for
from tests.conformance import ops_page
from tests.harness import Fn, check, sample

aten = torch.ops.aten

# The front end turns these into sizes or into other ops, so no converter sees them.
ABSORBED = {
    "aten._local_scalar_dense.default": lambda x: x * aten._local_scalar_dense(x.argmax()),
    "aten._native_batch_norm_legit.default": lambda x: aten._native_batch_norm_legit.default(
        x, None, None, x[0] + 1, x[1].exp(), True, 0.1, 1e-5
    )[0],
    "aten.atan2.out": lambda x: torch.atan2(x, x + 1, out=torch.empty_like(x)),
    "aten.resize_.default": lambda x: (x[:2] + 1).resize_(2, 2),
    "aten.sym_is_contiguous.default": lambda x: x + aten.sym_is_contiguous(x),
    "aten.sym_numel.default": lambda x: x + aten.sym_numel(x),
    "aten.sym_size.int": lambda x: x + aten.sym_size(x, 0),
    "aten.sym_storage_offset.default": lambda x: x + aten.sym_storage_offset(x[1]),
    "aten.sym_stride.int": lambda x: x + aten.sym_stride(x, 0),
}
LEFT_TO_PYTORCH = {
    "aten.nonzero.default": (lambda x: x.nonzero(), "depends on the data"),
    "aten.rand.default": (lambda x: x + torch.rand(3), "random"),
    "aten.randn.default": (lambda x: x + torch.randn(3), "random"),
    "aten.randperm.default": (lambda x: x + torch.randperm(3), "random"),
}


def core_ops():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, full = name.partition("::")
        packet, _, overload = full.partition(".")
        if namespace == "aten" and "backward" not in packet:
            op = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield str(op)


def test_core_and_required_ops_are_covered():
    lines = Path(__file__).with_name("required_ops.txt").read_text().splitlines()
    wanted = {*core_ops(), *(line for line in lines if not line.startswith("#"))}
    converted = {name for names in converted_ops().values() for name in names}
    converted |= {name for name in wanted if "fft" in name and converter_for(attrgetter(name)(torch.ops))}
    assert len(wanted) > 230
    assert wanted - converted - set(ABSORBED) - set(LEFT_TO_PYTORCH) == set()


def test_ops_that_need_no_converter_compile():
    check(lambda x: [use(x) for use in ABSORBED.values()], sample(4, 3), sample(6, 3), shapes=["2..6,3"])


@pytest.mark.parametrize("op", LEFT_TO_PYTORCH)
def test_the_exceptions_fall_back_with_a_reason(op):
    model, reason = LEFT_TO_PYTORCH[op]
    (fallback,) = stretto.compile(Fn(model), (sample(4, 3),)).report.fallbacks
    assert fallback.op == op
    assert reason in fallback.reason


def test_the_page_of_ops_is_up_to_date():
    head, heading, listed = ops_page.PAGE.read_text().partition("## Converters")
    # The page also has the ops of newer releases of PyTorch than this one.
    listed = re.sub(r"`(\w+)`, ", lambda found: found[0] if hasattr(aten, found[1]) else "", listed)
    assert head + heading + listed == ops_page.page(), "run `python -m tests.conformance.ops_page`"
