"""Whole applications, from their raw inputs to their answers: eager, with `torch.compile`, and with `accelerate`.

python -m benchmarks.applications                    # All of them, in float16 on a GPU.
python -m benchmarks.applications text embed         # Some of them.
python -m benchmarks.applications --tiny             # Small models and few requests, to try this script with no GPU.

The weights are random and nothing is downloaded. Requests differ in size. Each contender has its own process, and all
warm up side by side on one set of requests. Then each is timed alone on another, as they first come and then again.
"""

import argparse
import itertools
import random
import statistics
import string
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import stretto
from benchmarks.timing import DEVICE, GPU, platform, relative_error, synchronize
from benchmarks.workers import measured

DTYPE = torch.float16 if GPU else torch.float32
WORDS = [a + b + c for a in string.ascii_lowercase for b in "aeiou" for c in string.ascii_lowercase]
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
ROUNDS = 3
SIZES = 32, 100
"""How many requests warm a contender up, and how many are timed."""


@dataclass
class Application:
    thing: Any
    """What `accelerate` is given."""
    model: torch.nn.Module
    """What `torch.compile` is given."""
    request: Any
    """Makes one from a random generator."""
    serve: Any


def sentence(chance, most=60):
    return " ".join(chance.choices(WORDS, k=chance.randint(4, most)))


def bert(kind, size, **config):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    return kind(transformers.BertConfig(**size, **config)).eval(), tokenizer


def loaded(kind, model, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return kind(folder, device=DEVICE, local_files_only=True).to(DTYPE)


def text(tiny):
    """transformers' text classification with BERT-base, one text of 4 to 60 words at a time."""
    model, tokenizer = bert(transformers.BertForSequenceClassification, TINY if tiny else {})
    pipe = transformers.pipeline("text-classification", model.to(DTYPE), tokenizer=tokenizer, device=DEVICE)
    return Application(pipe, model, sentence, pipe)


def embed(tiny):
    """sentence-transformers' `encode` with MiniLM-L6, 1 to 16 texts at a time."""
    from sentence_transformers import SentenceTransformer

    model = loaded(SentenceTransformer, *bert(transformers.BertModel, TINY if tiny else MINILM))
    return Application(model, model, lambda c: [sentence(c) for _ in range(c.randint(1, 16))], model.encode)


def rerank(tiny):
    """sentence-transformers' cross-encoder with MiniLM-L6, one query with 4 to 16 passages at a time."""
    from sentence_transformers import CrossEncoder

    def request(chance):
        query = sentence(chance, 10)
        return [(query, sentence(chance, 100)) for _ in range(chance.randint(4, 16))]

    parts = bert(transformers.BertForSequenceClassification, TINY if tiny else MINILM, num_labels=1)
    model = loaded(CrossEncoder, *parts)
    return Application(model, model, request, model.predict)


def detect(tiny):
    """transformers' object detection with DETR and ResNet-50, one image of 400 to 640 pixels a side at a time."""
    backbone = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4} if tiny else {}
    size = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1} if tiny else {}
    resnet = transformers.ResNetConfig(out_features=["stage4"], **backbone)
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=resnet, num_labels=91, **size))
    for module in model.modules():  # Untrained statistics would let the residual sums outgrow float16.
        if hasattr(module, "running_var"):
            module.running_var.fill_(2)
    processor = transformers.DetrImageProcessor(do_resize=False)
    pipe = transformers.pipeline("object-detection", model.eval().to(DTYPE), image_processor=processor, device=DEVICE)

    def request(chance):
        shape = [chance.randint(400, 640) // (4 if tiny else 1) for _ in range(2)]
        return Image.fromarray(np.random.default_rng(shape).integers(0, 255, (*shape, 3), np.uint8))

    return Application(pipe, model, request, pipe)


def speech(tiny):
    """transformers' audio classification with wav2vec2-base, one clip of 1 to 6 seconds at a time."""
    size = TINY | {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 16} if tiny else {}
    model = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**size)).eval().to(DTYPE)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    pipe = transformers.pipeline("audio-classification", model, feature_extractor=extractor, device=DEVICE)

    def request(chance):
        return np.random.default_rng(length := chance.randint(16000, 96000)).standard_normal(length, np.float32)

    return Application(pipe, model, request, pipe)


