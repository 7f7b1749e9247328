"""What a call does to its arguments and to the model's buffers."""

import types

import pytest
import torch
from torch import nn

import stretto
from tests.harness import DEVICE, TF32, Fn, assert_same, check, sample


class Memory(nn.Module):
    """A key cache with a position of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, 3))
        self.register_buffer("used", torch.tensor(0), persistent=False)
        self.register_buffer("last", torch.zeros(3))
        self.eval()

    def forward(self, x):
        previous = self.last.clone()
        self.keys.index_copy_(0, self.used + torch.arange(x.shape[0]), x)
        self.used += x.shape[0]
        self.last = x[-1]
        return x @ self.keys.T + previous.sum()


def test_buffers_carry_over_between_calls():
    fast = check(Memory(), *(torch.randn(n, 3) for n in (3, 1, 1, 2)), shapes=["1..4,3"], float32=TF32)
    assert len(fast.report.engines) == 1


class Holder(nn.Module):
    """It reaches its buffers through an object that is no module, as transformers' static caches do."""

    def __init__(self):
        super().__init__()
        self.held = types.SimpleNamespace(keys=torch.zeros(8, 3), used=torch.tensor(0))
        self.register_buffer("keys", self.held.keys)
        self.register_buffer("used", self.held.used, persistent=False)
        self.eval()

    def forward(self, x):
        self.held.keys.index_copy_(0, self.held.used + torch.arange(2), x)
        self.held.used += 2
        return torch.cat([self.keys, self.held.keys]), self.held.keys


def test_buffers_that_another_object_holds():
    check(Holder(), *torch.randn(3, 2, 3))


def test_inputs_written_by_slice_index_and_swap():
    def f(keys, values, fresh, position):
        keys[:, position] = fresh
        values[:, 1 : 1 + fresh.shape[1]] += fresh
        spare = keys[0].clone()
        keys[0], values[0] = values[0], spare
        return keys.sum(1), values

    calls = [(torch.randn(2, 6, 3), torch.randn(2, 6, 3), torch.randn(2, n, 3), torch.randperm(6)[:n]) for n in (3, 2)]
    check(f, *calls, shapes={"fresh": "2,n=2..4,3", "position": "n"})


def test_write_at_a_position_read_from_a_tensor_is_one_engine():
    def f(cache, fresh, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start <= 4)
        cache.narrow(0, start, 2).copy_(fresh * 2)
        return cache.sum(0)

    calls = [(torch.randn(6, 3), torch.randn(2, 3), torch.tensor(start)) for start in (1, 4, 0)]
    assert len(check(f, *calls, fallback=True).report.engines) == 1


def test_written_input_may_be_a_view_but_not_overlap_another():
    def f(a, b):
        a.mul_(2)
        return a + b

    fast = stretto.compile(Fn(f), (torch.ones(3), torch.ones(3)))
    both = torch.arange(6.0, device=DEVICE).view(3, 2)
    assert fast(*both.unbind(1)).tolist() == [1, 7, 13]
    assert both.tolist() == [[0, 1], [4, 3], [8, 5]]
    with pytest.raises(stretto.StrettoError, match="shares that memory"):
        fast(both[:, 0], both.view(-1)[:3])


def test_running_statistics_are_updated():
    def f(x, mean, variance, other_mean, other_variance):
        y = nn.functional.instance_norm(x, mean, variance)
        return y, nn.functional.batch_norm(x, other_mean, other_variance, training=True)

    check(f, (torch.randn(2, 3, 4), *torch.rand(4, 3).clone().unbind()), fallback=True)


def test_lists_and_dicts_are_refilled():
    def f(x, past, notes):
        past[0] = torch.cat([past[0], x])
        past.append(x * 2)
        notes["mean"] = past[0].mean()
        del notes["old"]
        return x + 1

    calls = [(torch.randn(1, 2), [torch.randn(n, 2)], {"old": torch.ones(1)}) for n in (3, 5)]
    fast = stretto.compile(Fn(f), calls[0], shapes={"past[0]": "2..5,2"}, fallback=False)
    for x, past, notes in calls:
        ours = x.to(DEVICE), [past[0].to(DEVICE)], {"old": notes["old"].to(DEVICE)}
        assert_same((fast(*ours), ours), (f(x, past, notes), (x, past, notes)))


class Stateful(nn.Module):
    def __init__(self, step, as_buffer):
        super().__init__()
        self.step = step
        (self.register_buffer if as_buffer else self.__setattr__)("state", torch.ones(2))
        self.eval()

    def forward(self, x):
        before = self.state
        self.state = self.step(self.state, x)
        return before, self.state.sum()


def test_assigning_to_a_buffer_of_a_submodule():
    check(nn.Sequential(Stateful(torch.add, True)).eval(), *torch.randn(3, 2))


def test_buffer_written_at_some_sizes_is_current_at_all():
    model = Stateful(lambda state, x: state + x[0] if x.shape[0] == 1 else state, True)
    check(model, *(torch.randn(n, 2) for n in (3, 1, 2, 1, 3)), shapes=["1..3,2"])


def test_writing_to_a_plain_attribute_is_refused():
    with pytest.raises(stretto.StrettoError, match="register it as buffer"):
        stretto.compile(Stateful(torch.Tensor.add_, False), (torch.ones(2),))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(("step", "as_buffer"), [(torch.add, False), (lambda *both: torch.cat(both), True)])
def test_state_that_cannot_be_kept_is_refused(step, as_buffer):
    model = Stateful(step, as_buffer)
    with pytest.raises(stretto.StrettoError, match="reads 'state' and then replaces it"):
        stretto.compile(model, (torch.ones(2),))
    assert model.state.tolist() == [1, 1]


class Lazy(nn.Module):
    """Makes what it needs at its first call, and keeps it in one of several ways."""

    def __init__(self, way):
        super().__init__()
        self.way, self.tables = way, {}

    def forward(self, x):
        self.last_size, table = x.shape[0], torch.arange(4.0, device=x.device)
        if self.way == "dict":
            return x + self.tables.setdefault("table", table)
        if not hasattr(self, "table"):
            self.register_forward_hook(lambda module, args, result: None)
            (self.register_buffer if self.way == "buffer" else self.__setattr__)("table", table)
        return x + self.table


@pytest.mark.parametrize("way", ["attribute", "buffer", "dict"])
def test_tracing_leaves_nothing_behind_in_the_model(way):
    model, x = nn.Sequential(Lazy(way)).eval(), sample(3, 4)
    fast = stretto.compile(model, x, shapes=["1..5,4"])
    assert not (hasattr(model[0], "last_size") or hasattr(model[0], "table"))
    assert not (model[0].tables or model[0]._forward_hooks)
    assert_same(fast(x), model(x))
