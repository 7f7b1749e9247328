"""Small transformers of many forms, each with two blocks."""

import torch
import transformers
from torch import nn

WORDS = 96
SIZES = {
    "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128, "vocab_size": WORDS,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False,
}  # fmt: skip
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT = {
    "bert": {},
    "distilbert": {"hidden_dim": 128},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "olmo2": {},
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 1},
    "mistral": GROUPED | {"sliding_window": 5},
    "gpt_neox": {"rotary_pct": 0.25},
    "gptj": {"rotary_dim": 16},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "bloom": {},
    "mpnet": {},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_kv": 32, "d_ff": 128},
    "roberta": {"hidden_size": 80, "intermediate_size": 112},  # Heads of 40, and no size that a tile divides.
}
EAGER_ATTENTION = ["gemma2", "gptj", "bloom", "mpnet"]


class Text(nn.Module):
    """`head` takes the last hidden state and the mask."""

    def __init__(self, kind, head=None, **sizes):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **SIZES | TEXT[kind] | sizes)
        config._attn_implementation = "eager" if kind in EAGER_ATTENTION else None
        self.model = transformers.T5EncoderModel(config) if kind == "t5" else transformers.AutoModel.from_config(config)
        self.head = head or (lambda hidden, mask: hidden)
        for parameter in self.parameters():  # So that no bias is zero, no scale one, and attention far from uniform.
            parameter.data += torch.randn(parameter.shape) * (0.1 if parameter.ndim == 1 else 0.08)
        self.eval().half()

    def forward(self, ids, mask):
        return self.head(self.model(input_ids=ids, attention_mask=mask).last_hidden_state, mask)


def masked_mean(hidden, mask):
    weights = mask.unsqueeze(-1).expand(hidden.size()).to(hidden.dtype)
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


def first_token(hidden, mask):
    return hidden[:, 0].tanh()


def texts(*rows):
    """Ids, and a mask that is drawn as in "11100"."""
    mask = torch.tensor([[int(mark) for mark in row] for row in rows])
    return torch.randint(3, WORDS, mask.shape), mask


def of_lengths(*lengths):
    return texts(*("1" * length + "0" * (max(lengths) - length) for length in lengths))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        vision = {"image_size": 16, "patch_size": 4} | SIZES
        config = transformers.CLIPConfig(text_config=SIZES, vision_config=vision, projection_dim=32)
        self.model = transformers.CLIPModel(config).eval().half()

    def forward(self, ids, mask, pixels):
        found = self.model(ids, pixels, mask)
        return found.text_embeds, found.image_embeds


class Block(nn.Module):
    """As people write one by hand. With `mixes`, a convolution along the tokens follows attention."""

    def __init__(self, mixes=False):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)
        self.mix = nn.Conv1d(64, 64, 3, padding=1) if mixes else None

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.out(((q @ k.mT * 0.2).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mix(x.mT).mT if self.mix else x
