"""Folders as they are published: ranges from their configuration, and the names of outputs and layers."""

import io
import json
import pickle

import pytest
import torch
from typer.testing import CliRunner

import stretto
from stretto.cli import app
from stretto.compiled import runner_of
from stretto.frontends.paddle.ranges import published_shapes
from stretto.targets.tensorrt import layers
from tests.harness import TF32, assert_same
from tests.paddle import recipes

pytestmark = pytest.mark.usefixtures("without_paddle")
IDS = torch.arange(12).reshape(2, 6)


def published(folder, name, **ranges):
    """With an anchor and an alias, as PaddleX writes them."""
    recipes.write(name, folder)
    (folder / "inference.yml").write_text(
        "Global:\n  model_name: 模型\nHpi:\n  backend_configs:\n"
        f"    paddle_infer:\n      trt_dynamic_shapes: &id001 {json.dumps(ranges)}\n"
        "    tensorrt:\n      dynamic_shapes: *id001\n",
        "utf-8",
    )
    return folder


def test_a_folder_compiles_with_no_flags(tmp_path):
    folder = published(tmp_path / "encoder", "transformer_encoder", ids=[[1, 2], [2, 16], [4, 64]])
    result = CliRunner().invoke(app, ["compile", str(folder), "-o", str(tmp_path / "encoder.stretto")])
    assert result.exit_code == 0, result.output
    fast, module = stretto.load(tmp_path / "encoder.stretto"), stretto.from_paddle(folder)
    for ids in (IDS, IDS[:1, :2], IDS.repeat(2, 10)):
        assert_same(fast(ids), module(ids), TF32 * 3)
    with pytest.raises(stretto.StrettoError, match="64"):
        fast(IDS.repeat(1, 11))


@pytest.mark.parametrize(
    ("name", "ranges", "expected"),
    [
        (
            "ppocrv5_mobile_det",
            {"x": [[1, 3, 32, 32], [1, 3, 736, 736], [1, 3, 4000, 4000]]},
            {"x": "1,3,32..4000/32@736,32..4000/32@736"},
        ),
        (
            "resnet18",
            {"another_name": [[1, 3, 64, 64], [1, 3, 224, 224], [8, 3, 320, 320]]},
            {"x": "batch=1..8@1,3,64..320@224,64..320@224"},
        ),
        (
            "ppyoloe_small_nms",
            {"image": [[1, 3, 640, 640], [1, 3, 640, 640], [8, 3, 640, 640]], "scale_factor": [[1, 2], [1, 2], [8, 2]]},
            {"image": "batch=1..8@1,3,640,640", "scale_factor": "batch=1..8@1,2"},
        ),
    ],
)
def test_multiples_and_ties_are_worked_out(tmp_path, name, ranges, expected):
    module = stretto.from_paddle(published(tmp_path, name, **ranges))
    assert published_shapes(module, module.config) == expected


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_configuration_that_an_editor_saved(tmp_path, encoding, newline):
    config = published(tmp_path, "transformer_encoder", ids=[[1, 8], [2, 8], [4, 8]]) / "inference.yml"
    config.write_text(config.read_text("utf-8"), encoding, newline=newline)
    assert published_shapes(stretto.from_paddle(tmp_path), config) == {"ids": "batch=1..4@2,8"}


@pytest.mark.parametrize("ranges", [[[1, 2], [2, 16]], [[4, 2], [2, 16], [1, 64]], [[1], [2], [4]], "all"])
def test_ranges_that_make_no_sense_are_refused(tmp_path, ranges):
    with pytest.raises(stretto.StrettoError, match="inference.yml.*input 'ids'.*give `shapes`"):
        stretto.compile(published(tmp_path, "transformer_encoder", ids=ranges))


def test_shapes_take_the_place_of_a_broken_configuration(tmp_path):
    (published(tmp_path, "transformer_encoder") / "inference.yml").write_text("Hpi: [")
    with pytest.raises(stretto.StrettoError, match="inference.yml' cannot be read"):
        stretto.compile(tmp_path)
    assert_same(stretto.compile(tmp_path, shapes=["2,6"])(IDS), stretto.from_paddle(tmp_path)(IDS), TF32 * 3)


def test_outputs_keep_their_names(tmp_path):
    (call,) = recipes.write("format_probe", tmp_path)
    ops = json.loads((tmp_path / "inference.json").read_text())["program"]["regions"][0]["blocks"][0]["ops"]
    names = tuple(a["AT"]["D"] for op in ops if op["#"] == "1.fetch" for a in op["A"] if a["N"] == "name")
    stretto.compile(tmp_path, shapes=recipes.SHAPES["format_probe"]).save(file := io.BytesIO())
    fast = stretto.load(io.BytesIO(file.getvalue()))
    assert fast.output_names == names
    for result in (stretto.from_paddle(tmp_path)(**call), fast(**call), pickle.loads(pickle.dumps(fast(**call)))):
        assert isinstance(result, tuple) and all(result[name] is result[i] for i, name in enumerate(names))
    with pytest.raises(KeyError, match="no output 'boxes'"):
        result["boxes"]


def test_in_fp32_takes_paddles_names(tmp_path):
    def wide_linears(**options):
        fast = stretto.compile(tmp_path, shapes=["2,6"], precision="fp16", **options)
        (step,) = runner_of(fast).program.variants[0].steps
        constants = {x.outputs[0] for x in step.graph.layers if isinstance(x.op, layers.Constant)}
        products = [x for x in step.graph.layers if isinstance(x.op, layers.MatMul) and x.inputs[1] in constants]
        return sum(x.outputs[0].dtype == "float32" for x in products)

    recipes.write("transformer_encoder", tmp_path)
    assert wide_linears() == 0
    assert wide_linears(in_fp32="linear_4") == 1
    assert wide_linears(in_fp32="pd_op.matmul") > 4
    with pytest.raises(stretto.StrettoError, match="linear_99"):
        wide_linears(in_fp32="linear_99")
