"""The check of each trace against the model: what it refuses, what it must not, and what it leaves behind."""

import copy
import io
import itertools
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto import StrettoError
from stretto.frontends.torch.capture import capture
from stretto.frontends.torch.check import checked, sandbox
from stretto.frontends.torch.source import prepare
from stretto.graph.aten import Node, Origin, full_arguments
from tests.harness import DEVICE, Fn, assert_same, check, sample


class Model(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def trace_and_check(model, *args, shapes=None):
    """All of a compile but the build."""
    source = prepare(model, args, None, None, shapes)
    return checked(source, capture(source))


def naming(code):
    return rf"test_trace_check.py:\d+: {re.escape(code)}"


def position(self, x):
    self.calls += 1
    self.pos += 1
    return x * self.pos


def hidden(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h.tanh()


def first_answer(self, x):
    if self.h is None:
        self.h = x.sin()
    return self.h


def history(self, x):
    self.past.append(x)
    return torch.stack(self.past).sum(0)


def warm_up(self, x):
    self.pos += 1
    return x * 2 if self.pos > 1000 else x


def now_and_then(self, x):
    self.pos += 1
    return x * 2 if self.pos % 50 == 0 else x


def python_noise(self, x):
    gain = random.random()
    return x * gain


def lazy_noise(self, x):
    if self.h is None:
        self.h = torch.randn(3)
    return x + self.h


STEPS = 0


def global_counter(self, x):
    global STEPS
    STEPS += 1
    return x * STEPS


def iterator(self, x):
    return x * next(self.ticks)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("function", "line"),
    [
        (position, "self.pos += 1"),
        (hidden, "self.h = x if"),
        (first_answer, "self.h = x.sin()"),
        (history, "self.past.append(x)"),
        (warm_up, "self.pos += 1"),
        (now_and_then, "self.pos += 1"),
        (python_noise, "gain = random.random()"),
        (lazy_noise, "self.h = torch.randn(3)"),
        (global_counter, "STEPS += 1"),
        (iterator, "return x * next"),
    ],
)
def test_state_in_python_is_refused(function, line):
    model = Model(function, calls=0, pos=0, h=None, past=[], ticks=itertools.count(1))
    with pytest.raises(StrettoError, match=naming(line)):
        stretto.compile(model, torch.zeros(3) if function is first_answer else sample(3))
    assert (model.calls, model.pos, model.h, model.past) == (0, 0, None, [])


def test_a_seed_set_by_the_model_is_refused():
    def f(x):
        torch.manual_seed(5)
        return x + torch.randn(3)

    with pytest.raises(StrettoError, match=naming("return x + torch.randn")):
        trace_and_check(Fn(f), sample(3))
    assert torch.initial_seed() == 0


def test_verify_sees_state_in_python_and_leaves_it():
    model, fast = Model(position, calls=0, pos=0), stretto.compile(Fn(lambda x: x * 1), sample(3))
    with pytest.raises(StrettoError, match="in a second call"):
        stretto.verify(fast, model)
    assert model.pos == 0


def by_type(x):
    x = x.cos()
    n = x.shape[0]
    x = x / n if isinstance(n, int) else x
    return x.exp()


def by_flag_at_other_sizes(x):
    if not torch.compiler.is_compiling() and x.shape[0] < 5:
        x = x.flip(0)
    return x + 1


@pytest.mark.parametrize(("function", "line"), [(by_type, "x = x / n"), (by_flag_at_other_sizes, "x = x.flip(0)")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_can_tell_it_is_traced_is_refused(function, line, dtype):
    with pytest.raises(StrettoError, match=naming(line)):
        trace_and_check(Fn(function), sample(8, 4, dtype=dtype), shapes=["2..1000000,4"])


def test_order_of_a_dict_is_refused_only_where_it_matters():
    def f(parts, terms, **rest):
        joined = torch.cat(list(parts.values()))
        return joined, sum(terms.values()), {key: x + 1 for key, x in terms.items()}, torch.stack([*rest.values()])

    def turned(entries):
        return dict(reversed(entries.items()))

    parts, terms, rest = ({key: sample(2).to(DEVICE) for key in "abc"} for _ in range(3))
    stretto.compile(Fn(f), (parts, terms), rest).save(file := io.BytesIO())
    fast = stretto.load(io.BytesIO(file.getvalue()))
    assert_same(fast(parts, turned(terms), **rest), f(parts, terms, **rest))
    with pytest.raises(StrettoError, match=naming("joined = torch.cat")):
        fast(turned(parts), terms, **rest)
    with pytest.raises(StrettoError, match=r"'\*\*kwargs' has its entries in the order"):
        fast(parts, terms, **turned(rest))


def test_order_is_found_where_values_do_not_show_it():
    def f(masks, noisy):
        return torch.cat([*masks.values()]), noisy["a"] - torch.rand(2) * noisy["b"]

    masks, noisy = ({key: sample(2) for key in "ab"} for _ in range(2))
    ordered = trace_and_check(Fn(f), masks, noisy).signature.ordered
    assert list(ordered) == ["masks"] and "torch.cat" in ordered["masks"][1]


def test_one_tensor_given_twice_is_refused_only_where_it_matters():
    def f(a, b, c):
        return a * 2 if a is b else a - b * c

    x, y = sample(2, 3).to(DEVICE)
    fast = stretto.compile(Fn(f), (x, y, x))
    assert_same(fast(x, y, y), f(x, y, y))
    for call in (lambda: fast(x, x, y), lambda: trace_and_check(Fn(f), x, x, y)):
        with pytest.raises(StrettoError, match=naming("return a * 2 if a is b")):
            call()


def test_self_attention_may_be_given_one_tensor():
    model, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), sample(2, 3, 8)
    assert not trace_and_check(model, x, x, x).signature.distinct


def harmless_state(self, x):
    self.calls += 1
    self.past.append(x)
    if self.h is None or len(self.h) < x.shape[0]:
        self.h = torch.arange(x.shape[0])
    return x + self.h[: x.shape[0], None]


def draws(self, x):
    torch.rand(5)  # The trace drops this, and so draws other numbers.
    return x + torch.randn_like(x), (x + torch.rand_like(x) > 0.5).nonzero(), F.dropout(x)


def draws_in_one_branch(self, x):
    return torch.cond(x[0, 0] == 7, lambda x: torch.rand_like(x), lambda x: x * 2, (x,)), x.shape[0] / 1, x.sum().item()


def unset_and_not_finite(self, x):
    y = torch.empty(x.shape[0], 64)
    y[:, 0] = x[:, 0]
    return y, x.log(), x / 0


def rounds_another_way(self, x):
    x = x.bfloat16()
    for _ in range(6):
        x = (x * 3 * 5 if torch.compiler.is_compiling() else x * 15).sin()
    return x, x.argmax(1), x[x > 0]


def cancels(self, x):
    return ((x + 100) - 100 if torch.compiler.is_compiling() else x) - x


def fails_on_real_data(self, x):
    return x[torch.full((2,), 4) + (x[0, 0] * 0).long()]


def may_never_end(self, x):
    return torch.while_loop(lambda y: y.sum() != 0, lambda y: (y * 1,), (x,))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    "function",
    [harmless_state, draws, unset_and_not_finite, rounds_another_way, cancels, fails_on_real_data, may_never_end],
)
def test_a_correct_model_passes(function):
    model = Model(function, calls=0, h=None, past=[])
    trace_and_check(model, sample(6, 16), shapes=None if function is may_never_end else ["2..100000,16"])
    assert (model.calls, model.h, model.past) == (0, None, [])


def test_random_numbers_need_not_be_drawn_at_every_call():
    trace_and_check(Model(draws_in_one_branch), torch.full((2, 2), 7.0))


def test_made_up_integers_need_not_suit_a_shortcut():
    def f(x, positions):
        return x[positions] if torch.compiler.is_compiling() else x * 1

    trace_and_check(Fn(f), sample(6, 2), torch.arange(6), shapes=["n=2..9,2", "n"])


def test_the_model_and_every_generator_are_left_as_they_were():
    def f(self, x):
        self.counts += 1
        self.w.data = self.w * 2
        self.norm.weight.mul_(2)
        return self.norm(x.mul_(2)) * self.w + torch.rand(3) + np.random.rand() * random.random() * 0

    model = Model(f, norm=nn.BatchNorm1d(3), w=nn.Parameter(torch.ones(3)), counts=np.zeros(1))
    model.norm.train()
    x = sample(4, 3)

    def everything():
        generators = torch.get_rng_state(), hash(random.getstate()), np.random.get_state()[2]
        return copy.deepcopy((model.state_dict(), x, generators, model.counts.item(), model.w.data_ptr()))

    before = everything()
    with pytest.warns(stretto.StrettoWarning, match="training mode"):
        trace_and_check(model, x)
    assert_same(everything(), before)
    assert torch.backends.cudnn.enabled and torch.backends.mha.get_fastpath_enabled()


RUNS = []


@torch.library.custom_op("trace_check::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    RUNS.append(x)
    return x + len(RUNS)


logged.register_fake(torch.empty_like)


def test_a_users_op_is_not_run_but_what_is_around_it_is_checked():
    trace_and_check(Fn(lambda x: logged(x) * 2), sample(3))
    with pytest.raises(StrettoError, match=naming("self.pos += 1")):
        trace_and_check(Model(lambda self, x: logged(position(self, x)), calls=0, pos=0), sample(3))
    assert not RUNS


def test_branches_are_checked():
    def f(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (position(self, x),))

    with pytest.raises(StrettoError, match=naming("self.pos += 1")):
        trace_and_check(Model(f, calls=0, pos=0), sample(3))


@pytest.mark.parametrize("name", ["embedding.default", "index.Tensor", "gather.default", "scatter_.value"])
def test_an_index_is_tried_on_the_cpu_first(name):
    packet, overload = name.split(".")
    op, x, index = getattr(getattr(torch.ops.aten, packet), overload), torch.ones(2, 2), torch.tensor([[2]])
    args = {"embedding": (x, index), "index": (x, [index]), "gather": (x, 0, index)}.get(packet, (x, 0, index, 1))
    with pytest.raises((sandbox.Inconclusive, IndexError, RuntimeError)):
        sandbox._rehearse(Node(op, full_arguments(op, args, {}), (), Origin("")))


TRUSTING = {
    "pivots": lambda x, places: torch.linalg.ldl_solve(x, places.int(), x),
    "offsets": lambda x, places: torch.segment_reduce(x, "sum", offsets=places, unsafe=True),
    "coordinates": lambda x, places: torch.sparse_coo_tensor(places[None], x[0], (3,), check_invariants=False),
    "rows": lambda x, places: torch.sparse_csr_tensor(places, places, x[0], (2, 3), check_invariants=False),
}


@pytest.mark.parametrize("name", TRUSTING)
def test_an_op_that_trusts_its_integers_is_not_run(name):
    x, places = torch.eye(3), torch.tensor([1, 2, 2])
    with pytest.raises(sandbox.Inconclusive), sandbox.Sandbox(100):
        TRUSTING[name](x, places)


@pytest.mark.parametrize("offsets", [[0, 1, 0], [1, 1, 2], [0, 1, 4]])
def test_bags_that_a_gpu_would_assert_on_are_not_run(offsets):
    def rehearse(starts):
        op, args = torch.ops.aten._embedding_bag.default, (torch.ones(2, 2), torch.tensor([0, 1, 1]), starts)
        sandbox._rehearse(Node(op, full_arguments(op, args, {}), (), Origin("")))

    rehearse(torch.tensor([0, 0, 3]))
    with pytest.raises(sandbox.Inconclusive):
        rehearse(torch.tensor(offsets))


@pytest.mark.gpu
def test_an_example_with_indices_out_of_range_does_not_break_cuda():
    fast = stretto.compile(nn.Embedding(4, 2).to(DEVICE).eval(), torch.tensor([99], device=DEVICE))
    assert fast(torch.tensor([1], device=DEVICE)).isfinite().all()


def test_buffers_are_state_that_a_trace_keeps():
    model = Model(position, calls=0, pos=nn.Buffer(torch.tensor(0)))
    check(model, *sample(3, 2))
