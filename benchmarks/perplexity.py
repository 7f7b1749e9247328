"""What small weights cost a pretrained language model inside `generate()`, on the manual that comes with Python.

python -m benchmarks.perplexity [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each step is made to choose the text's own next token, and is scored on it. With no GPU, a decoder's definition runs.
"""

import argparse
import copy

import torch
import transformers

import stretto
from benchmarks.accuracy import passages
from benchmarks.generate import quantize
from benchmarks.timing import DEVICE, platform


def perplexity(model, rows):
    losses = []

    def force(tokens, scores):
        wanted = rows[:, tokens.shape[1]]
        losses.append(torch.nn.functional.cross_entropy(scores, wanted))
        return torch.nn.functional.one_hot(wanted, scores.shape[1]).to(scores)

    first, settings = rows[:, :1], {"max_length": rows.shape[1], "do_sample": False, "eos_token_id": None}
    model.generate(first, attention_mask=torch.ones_like(first), logits_processor=[force], **settings)
    return float(torch.stack(losses).mean().exp())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=32)
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = passages(transformers.AutoTokenizer.from_pretrained(options.model))[: options.passages].to(DEVICE)
    exact = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE)
    print(f"| Weights | Eager | `accelerate` |\n| --- | --- | --- |\n| float32 | {perplexity(exact, rows):.2f} | |")
    for name, bits in {"float16": 0, "INT8": 8, "INT4": 4}.items():
        model = copy.deepcopy(exact).half()
        if bits:
            quantize(model, bits)
        eager, ours = perplexity(model, rows), perplexity(stretto.accelerate(model), rows)
        assert stretto.acceleration(model).eager_calls == 0, stretto.acceleration(model)
        print(f"| {name} | {eager:.2f} | {ours:.2f} |", flush=True)
    print(f"{rows[:, 1:].numel()} tokens; {platform()}")


if __name__ == "__main__":
    main()
