"""Whole architectures. CI runs them shrunk; `-m slow` runs them at full size, and pretrained."""

import pytest
import timm
import torch
import transformers

import stretto
from benchmarks.models import with_statistics
from benchmarks.timing import relative_error
from tests.harness import DEVICE, GPU

# Relative to eager in float32. A GPU multiplies float32 with 10-bit operands.
ERROR = {None: 5e-3 if GPU else 1e-4, "fp16": 1e-2, "bf16": 8e-2}
SIZES = [
    ("shrunk", None),
    ("shrunk", "fp16"),
    pytest.param("shrunk", "bf16", marks=pytest.mark.slow),
    *(pytest.param(size, p, marks=pytest.mark.slow) for size in ("random", "pretrained") for p in (None, "fp16")),
]
every_size = pytest.mark.parametrize(("size", "precision"), SIZES)


def compare(model, calls, shapes, precision):
    fast = stretto.compile(model.eval(), kwargs=calls[0], shapes=shapes, precision=precision, fallback=False)
    assert len(fast.report.engines) == 1
    model.to(DEVICE)
    for call in calls:
        on_device = {name: x.to(DEVICE) for name, x in call.items()}
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = model(**on_device)
        for _ in range(3 if GPU else 1):  # Launched, captured and replayed.
            actual = fast(**on_device)
            assert type(actual) is type(expected)
            pairs = [(actual, expected)] if torch.is_tensor(expected) else [(actual[k], expected[k]) for k in expected]
            for got, want in pairs:
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                assert relative_error(got, want) < ERROR[precision]


def transformer(cls, name, size, shrunk, **settings):
    if size == "pretrained":
        return cls.from_pretrained(name, **settings)
    return cls(cls.config_class(**(shrunk if size == "shrunk" else {}), **settings))


def text(batch, length):
    mask = torch.arange(length) < torch.randint(length // 2 + 1, length + 1, (batch, 1))
    mask[1:2], mask[2:3] = mask[1:2].flip(1), torch.rand(length) > 0.3  # Padding on the left, and holes.
    return {"input_ids": torch.randint(1000, 2000, (batch, length)), "attention_mask": mask.long()}


SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}


@every_size
def test_resnet(size, precision):
    model = timm.create_model("resnet18" if size == "shrunk" else "resnet50.a1_in1k", pretrained=size == "pretrained")
    model = model if size == "pretrained" else with_statistics(model)
    calls = [{"x": torch.randn(b, 3, h, w)} for b, h, w in [(1, 224, 224), (1, 32, 32), (4, 320, 320), (3, 97, 250)]]
    compare(model, calls, {"x": "1..4,3,32..320,32..320"}, precision)


@every_size
def test_vit(size, precision):
    head = {"num_labels": 1000}  # The default two logits may both lie near zero, where a relative error is noise.
    model = transformer(transformers.ViTForImageClassification, "google/vit-base-patch16-224", size, SMALL, **head)
    calls = [{"pixel_values": torch.randn(b, 3, 224, 224)} for b in (1, 8)]
    compare(model, calls, {"pixel_values": "1..8,3,224,224"}, precision)


@pytest.mark.oldest
@every_size
def test_bert(size, precision):
    model = transformer(transformers.BertModel, "google-bert/bert-base-uncased", size, SMALL)
    calls = [text(1, 64), text(1, 1), text(4, 512), text(3, 77)]
    compare(model, calls, {"input_ids": "batch=1..4,length=1..512", "attention_mask": "batch,length"}, precision)


@every_size
def test_gpt2(size, precision):
    shrunk = {"n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 2000}
    model = transformer(transformers.GPT2LMHeadModel, "openai-community/gpt2", size, shrunk, use_cache=False)
    calls = [text(1, 64), text(1, 1), text(3, 1024), text(3, 77)]
    compare(model, calls, {"input_ids": "batch=1..3,length=1..1024", "attention_mask": "batch,length"}, precision)
