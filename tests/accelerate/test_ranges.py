"""Ranges are learnt from calls, and widened when one does not fit."""

import pytest
import torch
from torch import nn

import stretto
from stretto.accelerator import ranges
from stretto.accelerator.calls import Call
from stretto.program.signature import describe
from tests.accelerate.models import CLOSE, Net, accelerated, check, compiled_parts, counts


def learnt(*calls, dtype=torch.float32):
    made = [Call(([], "args"), tuple(torch.zeros(shape, dtype=dtype) for shape in shapes), {}) for shapes in calls]
    return ranges.learn(made[0], [call.sizes for call in made], {}, lambda sizes: True)


def test_sizes_that_varied_get_room_and_the_others_stay_fixed():
    assert list(map(describe, learnt([(1, 20)], [(1, 90)], dtype=torch.int64))) == ["1", "1..180"]
    assert list(map(describe, learnt([(1, 3, 64, 96)], [(2, 3, 128, 96)]))) == ["1..8", "3", "32..192", "96"]


def test_sizes_that_moved_together_are_tied():
    a, b, c, d, e = learnt(*([(n, n), (n + 1,), (4 * n, other)] for n, other in ((2, 7), (3, 5), (6, 9))))
    assert (b, c, d) == (a, a + 1, a * 4) and e.name != a.name
    batch, length = learnt([(1, 8)], [(2, 16)], [(4, 32)])
    assert (batch.name, length.name) == ("args[0][0]", "args[0][1]")


def test_it_learns_from_real_calls_and_widens(compiles):
    model = stretto.accelerate(Net())
    state = stretto.acceleration(model)
    for batch in (2, 5, 3, 4, 1, 9):
        check(model, batch)
    assert counts(state) == (3, 3) and "float32[1..10, 4]" in str(state)
    check(model, 40), check(model, 2)
    assert counts(state) == (4, 4) and len(compiles) == 1  # One odd call alone costs no compile.
    check(model, 30), check(model, 70), check(model, 1)
    assert counts(state) == (7, 4) and len(compiles) == 2


def test_a_call_that_fails_teaches_nothing():
    model, state = accelerated()
    check(model, 5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, 9))
    check(model, 6)
    assert counts(state) == (1, 1) and compiled_parts(state) == {"Net"} and "[1..12, 4]" in str(state)


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(1, 4, 4, 4)

    def forward(self, x):
        return x + self.down(x).mT.flatten(1)[:, None]


def test_a_multiple_is_learnt_only_as_far_as_the_model_needs_it():
    model, x = Halving().eval(), torch.randn(1, 1, 44)
    expected = model(x)
    stretto.accelerate(model, lambda: [model(torch.ones(1, 1, length)) for length in (32, 64)])
    torch.testing.assert_close(model(x), expected, **CLOSE)
    assert "16..128/4" in str(state := stretto.acceleration(model)) and counts(state) == (1, 0)


class Stepping(Net):
    def forward(self, x, step):
        return self.first(x) * step


def test_an_integer_is_a_size_but_ever_new_floats_leave_the_children_to_compile():
    x = torch.randn(3, 4)
    for steps, other, parts in (([5, 9, 30], 17, {"Stepping"}), ([n / 7 for n in range(20)], 0.1, {"first"})):
        model = Stepping()
        expected = model(x, other)
        stretto.accelerate(model, lambda model=model, steps=steps: [model(x, step) for step in steps])
        torch.testing.assert_close(model(x, other), expected, **CLOSE)
        assert compiled_parts(state := stretto.acceleration(model)) == parts and counts(state) == (1, 0)


class Looping(Net):
    def forward(self, x):
        return torch.stack([self.first(x[row]) for row in range(0, len(x), 20)])


def test_a_model_that_takes_no_range_is_compiled_for_each_size():
    model, state = accelerated(Looping(), batches=(1, 400))
    assert [len(model(torch.ones(batch, 4))) for batch in (1, 400)] == [1, 20]
    assert compiled_parts(state) == {"Looping"} and counts(state) == (2, 0), str(state)


@pytest.mark.parametrize("shapes", [{"x": "1..6,4"}, ["1..6,4"], {"Net": {"x": "1..6,4"}}])
def test_shapes_override_what_is_learnt(shapes, compiles):
    model = stretto.accelerate(Net(), shapes=shapes)
    for batch in (3, 6, 7, 7, 1):
        check(model, batch)
    assert counts(state := stretto.acceleration(model)) == (3, 2) and len(compiles) == 1
    assert "outside `shapes`" in str(state)


def test_shapes_for_an_input_that_never_comes_are_refused():
    with pytest.raises(stretto.StrettoError, match="`shapes` names 'y'"):
        accelerated(shapes={"y": "1..6,4"})
