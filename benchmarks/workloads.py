"""Models with streams of requests of mixed shapes. Every process draws the same weights and requests."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks import models
from benchmarks.timing import DEVICE


@dataclass(frozen=True)
class Axis:
    name: str
    low: int
    high: int
    step: int = 1

    def __str__(self):
        return f"{self.name}={self.low}..{self.high}" + f"/{self.step}" * (self.step > 1)

    def uniform(self, rng):
        return rng.randrange(self.low, self.high + 1, self.step)

    def log_normal(self, rng, mu, sigma):
        return min(max(round(rng.lognormvariate(mu, sigma) / self.step) * self.step, self.low), self.high)

    def often_one(self, rng):
        return 1 if rng.random() < 0.5 else rng.randint(2, self.high)

    def tiny(self):
        return Axis(self.name, self.low, self.low + 2 * self.step, self.step)


def _noise(rng, *shape):
    generator = torch.Generator(DEVICE).manual_seed(rng.getrandbits(32))
    return torch.randn(shape, generator=generator, device=DEVICE).half()


def _words(rng, *shape):
    return torch.randint(1, 30000, shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))


class MeanOfWords(models.Encoder):
    def forward(self, ids, mask):
        hidden = super().forward(ids, mask)
        weights = mask.unsqueeze(-1).to(hidden.dtype)
        return (hidden * weights).sum(1) / weights.sum(1)


class Logits(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options).logits


NARROW = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}


def bert(tiny):
    from transformers import BertConfig, BertModel

    return MeanOfWords(BertModel(BertConfig(**NARROW if tiny else {}), add_pooling_layer=False))


def texts(rng, batch, length):
    lengths = torch.tensor([length.log_normal(rng, 3.7, 0.6) for _ in range(batch.often_one(rng))])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return (_words(rng, *mask.shape) * mask).to(DEVICE), mask.to(DEVICE)


def resnet(tiny):
    from torchvision.models import resnet

    return models.with_statistics(resnet.ResNet(resnet.BasicBlock, [1] * 4) if tiny else resnet.resnet50())


def images(rng, batch, height, width):
    return (_noise(rng, batch.often_one(rng), 3, height.uniform(rng), width.uniform(rng)),)


def recogniser(tiny):
    import stretto
    from tests.paddle import calibrated, recipes

    with tempfile.TemporaryDirectory() as folder:
        recipes.write("ppocrv5_mobile_rec", folder)
        module = stretto.from_paddle(folder)
    with calibrated._Calibrate():
        module(torch.randn(4, 3, 48, 320))
    return module


def lines(rng, batch, width):
    """As in PaddleOCR, a request is as wide as its widest line, and at least 320."""
    widths = [width.log_normal(rng, 6.0, 0.5) for _ in range(batch.often_one(rng))]
    return (_noise(rng, len(widths), 3, 48, max(widths)).float(),)


def gpt2(tiny):
    from transformers import GPT2Config, GPT2LMHeadModel

    return Logits(GPT2LMHeadModel(GPT2Config(use_cache=False, **NARROW if tiny else {})), logits_to_keep=1)


def prompts(rng, length):
    return (_words(rng, 1, length.log_normal(rng, 5.0, 0.8)).to(DEVICE),)


def wav2vec2(tiny):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    return Logits(Wav2Vec2ForCTC(Wav2Vec2Config(**NARROW | {"conv_dim": [32] * 7} if tiny else {})))


def speech(rng, samples):
    return (_noise(rng, 1, samples.uniform(rng)),)


@dataclass(frozen=True)
class Workload:
    make: Callable
    draw: Callable
    """From a random generator and the axes that vary to one request's inputs."""
    shape: tuple
    """Of every input."""
    tolerance: float
    """The error above which a contender is wrong. Untrained convolutional networks magnify rounding."""
    in_float32: bool = False
    """Whether the model keeps float32 inputs, and is narrowed by an option. A Paddle model's file declares them."""
    tiny: bool = False

    @property
    def sizes(self):
        return [size.tiny() if self.tiny and isinstance(size, Axis) else size for size in self.shape]

    def model(self, exact=False):
        """Made on the CPU, so that no GPU library is warm, or takes memory, before a contender uses it."""
        torch.manual_seed(0)
        model = self.make(self.tiny).eval().half()
        return (model.float() if exact or self.in_float32 else model).to(DEVICE)

    def request(self, phase, number):
        """New tensors each time, with the same values."""
        return self.draw(random.Random(f"{phase} {number}"), *(size for size in self.sizes if isinstance(size, Axis)))


BATCH = Axis("batch", 1, 8)
WORKLOADS = {
    "texts": Workload(bert, texts, (Axis("batch", 1, 32), Axis("length", 8, 256)), 2e-2),
    "images": Workload(resnet, images, (BATCH, 3, Axis("height", 224, 512, 32), Axis("width", 224, 512, 32)), 0.1),
    "ocr": Workload(recogniser, lines, (BATCH, 3, 48, Axis("width", 320, 1280, 32)), 5e-2, in_float32=True),
    "prompts": Workload(gpt2, prompts, (1, Axis("length", 16, 1024)), 2e-2),
    "speech": Workload(wav2vec2, speech, (1, Axis("samples", 16_000, 160_000, 1600)), 2e-2),
}