APPLICATIONS = {make.__name__: make for make in (text, embed, rerank, detect, speech)}
CONTENDERS = {
    "eager": lambda app, sample: None,
    "torch.compile": lambda app, sample: app.model.compile(dynamic=True),
    "torch.compile-graphs": lambda app, sample: app.model.compile(dynamic=True, mode="reduce-overhead"),
    "stretto": lambda app, sample: stretto.accelerate(app.thing, sample, cache=False),
}


def model_output(app, request):
    """The model's own numbers. With random weights, the application's labels and boxes would hang on ties."""
    found = []
    with app.model.register_forward_hook(lambda module, args, result: found.append(result)):
        app.serve(request)
    names = ("logits", "sentence_embedding", "scores")
    return next(found[0][name] for name in names if name in found[0]).float().cpu().numpy()


class Contender:
    """Lives in a worker."""

    def __init__(self, name, contender, tiny):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        torch.backends.cuda.enable_cudnn_sdp(False)  # The peers would spend longer on its plans than on their calls.
        torch.set_grad_enabled(True)  # As in a program of the user's. The libraries turn it off themselves.
        self.app, self.contender, chance = APPLICATIONS[name](tiny), contender, random.Random(0)
        self.warm_up, self.requests = (
            [self.app.request(chance) for _ in range(n)] for n in ((6, 4) if tiny else SIZES)
        )

    def _seconds(self, requests):
        start = time.perf_counter()
        for request in requests:
            self.app.serve(request)
        synchronize()
        return time.perf_counter() - start

    def prepare(self):
        start = time.perf_counter()
        CONTENDERS[self.contender](self.app, lambda: self._seconds(self.warm_up))
        self._seconds(self.warm_up * 2)
        return time.perf_counter() - start

    def measure(self):
        """Mean milliseconds for new and for repeated requests, an output, and a note."""
        first, *again = (self._seconds(self.requests) / len(self.requests) * 1e3 for _ in range(1 + ROUNDS))
        note = str(stretto.acceleration(self.app.thing)) if self.contender == "stretto" else ""
        return first, statistics.median(again), model_output(self.app, self.requests[0]), note


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="application", help=", ".join(APPLICATIONS))
    parser.add_argument("--against", nargs="*", choices=[name for name in CONTENDERS if name.startswith("torch")])
    parser.add_argument("--patience", type=float, default=900, help="seconds for a contender to get ready")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(APPLICATIONS):
        parser.error(f"there is no application called {', '.join(unknown)}")
    contenders = list(CONTENDERS) if options.against is None else ["eager", *options.against, "stretto"]
    rows, outputs, notes = list(itertools.product(options.names or APPLICATIONS, contenders)), {}, []
    makers = {", ".join(row): partial(Contender, *row, options.tiny) for row in rows}
    print("\n| Application | Contender | Ready, s | New requests, ms | Repeated, ms | Difference from eager |")
    print("| --- " * 6 + "|", flush=True)
    for (name, contender), (worker, ready, figures) in zip(rows, measured(makers, options.patience), strict=True):
        if not figures:
            print(f"| {name} | {contender} | Its {worker.failure}. | | | |", flush=True)
            continue
        first, again, output, note = figures
        ours = outputs[name, contender] = torch.from_numpy(output)
        error = f"{relative_error(ours, outputs[name, 'eager']):.1e}" if (name, "eager") in outputs else ""
        print(f"| {name} | {contender} | {ready:.0f} | {first:.2f} | {again:.2f} | {error} |", flush=True)
        notes += [f"\n{name}: {APPLICATIONS[name].__doc__}\n{note}"] * bool(note)
    print(*notes, platform(), sep="\n")


if __name__ == "__main__":
    main()
