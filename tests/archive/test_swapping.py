import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import stretto
from stretto import StrettoError
from stretto.compiled import runner_of
from tests.archive.editing import edited
from tests.archive.models import Everything, call, flat
from tests.harness import DEVICE, TF32, assert_same


class Tied(nn.Module):
    """Weights that are tied, folded, left to PyTorch and unused, and tensors that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.unused = nn.Embedding(6, 4), nn.Linear(4, 6), nn.Linear(1, 1)
        self.head.weight = self.embed.weight
        self.embed.weight.data /= 4  # Large terms that cancel would magnify TF32's rounding.
        self.conv, self.norm, self.gate = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.PReLU(4)
        self.norm.running_mean.normal_()
        self.gate.weight.data.normal_()
        self.register_buffer("offset", torch.arange(4.0) / 4, persistent=False)
        self.scale = torch.full((4,), 0.5)
        self.eval()

    def forward(self, ids):
        x = (self.embed(ids) + self.offset) * self.scale
        return self.head(self.gate(self.norm(self.conv(x.mT))).mT)


IDS = torch.tensor([[0, 5, 2], [1, 3, 4]])


def compiled(model):
    return stretto.compile(model, IDS, shapes=["1..4,3"], in_pytorch="gate")


def assert_like(fast, model):
    for ids in (IDS, IDS[:1]):
        assert_same(fast(ids), model(ids).detach(), TF32)


@pytest.fixture(scope="module")
def original():
    return compiled(model := Tied()), model


@pytest.fixture
def fast(original, monkeypatch):
    monkeypatch.delattr(torch.export, "export")
    return copy.deepcopy(original[0])


@pytest.mark.oldest
def test_every_form_of_weights(fast, original, tmp_path):
    assert_like(fast, original[1])
    models = [Tied() for _ in range(4)]
    safetensors.torch.save_model(models[2], tmp_path / "tuned.safetensors")  # Keeps one name of a tied weight.
    torch.save(models[3].state_dict(), tmp_path / "tuned.pt")
    arrays = {name: x.double().numpy() if x.ndim else x.numpy() for name, x in models[1].state_dict().items()}
    del arrays["embed.weight"], arrays["unused.bias"]
    forms = [models[0], arrays, tmp_path / "tuned.safetensors", str(tmp_path / "tuned.pt")]
    for model, weights in zip(models, forms, strict=True):
        fast.swap_weights(weights)
        assert_like(fast, model)
    assert_like(*original)


def test_wrong_weights_are_refused_and_change_nothing(fast, original, tmp_path):
    state = Tied().state_dict()
    for weights, problem in [
        ({"head.bias": state["head.bias"]}, "lack"),
        (state | {"head.lora_A": torch.ones(1)}, "no weights called 'head.lora_A'"),
        (state | {"head.weight": torch.ones(6, 4)}, "one tensor"),
        (state | {"head.bias": torch.ones(7)}, r"'head.bias' is torch.float32\[7\]"),
        (state | {"head.bias": torch.ones(6, dtype=torch.int8)}, "int8"),
        (state | {"head.bias": torch.ones(6, device="meta")}, "without data"),
        (tmp_path / "absent.safetensors", "does not load"),
        ([1], "list"),
    ]:
        with pytest.raises(StrettoError, match=problem):
            fast.swap_weights(weights)
    with pytest.raises(StrettoError, match="swap_weights"):
        fast.load_state_dict(state, strict=False)
    nn.Sequential(fast, nn.Linear(1, 1)).load_state_dict({"1.weight": torch.ones(1, 1), "1.bias": torch.ones(1)})
    assert_like(fast, original[1])


def test_the_model_is_neither_followed_nor_kept_alive():
    model, tuned = Tied(), Tied()
    fast, expected = compiled(model), copy.deepcopy(model)
    for tensor in (*model.parameters(), model.offset, model.scale):
        tensor.data.zero_()
    assert_like(fast, expected)
    fast.swap_weights(tuned.state_dict())
    expected = copy.deepcopy(tuned)
    storages = [weakref.ref(p.data.zero_().untyped_storage()) for m in (model, tuned) for p in m.parameters()]
    assert_like(fast, expected)
    del model, tuned, tensor
    gc.collect()
    assert not any(storage() is not None for storage in storages)


def test_a_loaded_model_takes_new_weights_and_saves_them(fast):
    fast.save(file := io.BytesIO())
    loaded = stretto.load(file)
    loaded.swap_weights(tuned := Tied())
    loaded.save(again := io.BytesIO())
    assert_like(stretto.load(again), tuned)
    from_another_version = stretto.load(io.BytesIO(edited(file.getvalue(), stretto="0.0.1")))
    from_another_version.swap_weights(tuned)
    assert_like(from_another_version, tuned)


def test_calls_during_a_swap_use_the_old_weights_or_the_new_and_afterwards_the_new(fast, original):
    tuned, done, ids = Tied(), threading.Event(), IDS.to(DEVICE)
    old, new = (model(IDS).detach().to(DEVICE) for model in (original[1], tuned))

    def keep_calling():
        while not done.wait(0.005):
            result = fast(ids)
            assert_same(result, min(old, new, key=lambda x: (result - x).abs().max()), TF32)
        assert_same([fast(ids) for _ in range(20)], [new] * 20, TF32)

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            fast.swap_weights(tuned)
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_listed_sizes_and_options_survive_saving_and_swapping():
    options = {"shapes": ["n=1..4,3"], "specialize": [{"n": 1}], "cuda_graphs": False}
    stretto.compile(Tied(), IDS, **options).save(file := io.BytesIO())
    fast = stretto.load(file)
    fast.swap_weights(tuned := Tied())
    assert len(fast.report.engines) == 2 and not runner_of(fast).cuda_graphs
    assert_like(fast, tuned)


class Roundabout(nn.Module):
    """Reaches its weights by other routes than their own names."""

    def __init__(self, route):
        super().__init__()
        self.rnn, self.linear = nn.GRU(3, 3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        self.weight = nn.Parameter(torch.randn(3, 3) / 2)
        self.held = [route(self.weight)]
        self.eval()

    def forward(self, x):
        return self.linear(self.rnn(x)[0]) @ self.held[0]


@pytest.mark.parametrize("form", ["module", "exported"])
def test_weights_that_are_reached_by_another_route_are_swapped_too(form):
    model, tuned, x = Roundabout(torch.detach), Roundabout(torch.detach), torch.randn(2, 3)
    fast = stretto.compile(model if form == "module" else torch.export.export(model, (x,)), x)
    fast.swap_weights(tuned.state_dict())
    assert_same(fast(x), tuned(x).detach(), TF32)


def test_a_kept_view_of_a_weight_is_refused():
    model = Roundabout(lambda weight: weight.detach().T)
    with pytest.raises(StrettoError, match="view of 'weight'"):
        stretto.compile(model, torch.randn(2, 3)).swap_weights(model)


def test_a_buffer_that_calls_update_goes_on_unless_it_is_given(saved):
    fast, model, arguments = stretto.load(saved), Everything(), call(2)
    assert_same(flat(fast(*arguments)), flat(model(*arguments)))
    model.linear.bias.data += 1
    fast.swap_weights({name: x for name, x in model.state_dict().items() if name != "calls"})
    assert_same(flat(fast(*arguments)), flat(model(*arguments)))
    model.calls.fill_(10)
    fast.swap_weights(model)
    assert_same(flat(fast(*arguments)), flat(model(*arguments)))


def test_a_transformer_in_fp16_takes_a_merged_adapter_after_saving():
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    model, ids = transformers.BertForMaskedLM(config).eval(), torch.randint(50, (2, 8))
    stretto.compile(model, ids, precision="fp16").save(file := io.BytesIO())
    fast, before = stretto.load(file), model(ids).logits.detach()
    model.bert.encoder.layer[0].output.dense.weight.data += torch.randn(16, 2) @ torch.randn(2, 32)
    fast.swap_weights(model)
    result, after = fast(input_ids=ids), model(ids)
    assert type(result) is type(after) and (after.logits - before).abs().max() > 0.05
    assert_same(result.logits, after.logits.detach(), 4e-3)
