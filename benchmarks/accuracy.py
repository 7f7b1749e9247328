"""What each precision costs pretrained models, on English prose: the reference manual that comes with Python.

python -m benchmarks.accuracy [--precisions fp16 fp8 int8]

With a GPU the engines run. Without one, the reference evaluator runs their layers.
"""

import argparse
import pydoc_data.topics

import torch
import transformers

import stretto

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, CALIBRATION_CALLS, TEST_CALLS = 8, 128, 4, 8
IGNORED = -100


def passages(tokenizer):
    """Rows of tokens, shuffled. Calibration and test take different ones."""
    paragraphs = (" ".join(part.split()) for topic in pydoc_data.topics.topics.values() for part in topic.split("\n\n"))
    text = " ".join(dict.fromkeys(p for p in paragraphs if len(p) > 200 and p.endswith(".")))
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    rows = ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)
    return rows[torch.randperm(len(rows))][: BATCH * (CALIBRATION_CALLS + TEST_CALLS)]


def masked_words(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = passages(tokenizer)
    hidden = torch.rand(rows.shape) < 0.15
    hidden[:, [0, -1]] = False
    rows[:, 0], rows[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    return model, rows.masked_fill(hidden, tokenizer.mask_token_id), rows.masked_fill(~hidden, IGNORED)


def next_words(name):
    rows = passages(transformers.AutoTokenizer.from_pretrained(name))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return model, rows, torch.nn.functional.pad(rows[:, 1:], (0, 1), value=IGNORED)


TASKS = {"google-bert/bert-base-uncased": masked_words, "openai-community/gpt2": next_words}


def score(model, calls, answers):
    """The perplexity, and the share of words guessed right."""
    losses, hits = [], []
    for ids, words in zip(calls, answers, strict=True):
        logits, asked = model(ids).logits[words != IGNORED].float(), words[words != IGNORED]
        losses.append(torch.nn.functional.cross_entropy(logits, asked, reduction="none"))
        hits.append(logits.argmax(1) == asked)
    return f"{torch.cat(losses).mean().exp():.2f} | {torch.cat(hits).float().mean():.1%}"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["fp16", "fp8", "int8"])
    precisions = parser.parse_args().precisions
    print("| Model | Precision | Perplexity | Right | Layers |\n|" + " --- |" * 5)
    for name, task in TASKS.items():
        torch.manual_seed(0)
        model, ids, words = (part.to(DEVICE) for part in task(name))
        calls, answers = ids.split(BATCH), words.split(BATCH)[CALIBRATION_CALLS:]
        print(f"| {name} | eager, float32 | {score(model, calls[CALIBRATION_CALLS:], answers)} | |")
        for precision in precisions:
            samples = calls[:CALIBRATION_CALLS] if precision in ("fp8", "int8") else None
            fast = stretto.compile(model, calls[0], precision=precision, calibration=samples)
            result = score(fast, calls[CALIBRATION_CALLS:], answers)
            print(f"| {name} | {precision} | {result} | {' '.join(fast.report.notes)} |", flush=True)


if __name__ == "__main__":
    main()
