"""Which parts are compiled, and that the application cannot tell."""

import copy
import inspect
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import stretto
from stretto.accelerator import building
from tests.accelerate.models import CLOSE, Branching, Net, Scores, accelerated, by_hand, check, compiled_parts, counts


def test_the_model_keeps_its_class_attributes_and_results_until_it_is_restored():
    model = Net()
    before = [dict(vars(module)) for module in model.modules()]
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    model, state = accelerated(model)
    assert type(model) is Net and inspect.signature(model.forward) == signature and list(model.state_dict()) == keys
    result = model.forward(x=torch.ones(3, 4))
    assert type(result) is Scores and result.hidden is None
    check(model)
    assert counts(state) == (2, 0) and "x: float32[3, 4]" in str(state)
    state.restore()
    assert [vars(module) for module in model.modules()] == before
    check(model)
    assert counts(state) == (2, 0)
    with pytest.raises(stretto.StrettoError, match="not accelerated"):
        stretto.acceleration(model)


def test_the_children_of_a_module_that_does_not_compile_are_compiled():
    model, state = accelerated(Branching())
    plain = Branching()
    plain.load_state_dict(model.state_dict())
    for x in (torch.full((3, 4), 9.0), torch.full((3, 4), -9.0)):
        torch.testing.assert_close(model(x).logits, plain(x).logits, **CLOSE)
    assert counts(state) == (4, 0) and compiled_parts(state) == {"first", "last"}
    assert "inner.sum() > 0" in state.parts[0].reason


class Coder(Net):
    def decode(self, x):
        return self.last(self.first(x) / 2)

    def generate(self, x):
        return self(x).logits + 1

    def blend(self, a, b):
        return a + b


def test_methods_are_parts_unless_they_only_drive_the_model():
    coder, x = Coder(), torch.randn(3, 4)
    pipe = SimpleNamespace(stages=[{"coder": coder}])

    def use():
        return coder.blend(coder.decode(x), coder.generate(x))

    expected = use()
    assert stretto.accelerate(pipe, use) is pipe
    torch.testing.assert_close(use(), expected, **CLOSE)
    state = stretto.acceleration(pipe)
    assert compiled_parts(state) == {"stages.0.coder", "stages.0.coder.decode"} and counts(state) == (2, 0)


class Noisy(Net):
    def forward(self, x, noise, generator=None):
        return self.first(x + torch.randn(x.shape, generator=generator) if noise else x)


@pytest.mark.parametrize(("noise", "part"), [(False, "Noisy"), (True, "first")])
def test_a_generator_stops_a_compile_only_if_it_is_drawn_from(noise, part):
    model = Noisy()

    def use():
        return model(torch.ones(3, 4), noise, generator=torch.Generator().manual_seed(1))

    expected = use()
    stretto.accelerate(model, use)
    torch.testing.assert_close(use(), expected, **CLOSE)
    assert compiled_parts(stretto.acceleration(model)) == {part}


class Totalling(Net):
    def forward(self, x):
        self.shift += 1
        return super().forward(x)


class Keeping(Net):
    def forward(self, x):
        self.features = self.first(x)
        return self.last(self.features)


def test_what_a_call_leaves_in_the_model_is_still_there():
    model, state = accelerated(Totalling())
    check(model)
    assert model.shift.tolist() == [3, 3] and "updates 'shift'" in str(state)
    model, state = accelerated(Keeping())
    model(x := torch.randn(3, 4))
    torch.testing.assert_close(model.features, x @ model.first.weight.T + model.first.bias, **CLOSE)
    assert counts(state) == (2, 0)


class Caching(Net):
    calls, table = 0, None

    def forward(self, x):
        self.calls += 1
        if self.table is None or len(self.table) != len(x):
            self.table = torch.zeros(len(x), 1)
        return super().forward(x + self.table)


def test_counters_and_caches_that_an_eager_call_sets_cause_no_rebuild(compiles):
    model, state = accelerated(Caching())
    for batch in (3, 5, 3):
        check(model, batch)
    assert counts(state) == (2, 1) and len(compiles) == 1


