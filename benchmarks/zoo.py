"""Compiles well-known models to one engine each, with a dynamic batch, and compares them with eager.

    python -m benchmarks.zoo [NAME ...] [--random] [--jobs N]

Prints the table of docs/zoo.md, and exits with 1 unless every row is one engine that matches. Calls are padded
to buckets with NaN and wild indices, on the evaluator too.
"""

import argparse
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch
import torchvision
import transformers
from torch.utils import _pytree as pytree

import stretto
from stretto.runtime import bucketing
from tests.spoiling import left_out, spoiled_padding

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Of the largest element of each output. On a GPU, TensorRT rounds the operands of float32 products to 10 bits.
TOLERANCE = 2e-2 if DEVICE.type == "cuda" else 1e-3
BATCHES = 2, 1, 4
NEW_TOKENS = 16


@dataclass
class Row:
    name: str
    engines: int = 0
    fallbacks: int = 0
    layers: int = 0
    seconds: float = 0.0
    error: float = 0.0
    problems: list[str] = field(default_factory=list)
    unpadded: list[str] = field(default_factory=list)

    def compile(self, model, kwargs, shapes=None, **options):
        start = time.perf_counter()
        fast = stretto.compile(model, (), kwargs, shapes=shapes, cache=False, **options)
        self.seconds, self.engines = time.perf_counter() - start, len(fast.report.engines)
        self.fallbacks, self.layers = len(fast.report.fallbacks), sum(e.layers for e in fast.report.engines)
        self.problems += dict.fromkeys(f"{f.op}: {f.reason}" for f in fast.report.fallbacks)
        if self.engines != 1:
            self.problems.append(f"engines for {[engine.condition for engine in fast.report.engines]}")
        self.problems += left_out(fast)
        self.unpadded = [entry.symbol for entry in fast.report.unpadded]

        def call(*args, **named):
            with spoiled_padding(fast):
                return fast(*args, **named)

        return call

    def compare(self, actual, expected):
        for got, want in zip(*map(tensors_in, (actual, expected)), strict=True):
            error = float((got - want).abs().max() / want.abs().max()) if got.shape == want.shape else float("inf")
            self.error = max(self.error, error)
            if not error <= TOLERANCE:
                self.problems.append(f"an output of shape {list(want.shape)} is off by {error:.1e}")

    def __str__(self):
        cells = self.name, self.engines, self.fallbacks, self.layers, f"{self.seconds:.0f} s", f"{self.error:.1e}"
        return (
            "| "
            + " | ".join(map(str, (*cells, ", ".join(self.unpadded), "; ".join(self.problems) or "matches")))
            + " |"
        )


def tensors_in(result):
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, transformers.Cache):
            yield from (tensor for layer in leaf.layers for tensor in (layer.keys, layer.values))
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def on_device(**inputs):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs)


def tokens(model, batch, length):
    return torch.randint(3, model.config.vocab_size, (batch, length))


