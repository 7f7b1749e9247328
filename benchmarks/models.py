"""The benchmark's models, with seeded random weights and inputs."""

import types

import torch

from benchmarks.timing import DEVICE


class Encoder(torch.nn.Module):
    """A transformers model from token ids and a padding mask to its last hidden state."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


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


def tokens(batch, length, device):
    lengths = torch.randint(length // 2, length, (batch, 1))
    return torch.randint(0, 30000, (batch, length)).to(device), (torch.arange(length) < lengths).long().to(device)


def resnet50(batch, device):
    import torchvision

    return with_statistics(torchvision.models.resnet50().to(device)), images(batch, device)


def mobilenet_v3(batch, device):
    import torchvision

    return with_statistics(torchvision.models.mobilenet_v3_large().to(device)), images(batch, device)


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
    """480 million parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes))


def llama_prefill(batch, device):
    return Encoder(llama().model).to(device), tokens(batch, 512, device)


def llama_decode(batch, device):
    token, position = torch.randint(32000, (batch, 1)), torch.tensor([200])
    return Decoder(llama(), batch, 256).to(device), (token.to(device), position.to(device))


STATIC = ["resnet50", "mobilenet_v3", "vit", "bert", "gpt2"]
MODELS = {make.__name__: make for make in (resnet50, mobilenet_v3, vit, bert, gpt2, llama_prefill, llama_decode)}


def make(name, batch, dtype=torch.float16, device=DEVICE):
    """A model and its inputs. Every dtype gets the same numbers: those that fp16 can hold."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name](batch, device)
    return model.eval().half().to(dtype), tuple(x.half().to(dtype) if x.is_floating_point() else x for x in inputs)
