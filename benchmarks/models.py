"""The benchmark's models, with seeded random weights and inputs."""

import types
from functools import partial

import torch

from benchmarks.timing import DEVICE


class Encoder(torch.nn.Module):
    """A transformers model from token ids and a padding mask to its last hidden state."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class Tower(torch.nn.Module):
    """A transformers model from pixels or a spectrogram to its last hidden state."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features):
        return self.model(features).last_hidden_state


class Decoder(torch.nn.Module):
    """One step of a language model, from a token and its position to logits. It updates its cache in place."""

    def __init__(self, model, batch, length):
        super().__init__()
        self.model, config = model, model.config
        shape = (batch, config.num_key_value_heads, length, config.head_dim)
        self.cache = torch.nn.ModuleList(torch.nn.Module() for _ in range(config.num_hidden_layers))
        for layer in self.cache:
            layer.register_buffer("keys", torch.randn(shape))
            layer.register_buffer("values", torch.randn(shape))

    def forward(self, token, position):
        def update(keys, values, index, *_):
            layer = self.cache[index]
            return layer.keys.index_copy_(2, position, keys), layer.values.index_copy_(2, position, values)

        seen = torch.arange(self.cache[0].keys.shape[2], device=token.device) <= position
        cache = types.SimpleNamespace(update=update)
        return self.model(token, seen[None, None, None], position[None], cache).logits


def with_statistics(model):
    """Batch norms that have seen data. With their initial statistics, fp16 underflows to zero."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(images(8, next(model.parameters()).device)[0])
    return model


def images(batch, device):
    return (torch.randn(batch, 3, 224, 224).to(device),)


def tokens(batch, length, device, shortest=None):
    lengths = torch.randint(shortest or length // 2, length, (batch, 1))
    return torch.randint(0, 30000, (batch, length)).to(device), (torch.arange(length) < lengths).long().to(device)


def classifier(name, batch, device, **options):
    import torchvision

    return with_statistics(torchvision.models.get_model(name, **options).to(device)), images(batch, device)


def vit(batch, device):
    import timm

    return timm.create_model("vit_base_patch16_224").to(device), images(batch, device)


def bert(batch, device):
    from transformers import BertConfig, BertModel

    return Encoder(BertModel(BertConfig())).to(device), tokens(batch, 128, device)


def gpt2(batch, device):
    from transformers import GPT2Config, GPT2Model

    return Encoder(GPT2Model(GPT2Config(use_cache=False))).to(device), tokens(batch, 512, device)


def llama():
    """TinyLlama's widths, and 8 of its 22 layers: 480 million parameters with the head."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes))


def llama_prefill(batch, device):
    return Encoder(llama().model).to(device), tokens(batch, 512, device)


def llama_decode(batch, device):
    token, position = torch.randint(32000, (batch, 1)), torch.tensor([200])
    return Decoder(llama(), batch, 256).to(device), (token.to(device), position.to(device))


def mixtral(batch, device):
    """Mixtral's form with the widths of Granite 3.0 1B-A400M, and 8 of its 24 layers. A token takes 8 of 32 experts."""
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = MixtralConfig(num_hidden_layers=8, num_local_experts=32, num_experts_per_tok=8, use_cache=False, **sizes)
    return Encoder(MixtralModel(config)).to(device), tokens(batch, 512, device)


def t5(batch, device):
    """T5-base's encoder, whose attention adds a bias computed from positions."""
    from transformers import T5Config, T5EncoderModel

    config = T5Config(d_model=768, d_ff=3072, num_heads=12, num_layers=12)
    return Encoder(T5EncoderModel(config)).to(device), tokens(batch, 512, device)


def modernbert(batch, device):
    """ModernBERT-base, in which two layers of three see 64 tokens to each side.

    The padding is no longer than that. Attention over padding alone has no agreed value, so peers would count as wrong.
    """
    from transformers import ModernBertConfig, ModernBertModel

    return Encoder(ModernBertModel(ModernBertConfig())).to(device), tokens(batch, 512, device, shortest=512 - 64)


def whisper(batch, device):
    """Whisper-small's encoder, on 30 seconds: two convolutions, and then attention over 1,500 positions."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(d_model=768, encoder_ffn_dim=3072, encoder_attention_heads=12, encoder_layers=12)
    return Tower(WhisperEncoder(config)).to(device), (torch.randn(batch, 80, 3000).to(device),)


def dinov2(batch, device):
    """DINOv2-base, which has 257 tokens and scales each branch before the residual."""
    from transformers import Dinov2Config, Dinov2Model

    return Tower(Dinov2Model(Dinov2Config(image_size=224, patch_size=14))).to(device), images(batch, device)


OTHER_CONVOLUTIONAL = ["vgg16", "googlenet", "densenet121", "regnet_y_1_6gf", "mobilenet_v2", "efficientnet_v2_s"]
CONVOLUTIONAL = {name: partial(classifier, name) for name in ("resnet50", *OTHER_CONVOLUTIONAL)} | {
    "mobilenet_v3": partial(classifier, "mobilenet_v3_large"),
    "googlenet": partial(classifier, "googlenet", aux_logits=False, init_weights=False),
}
WITH_EXPERTS = ["mixtral"]
STATIC = ["resnet50", "mobilenet_v3", "vit", "bert", "gpt2"]
OTHERS = ["llama_prefill", "mixtral", "t5", "modernbert", "whisper", "dinov2"]
MODELS = CONVOLUTIONAL | {
    make.__name__: make
    for make in (vit, bert, gpt2, llama_prefill, mixtral, t5, modernbert, whisper, dinov2, llama_decode)
}


def make(name, batch, dtype=torch.float16, device=DEVICE):
    """A model and its inputs. Every dtype gets the same numbers: those that fp16 can hold."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name](batch, device)
    return model.eval().half().to(dtype), tuple(x.half().to(dtype) if x.is_floating_point() else x for x in inputs)