def mask(batch, length):
    """The last row of several is padded at its end."""
    visible = torch.ones(batch, length, dtype=torch.int64)
    visible[1:][-1:, length // 2 :] = 0
    return visible


def run(name, model, inputs, shapes):
    """`inputs(batch)` gives keyword arguments. Other dynamic sizes vary with the batch."""
    row = Row(name)
    fast = row.compile(model, on_device(**inputs(BATCHES[0])), shapes)
    for batch in BATCHES:
        call = on_device(**inputs(batch))
        row.compare(fast(**call), model(**call))
    return [row]


def images(name, model, size=224):
    key = "pixel_values" if isinstance(model, transformers.PreTrainedModel) else "x"
    return run(name, model, lambda b: {key: torch.randn(b, 3, size, size)}, {key: f"1..4,3,{size},{size}"})


def detr(name, model, size=320):
    def inputs(batch):
        visible = mask(batch, size)[:, None].expand(batch, size, size)
        return {"pixel_values": torch.randn(batch, 3, size, size), "pixel_mask": visible}

    return run(name, model, inputs, {"pixel_values": f"b=1..4,3,{size},{size}", "pixel_mask": f"b,{size},{size}"})


def t5(name, model):
    def inputs(b):
        source = {"input_ids": tokens(model, b, 9 * b), "attention_mask": mask(b, 9 * b)}
        return {**source, "decoder_input_ids": tokens(model, b, 3 * b), "use_cache": False}

    shapes = {"input_ids": "b=1..4,n=2..128", "attention_mask": "b,n", "decoder_input_ids": "b,2..64"}
    return run(name, model, inputs, shapes)


def whisper(name, model):
    bins, frames = model.config.num_mel_bins, 2 * model.config.max_source_positions

    def inputs(b):
        sound = torch.randn(b, bins, frames)
        return {"input_features": sound, "decoder_input_ids": tokens(model, b, 3 * b), "use_cache": False}

    return run(name, model, inputs, {"input_features": f"b=1..4,{bins},{frames}", "decoder_input_ids": "b,2..64"})


def wav2vec2(name, model):
    return run(name, model, lambda b: {"input_values": torch.randn(b, 8000 + 2001 * b)}, ["1..4,8000..32000"])


def greedy(prefill, decode, prompt, visible, compare=lambda result: None):
    """The next tokens of prompts that are padded at their start."""
    positions = (visible.cumsum(1) - 1).clamp(min=0)
    result = prefill(input_ids=prompt, attention_mask=visible, position_ids=positions, use_cache=True)
    chosen = []
    for _ in range(NEW_TOKENS):
        compare(result)
        chosen.append(result.logits[:, -1:].argmax(-1))
        visible, positions = torch.cat([visible, torch.ones_like(chosen[-1])], 1), positions[:, -1:] + 1
        step = {"input_ids": chosen[-1], "attention_mask": visible, "position_ids": positions}
        result = decode(**step, past_key_values=result.past_key_values, use_cache=True)
    return torch.cat(chosen, 1)


def llama(name, model):
    rows = first, later = Row(f"{name}, prefill"), Row(f"{name}, cached decode")

    def prompt(batch, length):
        return on_device(input_ids=tokens(model, batch, length), attention_mask=mask(batch, length).flip(1))

    def positions(batch, length):
        return torch.arange(length, device=DEVICE).repeat(batch, 1)

    example = {**prompt(2, 8), "position_ids": positions(2, 8), "use_cache": True}
    prefill = first.compile(
        model, example, {"input_ids": "b=1..4,n=2..64", "attention_mask": "b,n", "position_ids": "b,n"}
    )

    cache = model(**example).past_key_values
    example = {**prompt(2, 1), "attention_mask": prompt(2, 9)["attention_mask"], "position_ids": positions(2, 1)}
    batch, past = torch.export.Dim("b", min=1, max=4), torch.export.Dim("past", min=2, max=127)
    held = {0: batch, 2: past}
    shapes = {
        "input_ids": {0: batch},
        "attention_mask": {0: batch, 1: past + 1},
        "position_ids": {0: batch},
        "past_key_values": {"layers": [{"keys": held, "values": held}] * len(cache.layers)},
    }
    decode = later.compile(model, {**example, "past_key_values": cache, "use_cache": True}, dynamic_shapes=shapes)

    for size in BATCHES:
        ids, visible = prompt(size, 5 + 3 * size).values()
        ours, theirs = [], []
        chosen = greedy(prefill, decode, ids, visible, lambda r, seen=ours: seen.append(r.logits[:, -1]))
        expected = greedy(model, model, ids, visible, lambda r, seen=theirs: seen.append(r.logits[:, -1]))
        first.compare(ours[0], theirs[0])
        later.compare(ours[1:], theirs[1:])
        if not torch.equal(chosen, expected):
            later.problems.append(f"greedy tokens differ at batch {size}")
    return list(rows)


def lively(model):
    """Fresh weights give nearly the same output for any input, which would test nothing."""
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):
            torch.nn.init.uniform_(parameter, 0.1, 0.5)
    for module in model.eval().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = None
    model(torch.randn(4, 3, 96, 96))
    return model


def from_torchvision(name, **options):
    def make(pretrained):
        # Always random: these weights are not on Hugging Face, and the graph is the same with any.
        return lively(torchvision.models.get_model(name, weights=None, **options))

    return make


def from_hub(name, cls, config):
    def make(pretrained):
        model = getattr(transformers, cls)
        return model.from_pretrained(name, dtype=torch.float32) if pretrained else model(model.config_class(**config))

    return make


DETR = {"backbone_config": transformers.ResNetConfig(out_features=["stage4"]), "num_labels": 91}
DINO = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
SMOL = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip
ZOO = {
    "efficientnet_b0": (images, from_torchvision("efficientnet_b0")),
    "convnext_tiny": (images, from_torchvision("convnext_tiny")),
    "swin_t": (images, from_torchvision("swin_t")),
    "deeplabv3_mobilenet_v3_large": (images, from_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None)),
} | {
    name: (test, from_hub(name, cls, config))
    for name, test, cls, config in [
        ("facebook/dinov2-small", images, "Dinov2Model", DINO),
        ("facebook/detr-resnet-50", detr, "DetrForObjectDetection", DETR),
        ("google-t5/t5-small", t5, "T5ForConditionalGeneration", {}),
        ("openai/whisper-tiny", whisper, "WhisperForConditionalGeneration", {}),
        ("facebook/wav2vec2-base-960h", wav2vec2, "Wav2Vec2ForCTC", {}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", llama, "LlamaForCausalLM", SMOL),
    ]
}


def measure(name, pretrained):
    test, make = ZOO[name]
    bucketing.MAX_FIRST = 3  # A short ladder builds sooner, and leaves more padding to go wrong.
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "There is no usable GPU")
    try:
        with torch.no_grad():
            rows = test(name, make(pretrained).eval().to(DEVICE))
    except (stretto.StrettoError, OSError) as error:
        rows = [Row(name, problems=[" ".join(str(error).split())])]
    print(*rows, sep="\n", flush=True)
    return not any(row.problems for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"parts of names among: {', '.join(ZOO)}")
    parser.add_argument("--random", action="store_true", help="download nothing, and use random weights")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to run at once")
    options = parser.parse_args()
    if unknown := [part for part in options.names if not any(part.lower() in name.lower() for name in ZOO)]:
        parser.error(f"no model is named like {unknown}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = [name for name in ZOO if any(part.lower() in name.lower() for part in options.names or [""])]
    print(
        "| Model | Engines | Fallbacks | Layers | Compile | Error | Not padded | Result |\n" + "| --- " * 8 + "|",
        flush=True,
    )
    weights = [not options.random] * len(names)
    if options.jobs == 1:
        return not all(list(map(measure, names, weights)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        return not all(list(pool.map(measure, names, weights)))


if __name__ == "__main__":
    sys.exit(main())
