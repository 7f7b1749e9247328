"""Draws a page, and reads it with PaddleOCR's trained models.

    python examples/read_page.py DETECTOR RECOGNISER CHARACTERS

DETECTOR and RECOGNISER are the folders of inference models, such as ch_PP-OCRv4_det_infer and ch_PP-OCRv4_rec_infer.
CHARACTERS is the recogniser's dictionary, such as ppocr_keys_v1.txt. PaddleOCR publishes all three. The page is also
read with Paddle itself, and the exit status is 1 if the two readings differ. It needs the `paddle` extra.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import paddle.inference
from PIL import Image, ImageDraw, ImageFont

import stretto

LINES = ["Invoice 2048, due on 14 March", "Twelve boxes of paper", "The total is 371.50", "Thank you for your order"]


def draw_page():
    page = Image.new("RGB", (640, 320), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((40, 35 + 65 * row), line, "black", ImageFont.load_default(32))
    return page


def as_input(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None].copy() / 127.5 - 1


def find_lines(page, detect):
    """The detector marks the core of each line. The lines here are level, so a run of marked rows is one line."""
    marked = detect(as_input(page))[0, 0] > 0.3
    edges = np.flatnonzero(np.diff(marked.any(1), prepend=False, append=False))
    for top, bottom in edges.reshape(-1, 2):
        columns, margin = np.flatnonzero(marked[top:bottom].any(0)), 0.7 * (bottom - top)
        yield page.crop((columns[0] - margin, top - margin, columns[-1] + margin, bottom + margin))


def read_line(line, recognise, characters):
    width = round(line.width * 48 / line.height / 32) * 32
    best = recognise(as_input(line.resize((width, 48))))[0].argmax(1)
    return "".join(characters[index] for index, _ in itertools.groupby(best))


def with_paddle(folder):
    (weights,) = folder.glob("*.pdiparams")
    program = next(path for path in map(weights.with_suffix, (".json", ".pdmodel")) if path.exists())
    config = paddle.inference.Config(str(program), str(weights))
    config.disable_mkldnn()
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    return lambda x: predictor.run([paddle.to_tensor(x)])[0].numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("detector", "recogniser", "characters"):
        parser.add_argument(name, type=Path)
    options, page = parser.parse_args(), draw_page()
    characters = ["", *options.characters.read_text("utf-8-sig").splitlines(), " "]

    def read(detect, recognise):
        return [read_line(line, recognise, characters) for line in find_lines(page, detect)]

    ours = read(
        stretto.compile(options.detector, shapes=["1,3,32..960/32,32..960/32"], precision="fp16"),
        stretto.compile(options.recogniser, shapes=["1,3,48,32..1280/32"], precision="fp16"),
    )
    print(*ours, sep="\n")
    theirs = read(with_paddle(options.detector), with_paddle(options.recogniser))
    if not ours or ours != theirs:
        sys.exit(f"Paddle reads {theirs}.")
    print("\nPaddle reads the same.")


if __name__ == "__main__":
    main()
