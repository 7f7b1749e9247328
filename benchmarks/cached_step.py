"""One step of a Llama that keeps a static cache in its buffers, under `stretto.compile` and `torch.compile`.

python -m benchmarks.cached_step [--rooms 256 4096] [--tiny]

The model has Llama-3.2-1B's sizes and random weights, and 200 places of its cache are in use. The error is that of the
step's logits against float32. Each contender fills its own cache, a token at a time.
"""

import argparse
import itertools
from functools import partial

import torch
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import stretto
from benchmarks.generate import llama
from benchmarks.timing import DEVICE, latency, platform, relative_error
from benchmarks.workers import measured

USED = 200
CONTENDERS = {
    "torch.compile": lambda step, example: torch.compile(step, mode="reduce-overhead"),
    "stretto": stretto.compile,
}


class Step(torch.nn.Module):
    def __init__(self, model, room):
        super().__init__()
        model.generation_config.cache_implementation = "static"
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=room)
        self.eval()

    def forward(self, token, place):
        return self.cached(input_ids=token, cache_position=place)


class Contender:
    """Lives in a worker."""

    def __init__(self, room, contender, tiny):
        torch.manual_seed(0)
        self.model, self.room, self.contender = llama("tiny" if tiny else "1b", torch.float16), room, contender
        self.tokens = torch.randint(self.model.config.vocab_size, (1, USED), device=DEVICE)

    def _inputs(self, place):
        return self.tokens[:, place : place + 1].clone(), torch.tensor([place], device=DEVICE)

    def prepare(self):
        self.step = CONTENDERS[self.contender](Step(self.model, self.room), self._inputs(0))
        for place in range(USED):
            self.logits = self.step(*self._inputs(place)).clone()
        return True

    def measure(self):
        milliseconds = latency(self.step, self._inputs(USED - 1))
        return milliseconds, relative_error(
            self.logits, self.model.float()(self.tokens, use_cache=False).logits[:, -1:]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rooms", nargs="+", type=int, default=[256, 4096])
    parser.add_argument("--patience", type=float, default=900, help="seconds for a contender to get ready")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    rows = list(itertools.product(options.rooms, CONTENDERS))
    makers = {f"{room}, {name}": partial(Contender, room, name, options.tiny) for room, name in rows}
    print("\n| Room | Contender | A step, ms | Error |\n" + "| --- " * 4 + "|")
    for (room, name), (worker, _, figures) in zip(rows, measured(makers, options.patience), strict=True):
        cells = f"{figures[0]:.3f} | {figures[1]:.1e}" if figures else f"Its {worker.failure}. |"
        print(f"| {room} | {name} | {cells} |", flush=True)
    print(platform())


if __name__ == "__main__":
    main()
