"""The zoo's architectures, shrunk, through the zoo's own checks."""

from functools import partial

import pytest
import torch
import transformers as hf
from torchvision.models import convnext, efficientnet, swin_transformer

import stretto
from benchmarks import zoo

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BOTH_HALVES = {"d_model": 16} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def llama():
    config = hf.LlamaConfig(**ENCODER, **TOKENS, num_key_value_heads=1, initializer_range=0.3)
    return hf.LlamaForCausalLM(config)


def detr():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, num_queries=5, **BOTH_HALVES))


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**BOTH_HALVES, **TOKENS, **sizes))


def wav2vec2():
    front = {"conv_dim": (8, 8), "conv_stride": (20, 4), "conv_kernel": (30, 3), "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**ENCODER, **front, num_conv_pos_embeddings=8))


def t5():
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )


small_images = partial(zoo.images, size=28)
SHRUNK = {
    "efficientnet": (
        small_images,
        lambda: zoo.lively(efficientnet.EfficientNet([efficientnet.MBConvConfig(2, 3, 1, 8, 8, 2)], 0.2)),
    ),
    "convnext": (small_images, lambda: zoo.lively(convnext.ConvNeXt([convnext.CNBlockConfig(8, None, 2)]))),
    "swin": (small_images, lambda: swin_transformer.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4])),
    "dinov2": (small_images, lambda: hf.Dinov2Model(hf.Dinov2Config(**ENCODER, image_size=70, patch_size=14))),
    "detr": (partial(zoo.detr, size=32), detr),
    "t5": (zoo.t5, t5),
    "whisper": (zoo.whisper, whisper),
    "wav2vec2": (zoo.wav2vec2, wav2vec2),
    "llama": (zoo.llama, llama),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_one_engine_that_matches(name):
    test, make = SHRUNK[name]
    with torch.no_grad():
        for row in test(name, make().eval().to(zoo.DEVICE)):
            assert (row.engines, row.problems) == (1, [])


@torch.no_grad()
def test_a_cache_given_as_an_argument_grows_as_in_eager():
    model = llama().eval().to(zoo.DEVICE)
    ids = torch.randint(50, (1, 5), device=zoo.DEVICE)
    ours, theirs = hf.DynamicCache(), hf.DynamicCache()
    fast = stretto.compile(model, (ids,), {"past_key_values": hf.DynamicCache()}, fallback=False)
    row = zoo.Row("llama")
    row.compare((fast(ids, past_key_values=ours), ours), (model(ids, past_key_values=theirs), theirs))
    assert (ours.get_seq_length(), row.problems) == (5, [])


@torch.no_grad()
def test_a_static_cache_is_written_in_place():
    model = llama().eval().to(zoo.DEVICE)
    prompt, *steps = torch.randint(50, (1, 7), device=zoo.DEVICE).split([4, 1, 1, 1], 1)
    ours, theirs = (model(prompt, past_key_values=hf.StaticCache(model.config, 12)).past_key_values for _ in range(2))
    fast = stretto.compile(model, steps[:1], {"past_key_values": ours}, fallback=False)
    row = zoo.Row("llama")
    for ids in steps:
        row.compare((fast(ids, past_key_values=ours), ours), (model(ids, past_key_values=theirs), theirs))
    assert (ours.get_seq_length(), row.problems) == (7, [])
