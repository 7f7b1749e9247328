"""What `tune`, FP8 and INT8 gain over Stretto's fp16, and a small Llama's speed.

python -m benchmarks.options
"""

from functools import partial

import torch

from benchmarks import contenders, models
from benchmarks.race import race
from benchmarks.speed import table

EIGHT_BITS = [partial(contenders.stretto_in, precision=precision) for precision in ("fp8", "int8")]
ROWS = {
    ("resnet50", 32): [contenders.stretto_tuned],
    ("vit", 1): EIGHT_BITS[:1],
    ("vit", 32): EIGHT_BITS,
    ("bert", 1): [*EIGHT_BITS, contenders.stretto_tuned],
    ("gpt2", 1): EIGHT_BITS[:1],
    ("gpt2", 32): [*EIGHT_BITS, contenders.stretto_tuned],
    ("llama_prefill", 8): EIGHT_BITS,
    ("llama_decode", 1): [*EIGHT_BITS, contenders.torch_compile, contenders.eager],
}


def main():
    results = race(
        [
            (f"{name}, batch {batch}", partial(models.make, name, batch), contender)
            for (name, batch), others in ROWS.items()
            for contender in (contenders.stretto, *others)
        ]
    )
    print(torch.cuda.get_device_name())
    for field, form in (("milliseconds", ".3f"), ("error", ".1e"), ("cold_seconds", ".0f")):
        print(table(results, field, form))
    decoding = results["llama_decode, batch 1"].items()
    print("\nTokens a second:", ", ".join(f"{name} {1000 / result.milliseconds:.0f}" for name, result in decoding))


if __name__ == "__main__":
    main()
