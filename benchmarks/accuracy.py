"""What each precision costs pretrained models, on Python's reference manual and on scikit-image's photographs.

python -m benchmarks.accuracy [--precisions fp16 fp8 int8] [--models google/vit-base-patch16-224]

With a GPU the engines run. Without one, the reference evaluator runs their layers.
"""

import argparse
import pydoc_data.topics

import PIL.Image
import skimage.data
import torch
import torchvision
import transformers

import stretto

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, CALIBRATION_CALLS, TEST_CALLS = 8, 128, 4, 8
IGNORED = -100
CALIBRATION_PHOTOGRAPHS = ("rocket", "camera", "chelsea", "brick")
TEST_PHOTOGRAPHS = ("astronaut", "coffee", "coins", "clock", "grass", "gravel", "moon", "page")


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


def classes(name):
    """Random crops, which are model-labelled: the right class is the one that the model picks in float32."""
    crop = torchvision.transforms.RandomResizedCrop(224, scale=(0.3, 1))
    photographs = [*CALIBRATION_PHOTOGRAPHS, *TEST_PHOTOGRAPHS]
    images = [PIL.Image.fromarray(getattr(skimage.data, x)()).convert("RGB") for x in photographs]
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor([crop(image) for image in images for _ in range(BATCH)], return_tensors="pt").pixel_values
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, pixels, model(pixels).logits.argmax(1)


TASKS = {
    "google-bert/bert-base-uncased": masked_words,
    "openai-community/gpt2": next_words,
    "google/vit-base-patch16-224": classes,
}


def score(model, calls, answers):
    """The perplexity, and the share of words or classes guessed right."""
    losses, hits = [], []
    for call, right in zip(calls, answers, strict=True):
        logits, asked = model(call).logits[right != IGNORED].float(), right[right != IGNORED]
        losses.append(torch.nn.functional.cross_entropy(logits, asked, reduction="none"))
        hits.append(logits.argmax(1) == asked)
    return f"{torch.cat(losses).mean().exp():.2f} | {torch.cat(hits).float().mean():.1%}"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["fp16", "fp8", "int8"])
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    print("| Model | Precision | Perplexity | Right | Layers |\n|" + " --- |" * 5)
    for name in options.models:
        torch.manual_seed(0)
        model, inputs, right = (part.to(DEVICE) for part in TASKS[name](name))
        calls, answers = inputs.split(BATCH), right.split(BATCH)[CALIBRATION_CALLS:]
        print(f"| {name} | eager, float32 | {score(model, calls[CALIBRATION_CALLS:], answers)} | |")
        for precision in options.precisions:
            samples = calls[:CALIBRATION_CALLS] if precision in ("fp8", "int8") else None
            fast = stretto.compile(model, calls[0], precision=precision, calibration=samples)
            result = score(fast, calls[CALIBRATION_CALLS:], answers)
            print(f"| {name} | {precision} | {result} | {' '.join(fast.report.notes)} |", flush=True)


if __name__ == "__main__":
    main()
