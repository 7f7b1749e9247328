"""Real libraries and pretrained weights, with one `accelerate` line. They need the `applications` extra."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import stretto

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOSE = 2e-2 if torch.cuda.is_available() else 1e-3  # A GPU multiplies in TF32.
SAMPLE = ["A fine film.", "The plot wanders for an hour, and then it simply stops.", "I would not watch it again."]
UNSEEN = [
    "Dull.",
    "Every scene is lit like a painting, and the two leads are a joy to watch from start to end.",
    "Why?",
]


def check(thing, sample, use, parts, close=CLOSE):
    """`use` gives numbers from inputs that `sample` does not hold."""
    expected = use()
    assert stretto.accelerate(thing, sample) is thing
    state = stretto.acceleration(thing)
    actual = use()
    print(state)
    torch.testing.assert_close(actual, expected, rtol=close, atol=close)
    assert state.eager_calls == 0
    assert {part.name for part in state.parts if part.compiled_calls} == parts
    return state


def picture(width, height, seed):
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "skyblue")
    for _ in range(5):
        x, y, size = random.integers(0, width - 40), random.integers(0, height - 40), random.integers(20, 90)
        ImageDraw.Draw(image).ellipse((x, y, x + size, y + size), tuple(random.integers(0, 255, 3).tolist()))
    return image


def sound(seconds):
    time = np.arange(int(16000 * seconds)) / 16000
    return (np.sin(900 * time + 40 * np.sin(9 * time)) * np.sin(7 * time) ** 2).astype(np.float32)


def classifier():
    from transformers import pipeline

    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", device=DEVICE)


def scores(pipe):
    return [{each["label"]: each["score"] for each in found} for found in pipe(UNSEEN, top_k=None)]


def test_text_classification():
    pipe = classifier()
    check(pipe, lambda: pipe(SAMPLE), lambda: scores(pipe), {"model"})


def test_object_detection():
    from transformers import pipeline

    pipe = pipeline("object-detection", "facebook/detr-resnet-50", device=DEVICE)
    pipe.image_processor.size = {"shortest_edge": 256, "longest_edge": 448}

    def use():
        found = [each for size in [(330, 240), (200, 290)] for each in pipe(picture(*size, 7), threshold=0)]
        return torch.tensor([[each["score"], *(side / 1000 for side in each["box"].values())] for each in found])

    check(pipe, lambda: [pipe(picture(*size, 1)) for size in [(320, 240), (240, 350)]], use, {"model"}, 2 * CLOSE)


@pytest.mark.parametrize(
    ("name", "options", "parts"),
    [
        ("facebook/wav2vec2-base-960h", {}, {"model"}),
        (
            "openai/whisper-tiny",
            {"max_new_tokens": 6, "num_beams": 1},
            {"model", "model.generate", "model.model.encoder"},
        ),
    ],
)
def test_speech(name, options, parts):
    from transformers import pipeline

    pipe = pipeline("automatic-speech-recognition", name, device=DEVICE)
    options = {"generate_kwargs": options | {"min_new_tokens": 6}} if options else {}
    logits = []
    pipe.model.register_forward_hook(lambda module, args, result: logits.append(result.logits.softmax(-1)))

    def use():
        logits.clear()
        return [list(pipe(sound(seconds), **options)["text"].encode()) for seconds in (1.37, 2.6)], list(logits)

    check(pipe, lambda: [pipe(sound(seconds), **options) for seconds in (1.0, 2.1)], use, parts, 5 * CLOSE)


def embedder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE)


def embeddings(model):
    return model.encode(UNSEEN).tolist()


def test_sentence_embeddings():
    model = embedder()
    check(model, lambda: model.encode(SAMPLE, batch_size=2), lambda: embeddings(model), {"SentenceTransformer"})


def test_cross_encoder():
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=DEVICE)
    pairs = [("Is the film good?", text) for text in SAMPLE + UNSEEN]
    check(model, lambda: model.predict(pairs[:3], batch_size=2), lambda: model.predict(pairs[2:]), {"CrossEncoder"})


def test_generate():
    from transformers import pipeline

    pipe = pipeline("text-generation", "distilbert/distilgpt2", device=DEVICE, do_sample=False, max_new_tokens=5)

    def use():
        return [list(result[0]["generated_text"].encode()) for result in pipe(UNSEEN)]

    check(pipe, lambda: pipe(SAMPLE), use, {"model.generate"})


def diffusion():
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel

    torch.manual_seed(0)
    small = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        sample_size=16,
        **small,
    )
    vae = AutoencoderKL(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=24, pad_token="!")
    text = CLIPTextConfig(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = StableDiffusionPipeline(vae, CLIPTextModel(text), tokenizer, unet, scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def draw(pipe, prompts=UNSEEN[:2], size=40):
    seeded = torch.Generator().manual_seed(0)
    return pipe(prompts, height=size, width=size, num_inference_steps=2, generator=seeded, output_type="pt").images


def lora(unet, seed):
    seeded, found = torch.Generator().manual_seed(seed), {}
    for name, layer in unet.named_modules():
        if name.endswith(("to_q", "to_v")):
            found[f"unet.{name}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=seeded)
            found[f"unet.{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=seeded)
    return found


def test_diffusion_with_loras_swapped():
    pipe, plain = diffusion(), diffusion()
    first, second = lora(plain.unet, 1), lora(plain.unet, 2)
    parts = {"text_encoder", "unet", "vae.decode"}
    state = check(pipe, lambda: [draw(pipe, SAMPLE[:1], 32), draw(pipe, SAMPLE, 48)], lambda: draw(pipe), parts)
    last = draw(plain)
    for change in (
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"),
        lambda pipe: pipe.set_adapters("first", 0.3),
        lambda pipe: (pipe.unload_lora_weights(), pipe.load_lora_weights(dict(second)), pipe.fuse_lora()),
    ):
        change(pipe), change(plain)
        before, last = last, draw(plain)
        assert (before - last).abs().max() > 2 * CLOSE
        torch.testing.assert_close(draw(pipe), last, rtol=CLOSE, atol=CLOSE)
    print(state)
    assert state.eager_calls == 0


def detector():
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo = YOLO("yolo11n.yaml")
    # With untrained statistics the signal dies out, and every box has the same score.
    for norm in (module for module in yolo.model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum, norm.weight.data[:] = 1.0, 0.3
    with torch.no_grad():
        yolo.model.train()(torch.tensor(np.array([picture(160, 160, n) for n in range(4)])).permute(0, 3, 1, 2) / 255)
    yolo.model.eval()
    return yolo


def boxes(yolo, sizes=((320, 220), (250, 320))):
    found = [yolo.predict(picture(*size, 3), imgsz=320, conf=1e-5, max_det=3, verbose=False)[0] for size in sizes]
    assert all(len(result.boxes) == 3 for result in found)
    return [[*result.boxes.xyxyn.flatten().tolist(), *result.boxes.conf.log().tolist()] for result in found]


def sample_boxes(yolo):
    return boxes(yolo, [(320, 180), (190, 320), (320, 320)])


def test_ultralytics():
    yolo, plain = detector(), detector()
    stretto.accelerate(yolo, lambda: sample_boxes(yolo))
    torch.testing.assert_close(boxes(yolo), boxes(plain), rtol=CLOSE, atol=CLOSE)
    print(state := stretto.acceleration(yolo))
    assert (state.compiled_calls, state.eager_calls) == (2, 0)
    assert "/32" in str(state)


APPLICATIONS = {
    "classifier": (classifier, lambda pipe: pipe(SAMPLE), scores),
    "embedder": (embedder, lambda model: model.encode(SAMPLE, batch_size=2), embeddings),
    "diffusion": (diffusion, draw, draw),
    "detector": (detector, sample_boxes, boxes),
}


def start_from(name, file):
    make, _, use = APPLICATIONS[name]
    expected = use(make())
    torch.export.export = None  # Any compile now fails, and its part runs eagerly.
    thing = stretto.accelerate(make(), saved=file)
    torch.testing.assert_close(use(thing), expected, rtol=CLOSE, atol=CLOSE)
    state = stretto.acceleration(thing)
    assert state.compiled_calls and not state.eager_calls and not any(part.reason for part in state.parts), state


@pytest.mark.parametrize("name", APPLICATIONS)
def test_a_second_process_starts_without_compiling(name, tmp_path):
    make, sample, _ = APPLICATIONS[name]
    thing = make()
    stretto.acceleration(stretto.accelerate(thing, lambda: sample(thing))).save(tmp_path / "app.stretto")
    code = f"from {__name__} import start_from; start_from({name!r}, {str(tmp_path / 'app.stretto')!r})"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"STRETTO_CACHE": str(tmp_path / "new")})