def test_hooks_run():
    model, state = accelerated()
    own = model.register_forward_hook(lambda module, args, result: result.logits + 1)
    x = torch.randn(3, 4)
    torch.testing.assert_close(model(x), by_hand(model, x) + 1, **CLOSE)
    own.remove()
    seen = []
    with model.first.register_forward_hook(lambda module, args, result: seen.append(result)):
        check(model)
        assert len(seen) == 1 and "'first' has a hook" in str(state)
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: seen.append(result)):
        check(model)
        assert len(seen) == 4
    check(model)
    assert state.parts[0].compiled_calls == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_is_compiled_with_its_hook():
    model = Net()
    nn.utils.weight_norm(model.first)
    model, state = accelerated(model)
    check(model)
    assert compiled_parts(state) == {"Net"}


def test_training_runs_the_original_code_and_the_build_outlasts_it(compiles):
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout()).eval()
    model, state = accelerated(model)
    x = torch.ones(3, 4)
    assert (model.train()(x) == 0).any() and "training mode" in str(state)
    with torch.enable_grad():
        model(x).sum().backward()
    assert model[0].weight.grad.any() and counts(state) == (0, 2)
    assert model.eval()(x).all() and counts(state) == (1, 2) and len(compiles) == 1


@pytest.mark.parametrize("kind", [Net, Branching])
def test_a_program_without_no_grad_runs_compiled_and_can_still_differentiate(kind):
    model, x = kind(), torch.randn(3, 4)
    plain = copy.deepcopy(model)
    with torch.enable_grad():
        model, state = accelerated(model)
        found = []
        for each in (model, plain):
            given = x.clone()
            loss = each(given).logits.square().sum()
            first = torch.autograd.grad(loss, list(each.parameters()), create_graph=True)
            found.append((first, torch.autograd.grad(sum(g.square().sum() for g in first), list(each.parameters()))))
        torch.testing.assert_close(*found, **CLOSE)
        assert state.compiled_calls and not state.eager_calls
        model(x.requires_grad_()).logits.sum().backward()
    assert x.grad.any() and state.eager_calls == 1


def test_autocast_gets_a_build_of_its_own():
    model, state = accelerated()
    x = torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        results = [model(x, hidden=True).hidden for _ in range(2)]
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)
    assert model(x, hidden=True).hidden.dtype == torch.float32 and counts(state) == (1, 2)


def test_odd_calls_run_and_fail_as_they_did():
    model, state = accelerated()
    assert model(torch.ones(3, 4), hidden=object()).hidden is not None and "given a object" in str(state)
    assert model(torch.ones(0, 4)).logits.shape == (0, 2)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(3, 5))
        with pytest.raises(TypeError, match="unexpected keyword"):
            model(y=torch.ones(3, 4))
    check(model)
    assert state.parts[0].compiled_calls == 1


def test_copies_are_independent_and_pickles_are_plain(compiles):
    model, state = accelerated()
    twin = copy.deepcopy(model)
    check(twin)
    assert counts(state) == (1, 0) and len(compiles) == 1
    twin.last.weight.mul_(2)
    check(twin)
    check(model)
    assert counts(state) == (3, 0)
    torch.save(model, file := io.BytesIO())
    assert b"stretto" not in pickle.dumps(model)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.last.weight.mul_(3)
    check(loaded)
    state.restore()
    assert "forward" not in vars(twin)


def test_a_wrapper_around_the_accelerated_method_runs_once():
    model, state = accelerated()
    inner, x = model.forward, torch.randn(3, 4)
    model.forward = lambda x: inner(x * 2)
    torch.testing.assert_close(model(x).logits, by_hand(model, x * 2), **CLOSE)
    assert counts(state) == (1, 0)


def test_a_second_accelerate_replaces_the_first():
    model, first = accelerated()
    model, second = accelerated(model, batches=(2,))
    check(model, 2)
    assert (counts(first), counts(second)) == ((0, 0), (1, 0))
    second.restore()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_see_the_original_code():
    model, state = accelerated(nn.Sequential(nn.Linear(4, 2), nn.Tanh()).eval())
    x, other = torch.ones(3, 4), torch.randn(3, 4)
    expected = (other @ model[0].weight.T + model[0].bias).tanh()
    for traced in (
        torch.export.export(model, (x,)).module(),
        torch.jit.trace(model, x, check_trace=False),
        torch.fx.symbolic_trace(model),
        torch.compile(model, backend="eager", fullgraph=True),
        torch.vmap(model),
        stretto.compile(model, (x,)),
    ):
        torch.testing.assert_close(traced(other), expected, **CLOSE)
    assert state.parts[0].compiled_calls == 0


