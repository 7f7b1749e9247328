import copy
import warnings

import pytest
import torch
from torch import nn

from stretto import StrettoError, StrettoWarning
from stretto.integrations.dynamo import dispatch
from tests.harness import DEVICE, TF32, assert_same

pytestmark = pytest.mark.filterwarnings("error:.*stays? in PyTorch")


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """Each program that is compiled during the test."""
    torch.compiler.reset()
    made, compile_range = [], dispatch.compile_range

    def counted(*args):
        made.append((result := compile_range(*args))[0])
        return result

    monkeypatch.setattr(dispatch, "compile_range", counted)
    with torch.no_grad():
        yield made


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def agree(fast, model, *args, float32=TF32):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    assert_same(fast(*ours), model(*theirs), float32)
    assert_same(ours, theirs, float32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Linear(4, 2)
        self.to(DEVICE).eval()

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3))).softmax(-1)


def test_sizes_become_dynamic_and_ranges_grow(builds):
    model = Net().head
    fast = torch.compile(model, backend="stretto")
    for batch, count in [(2, 1), (3, 2), (16, 2), (17, 3), (32, 3), (5, 3), (1, 4)]:
        agree(fast, model, randn(batch, 4))
        assert len(builds) == count
    assert [len(program.signature.inputs) for program in builds] == [1] * 4, "weights are constants"


def test_a_declared_maximum_is_built_at_once(builds):
    fast, x = torch.compile(torch.sin, backend="stretto"), randn(3, 2)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=500)
    assert_same(fast(x), x.sin())
    agree(fast, torch.sin, randn(500, 2))
    assert len(builds) == 1


def test_dynamic_true_with_module_floats():
    model = Net()
    fast = torch.compile(model, backend="stretto", dynamic=True)
    for shape in [(2, 3, 8, 9), (4, 3, 12, 7)]:
        agree(fast, model, randn(*shape))


def test_int_and_float_arguments(builds):
    def model(x, count, scale):
        return x.reshape(2, -1) * scale + count, x.shape[0] + count

    fast = torch.compile(model, backend="stretto", dynamic=True)
    for size, count, scale in [(6, 3, 0.5), (10, 7, 0.5), (10, 100, 0.5), (8, -4, 0.5), (8, 0, 0.5), (6, 3, 2.5)]:
        agree(fast, model, randn(size), count, scale)


def test_graph_breaks_keep_views_and_writes(builds):
    def model(x):
        row, doubled = x[1], x * 2
        column = doubled.t()[0]
        torch._dynamo.graph_break()
        row.add_(1)
        torch._dynamo.graph_break()
        column.mul_(3)
        torch._dynamo.graph_break()
        return doubled + x if x.sum() > 0 else doubled - x

    fast = torch.compile(model, backend="stretto")
    for x in (randn(3, 4) + 5, randn(5, 4) - 5):
        agree(fast, model, x)
    assert len(builds) > 3


def test_weights_that_change(builds):
    model, x = Net(), randn(2, 3, 8, 8)
    fast = torch.compile(model, backend="stretto")
    changes = [
        (lambda: None, 1),
        (lambda: model.load_state_dict(Net().state_dict()), 2),
        (lambda: model.head.weight.data.neg_(), 3),  # No version counter sees this.
        (lambda: model.head.weight.mul_(3), 3),
        (lambda: setattr(model.head, "weight", nn.Parameter(randn(2, 4))), 3),
        (lambda: model.body[1].running_var.data.mul_(9), 4),
    ]
    for change, count in changes:
        change()
        agree(fast, model, x)
        assert len(builds) == count


def test_buffers_that_the_model_updates():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, device=DEVICE))

        def forward(self, x):
            self.total += x
            return self.total * 2

    model, twin = Counter(), Counter()
    fast = torch.compile(model, backend="stretto")
    for _ in range(3):
        agree(fast, twin, randn(3))
        assert_same(model.total, twin.total)


def test_options_pass_through_and_fallbacks_warn(builds):
    model = Net()
    options = {"precision": "fp16", "in_pytorch": ["head", "aten.not_in_this_graph"], "cache": False}
    with pytest.warns(StrettoWarning, match=r"stay in PyTorch:\n  aten.linear.*test_backend.py.*self.head"):
        agree(torch.compile(model, backend="stretto", options=options), model, randn(2, 3, 8, 8), float32=1e-2)
    assert builds[0].report.precision == "fp16"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"precison": "fp16"}}, "`options` has .'precison'"),
        ({"options": {"precision": "fp61"}}, "`precision` is 'fp61'"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
        ({"options": {"fallback": False, "in_pytorch": "aten.sin"}}, "aten.sin"),
    ],
)
def test_mistakes_raise_stretto_errors(settings, message):
    with pytest.raises(StrettoError, match=message):
        torch.compile(lambda x: x.sin(), backend="stretto", **settings)(randn(2))


def test_gradients_stay_in_pytorch_with_one_warning(builds):
    model = Net()
    fast = torch.compile(model, backend="stretto")
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            fast(randn(2, 3, 8, 8))[0, 0].backward()
    assert sum("needs gradients" in str(warning.message) for warning in caught) == 1
    assert model.head.weight.grad.abs().sum() > 0 and not builds
    agree(fast, model, randn(2, 3, 8, 8))
    assert len(builds) == 1


def test_inputs_that_share_memory_and_are_written():
    def model(a, b):
        a.add_(1)
        return a + b

    x = torch.zeros(4, device=DEVICE)
    with pytest.warns(StrettoWarning, match="shares memory"):
        assert torch.compile(model, backend="stretto")(x[:3], x[1:]).tolist() == [2, 2, 1]


def test_autocast_and_inference_mode():
    model = Net()
    fast = torch.compile(model, backend="stretto")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        agree(fast, model, randn(2, 3, 8, 8), float32=3e-2)
    with torch.inference_mode():
        agree(fast, model, randn(2, 3, 8, 8))


def test_transformer_layers_that_pick_fused_kernels():
    first = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(DEVICE).eval()
    second = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True).to(DEVICE).eval()

    def model(x, padding, causal):
        attended = first.self_attn(x, x, x, key_padding_mask=padding)
        return first(x), first(x, src_key_padding_mask=padding), second(x, causal, padding), attended

    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    causal = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1)
    agree(torch.compile(model, backend="stretto"), model, randn(2, 5, 8), padding, causal)


@pytest.mark.slow
def test_bert(builds):
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    model = BertModel(config).to(DEVICE).eval()
    fast = torch.compile(model, backend="stretto")
    for shape in [(2, 8), (3, 12), (4, 15), (2, 100)]:
        ids = torch.randint(1000, shape, device=DEVICE)
        assert_same(fast(ids).last_hidden_state, model(ids).last_hidden_state, max(TF32, 1e-4))
    assert 2 <= len(builds) <= 3
