"""Later changes to a model reach its results."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import stretto
from stretto.accelerator import parts, writes
from stretto.accelerator.watch import Watch
from tests.accelerate.models import Net, accelerated, check, counts


def merge(model):
    model.first.weight.data += torch.ones(8, 1) @ torch.ones(1, 4)


def write_one_element(model):
    model.last.weight.data[1, 3] = 5


CHANGES = {
    "merge": merge,
    "one element": write_one_element,
    "buffer's data": lambda model: model.shift.data.add_(1),
    "new data": lambda model: setattr(model.last.bias, "data", torch.ones(2)),
    "in place": lambda model: model.first.bias.mul_(2),
    "state dict": lambda model: model.load_state_dict(Net().state_dict()),
    "assigned state dict": lambda model: model.load_state_dict(Net().state_dict(), assign=True),
    "new layer": lambda model: setattr(model, "last", nn.Linear(8, 2)),
    "new buffer": lambda model: setattr(model, "shift", torch.ones(2)),
    "dtype": lambda model: model.half(),
    "swapped": lambda model: torch.utils.swap_tensors(model.shift, torch.ones(2)),
    "setting": lambda model: model.options.update(scale=2.0),
    "config": lambda model: setattr(model.config.inner, "size", 2),
    "method": lambda model: setattr(model.first, "forward", torch.relu),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_kind_of_change_is_noticed(change, mode):
    model = Net()
    model.config = SimpleNamespace(inner=SimpleNamespace(size=1))
    watch = Watch(model)
    facts = watch.facts
    assert model.to("cpu").eval().first.weight.data.sum() and not watch.moved()
    with mode():
        change(model)
    assert watch.moved() and Watch(model).facts != facts


def test_an_alias_may_be_written_long_after_it_was_taken():
    model = Net()
    watch = Watch(model)
    row = model.first.weight.data[0]
    assert not watch.moved() and not watch.moved()
    row += 1
    assert watch.moved()


def test_an_equal_replacement_is_watched_in_its_turn():
    model = Net()
    model.gain = nn.Parameter(torch.ones(1))
    for name, value in (("options", {"scale": 1.0}), ("gain", nn.Parameter(torch.ones(1)))):
        watch = Watch(model)
        setattr(model, name, value)
        assert watch.moved() and Watch(model).facts == watch.facts


def test_the_next_call_runs_compiled_with_the_change(compiles):
    model, state = accelerated()
    for name in ("merge", "new layer", "setting"):
        CHANGES[name](model)
        check(model)
    assert counts(state) == (3, 0) and len(compiles) == 4
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()})
    check(model.double().float())
    assert counts(state) == (4, 0) and len(compiles) == 4
    for _ in range(2):
        assert model.half()(torch.ones(3, 4).half()).logits.dtype == torch.float16
    assert counts(state) == (5, 1)


def test_weights_that_were_made_in_inference_mode_are_followed():
    with torch.inference_mode():
        model, state = accelerated(Net())
        model.load_state_dict(Net().state_dict())
        check(model)
    assert counts(state) == (1, 0)


def test_a_model_that_changes_before_each_call_is_seldom_compiled(compiles, monkeypatch):
    monkeypatch.setattr(parts, "FREE_BUILDS", 1)
    model, _ = accelerated()
    for _ in range(20):
        model.shift += 1
        check(model)
    assert len(compiles) == 3


def test_nothing_is_kept_alive_or_left_in_pytorch():
    model, state = accelerated()
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None
    model, state = accelerated()
    gc.collect()
    state.restore()
    assert writes._tracked or "data" not in vars(torch.Tensor)
    assert not any(id(x) in writes._tracked for x in model.parameters())


@pytest.mark.gpu
def test_a_model_may_move_to_the_gpu(monkeypatch):
    monkeypatch.setattr("stretto.accelerator.building.compares_speed", lambda: False)
    model, _ = accelerated()
    model.cuda()
    for _ in range(3):
        check(model)
    assert counts(stretto.acceleration(model)) == (2, 1)
