"""Names, shapes and paths as people type them."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from stretto.archive.atomic import UNFINISHED
from stretto.cli import models
from stretto.errors import StrettoError
from tests.cli.conftest import MODELS, as_json, stretto_
from tests.harness import Fn
from tests.paddle import recipes

NET = "import torch\ndef net():\n    return torch.nn.Linear(3, 2), (torch.zeros(2, 3),)\n"
TWO = models.Model(Fn(lambda a, b, mask=None: a), "", "")


@pytest.mark.parametrize(
    ("words", "shapes"),
    [
        (["b:2x4,a:1x4"], {"b": "2x4", "a": "1x4"}),
        (["b:2x4", "a=1,4:int64"], {"b": "2x4", "a": "1,4:int64"}),
        (["batch=1..8,4"], ["batch=1..8,4"]),
        (["n=1..8 m=1..4"], ["n=1..8 m=1..4"]),
        (["B=1..8,4", "B,4"], ["B=1..8,4", "B,4"]),
        (["a=B=1..8,4"], {"a": "B=1..8,4"}),
    ],
)
def test_shapes_go_to_the_inputs_that_they_name(words, shapes):
    with warnings.catch_warnings(action="error"):
        assert models.parse_shapes(words, TWO) == shapes


@pytest.mark.parametrize(("words", "meant"), [(["B=2,4"], "b"), (["2,4", "maks=1..2,4"], "mask")])
def test_a_mistyped_input_does_not_name_a_size_of_another(words, meant):
    with pytest.raises(StrettoError, match=f"Write '{meant}=' if you mean that input"):
        models.parse_shapes(words, TWO)


def test_an_unknown_name_before_a_fixed_shape_gets_a_warning():
    with pytest.warns(match="would go to input 'a'"):
        models.parse_shapes(["image=2,4"], TWO)


def test_sizes_to_specialize_for():
    assert models.parse_sizes(" batch = 1 tokens=128") == {"batch": 1, "tokens": 128}
    for word in ("batch=1 2", "batch=1,batch=2"):
        with pytest.raises(StrettoError, match="one value"):
            models.parse_sizes(word)


@pytest.mark.parametrize("name", ["net.v2.py", "random.py", "NET-3.PY"])
def test_a_file_of_code_may_have_any_name(name):
    Path(name).write_text(NET)
    before = sys.modules["random"]
    assert isinstance(models.load(f"{name}:net").source, torch.nn.Linear)
    assert sys.modules["random"] is before


def test_a_file_of_code_runs_once_and_may_not_end_the_command():
    Path("once.py").write_text(NET + "open('runs', 'a').write('x')\n")
    stretto_("compile", "once.py:net", "--import", "once.py", "-s", "input:2x3")
    assert Path("runs").read_text() == "x"
    Path("script.py").write_text("raise SystemExit(0)\n")
    assert "SystemExit" in as_json("compile", "script.py:net", status=2)["error"]


@pytest.mark.parametrize(
    "line",
    [
        "compile own_nets:net -o own_nets.py",
        "compile own_nets:net -o weights.pt",
        "inspect PAIR --html own_nets.py",
        "export PAIR --plan weights.pt",
        "export PAIR --plan model",
    ],
)
def test_a_result_replaces_no_other_kind_of_file(pair, line):
    Path("own_nets.py").write_text(NET)
    Path("model.json").write_text('{"base_code": {}}')
    torch.save({}, "weights.pt")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "would be lost" in as_json(*(pair if word == "PAIR" else word for word in line.split()), status=2)["error"]
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_a_result_replaces_its_own_kind_under_any_name():
    Path("model").touch()
    for _ in range(2):
        stretto_("compile", f"{MODELS}:linear", "-o", "model")
        stretto_("inspect", "model", "--html", "page")
        stretto_("export", "model", "--plan", "plan")


def test_a_paddle_model_in_capitals_moves_with_its_compiled_file(tmp_path):
    (call, *_) = recipes.write("format_probe", "here/probe")
    np.savez("in.npz", **call)
    for path in list(Path("here/probe").iterdir()):
        path.rename(path.with_name(path.name.upper()))
    assert models.load("here/probe").input_names()
    stretto_("compile", "here/probe/INFERENCE.JSON", "-i", "in.npz", "-o", "here/m.stretto")
    assert str(tmp_path).encode() not in Path("here/m.stretto").read_bytes()
    Path("here").rename("there")
    assert as_json("verify", "there/m.stretto", "-i", "in.npz")["ok"]


def test_what_a_killed_save_left_is_cleared_by_a_later_one(pair):
    folder = Path("models/pair")
    (folder / f"{UNFINISHED}0a").mkdir(parents=True)
    for name in (f"{UNFINISHED}0a/model.py", f"{UNFINISHED}0b", f"{UNFINISHED}notes"):
        (folder / name).touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    (folder / f"{UNFINISHED}0c").touch()  # Another process is writing this one.
    stretto_("export", pair, "--triton", "models")
    assert sorted(os.listdir(folder)) == [f"{UNFINISHED}0c", f"{UNFINISHED}notes", "1", "config.pbtxt"]
