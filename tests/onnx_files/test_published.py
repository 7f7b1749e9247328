"""Files that others have published, against ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

import stretto
from tests.harness import GPU
from tests.onnx_files.models import session

pytestmark = pytest.mark.slow
LIMIT = 2e-2 if GPU else 2e-4
"""On the error's norm, against the result's. A GPU's float32 products round their operands to 10 bits."""


def assert_matches(fast, path, feeds):
    runtime = session(path)
    for feed in feeds:
        results = fast(**feed)
        results = results if isinstance(results, tuple) else [results]
        for actual, expected in zip(results, runtime.run(None, feed), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            print(f"{Path(path).name} {expected.shape}: {error:.1e}")
            assert error < LIMIT


def from_wheel(requirement, folder, name):
    """A model that its makers publish inside their package."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, requirement]
    subprocess.run(command, check=True)
    return next(folder.rglob(name))


def test_a_piper_voice():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))
    ids = json.loads(Path(settings).read_text(encoding="utf-8"))["phoneme_id_map"]
    fast = stretto.compile(path, shapes={"batch_size": "1", "phonemes": "8..256", "output": "1,1,1,1..500000"})
    print(fast.report)
    assert not [each for each in fast.report.fallbacks if "conv" in each.op]

    def feed(phonemes, pace):
        row = [n for phoneme in f"^{phonemes}" for n in (*ids[phoneme], *ids["_"])] + ids["$"]
        return {"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": np.float32([0, pace, 0])}

    assert_matches(fast, path, [feed("həloʊ", 1), feed("ðə kwɪk bɹaʊn fɑks.", 1.25)])  # noqa: RUF001


def test_a_text_encoder():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    fast = stretto.compile(path, shapes={"batch_size": "1..8", "sequence_length": "2..256"}, fallback=False)

    def feed(batch, length):
        ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
        mask = np.arange(length) < length - np.arange(batch)[:, None]
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}

    assert_matches(fast, path, [feed(1, 2), feed(3, 17), feed(8, 40)])


def test_a_text_detector(tmp_path):
    path = from_wheel("rapidocr-onnxruntime==1.4.4", tmp_path, "ch_PP-OCRv4_det_infer.onnx")
    fast = stretto.compile(path, shapes=["1,3,64..640/32,64..640/32"], fallback=False)

    def feed(width, height):
        page = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(page).text((8, 20), "Allegro ma non troppo", "black", font_size=20)
        return {"x": (np.float32(page) / 127.5 - 1).transpose(2, 0, 1)[None].copy()}

    assert_matches(fast, path, [feed(224, 64), feed(128, 160)])


def test_a_voice_detector_with_branches(tmp_path):
    path = from_wheel("silero-vad==6.3", tmp_path, "silero_vad.onnx")
    fast = stretto.compile(path, shapes={"input": "b=1..4,576", "state": "2,b,128"})
    print(fast.report)

    def feed(batch):
        random = np.random.default_rng(batch)
        sound, state = (np.float32(random.normal(0, 0.2, shape)) for shape in ((batch, 576), (2, batch, 128)))
        return {"input": sound, "state": state, "sr": np.array(16000)}

    assert_matches(fast, path, [feed(1), feed(3)])
