"""In float32, pretrained models give the tokens that they give without Stretto."""

import copy

import numpy as np
import pytest
import torch
import transformers as T

import stretto
from benchmarks.generate import quantize
from tests.generation.models import decoder_of
from tests.harness import DEVICE

pytestmark = pytest.mark.slow
TEXTS = ["Translate to German: The weather is fine today.", "The capital of France is", "Once"]


def both(auto, name):
    plain = auto.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    return stretto.accelerate(copy.deepcopy(plain)), plain


def assert_equal(fast, plain, **arguments):
    before = decoder_of(fast).compiled_calls
    assert torch.equal(fast.generate(**arguments), plain.generate(**arguments))
    assert decoder_of(fast).compiled_calls > before and not decoder_of(fast).reason


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_text(name):
    fast, plain = both(T.AutoModelForSeq2SeqLM if "t5" in name else T.AutoModelForCausalLM, name)
    tokenizer = T.AutoTokenizer.from_pretrained(name, padding_side="right" if "t5" in name else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for texts in (TEXTS[:1], TEXTS):
        for beams in (1, 3):
            given = tokenizer(texts, return_tensors="pt", padding=True).to(DEVICE)
            assert_equal(fast, plain, **given, max_new_tokens=32, num_beams=beams, do_sample=False)


def test_the_trial_allows_for_a_token_that_magnifies_rounding():
    """At one of the trial's tokens, this model's own cache is 41% off its float32 twin's."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    quantize(model := T.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16).to(DEVICE), 8)
    stretto.accelerate(model).generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=1)
    assert (decoder_of(model).compiled_calls, decoder_of(model).reason) == (1, "")


def sound(seconds, pitch):
    time = np.arange(16000 * seconds) / 16000
    return np.sin(2 * np.pi * pitch * time * (1 + np.sin(time) / 9)) * np.sin(5 * time).clip(0) / 3


def test_whisper():
    fast, plain = both(T.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    extract = T.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    how = {"sampling_rate": 16000, "return_tensors": "pt", "return_attention_mask": True}
    for sounds in ([sound(4, 220)], [sound(9, 150), sound(3, 440)]):
        given = extract(sounds, **how).to(DEVICE)
        for settings in ({}, {"num_beams": 3}, {"return_timestamps": True, "language": "en"}):
            assert_equal(fast, plain, **given, **settings, max_new_tokens=24)
    long = extract([sound(70, 180), sound(40, 300)], **how, truncation=False, padding="longest").to(DEVICE)
    settings = {"return_timestamps": True, "language": "en", "condition_on_prev_tokens": True, "max_new_tokens": 24}
    assert_equal(fast, plain, **long, **settings)