def test_threads_call_while_it_learns_compiles_and_widens():
    model = stretto.accelerate(Net())
    start = threading.Barrier(4)

    def serve(number):
        start.wait()
        with torch.no_grad():
            for step in range(24):
                check(model, 2 + number + 20 * (step > 12))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    state = stretto.acceleration(model)
    assert sum(counts(state)) == 96 and state.compiled_calls > 60 and compiled_parts(state) == {"Net"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it relies on the evaluator being slower than PyTorch")
def test_a_part_that_is_no_faster_is_left_alone(monkeypatch, compiles):
    monkeypatch.setattr(building, "compares_speed", lambda: True)
    monkeypatch.setattr(building, "LEAST_SECONDS", 0)
    with pytest.warns(stretto.StrettoWarning, match="no faster compiled"):
        model, state = accelerated()
    check(model)
    assert counts(state) == (0, 1) and len(compiles) == 1


@pytest.mark.gpu
def test_on_a_gpu_only_what_gains_is_compiled():
    deep = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(64, 64), nn.GELU())))
    pipe = SimpleNamespace(deep=deep.cuda().eval(), tiny=nn.Linear(64, 2).cuda().eval())
    x = torch.randn(8, 64, device="cuda")
    expected = pipe.tiny(pipe.deep(x))
    stretto.accelerate(pipe, lambda: pipe.tiny(pipe.deep(x)))
    torch.testing.assert_close(pipe.tiny(pipe.deep(x)), expected, **CLOSE)
    assert compiled_parts(stretto.acceleration(pipe)) == {"deep"}


def test_selections_are_by_the_names_of_the_whole_application():
    pipe = SimpleNamespace(a=Net(), b=Net())
    options = {"in_pytorch": ["b", "aten.softmax", pipe.a.last]}
    stretto.accelerate(pipe, lambda: [net(torch.ones(3, 4)) for net in (pipe.a, pipe.b)], **options)
    check(pipe.a), check(pipe.b)
    state = stretto.acceleration(pipe)
    assert compiled_parts(state) == {"a"} and "`in_pytorch` names it" in str(state)
    (build,) = state.shared.live
    assert [fallback.op for fallback in build.compiled.report.fallbacks] == ["aten.linear.default"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": torch.ones(3, 4)}, "function with no arguments"),
        ({"sample": lambda x: x}, "function with no arguments"),
        ({"precision": "fp12"}, "`precision` is 'fp12'"),
        ({"precision": "int8"}, "calibration"),
        ({"presicion": "fp16"}, "no option `presicion`"),
        ({"shapes": {"x": "8..1,4"}}, "minimum above its maximum"),
        ({"in_fp32": "frist"}, "no op or submodule"),
        ({"saved": "nowhere.stretto"}, "No such file"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, message):
    with pytest.raises(stretto.StrettoError, match=message):
        stretto.accelerate(model := Net(), **options)
    assert "forward" not in vars(model)


def test_a_thing_with_no_model_and_a_sample_that_fails():
    with pytest.raises(stretto.StrettoError, match="holds none"):
        stretto.accelerate("model.pt")
    model = Net()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        stretto.accelerate(model, lambda: model(torch.ones(5)))
    assert "forward" not in vars(model)


@pytest.mark.slow
def test_generate_gives_the_same_tokens():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, initializer_range=1.0)
    model = transformers.GPT2LMHeadModel(config).eval()

    def generate(length, **options):
        ids = torch.arange(1, length + 1)[None]
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, pad_token_id=0, **options)

    expected = generate(4), generate(4, num_beams=2)
    stretto.accelerate(model, lambda: [generate(3), generate(6)])
    assert torch.equal(generate(4), expected[0]) and counts(stretto.acceleration(model)) == (4, 0)
    assert torch.equal(generate(4, num_beams=2), expected[1])
