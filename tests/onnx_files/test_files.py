"""Files, names and refusals, as a user meets them."""

import sys

import numpy as np
import onnx
import pytest

import stretto
from stretto import StrettoError, StrettoWarning
from stretto.frontends.onnx import load, prepare
from tests.cli.conftest import as_json, stretto_
from tests.onnx_files.models import assert_as_in_runtime, floats, model, random_inputs


def pair():
    text = "g (float[batch, 20] x, int64[batch, length] ids) => (float y, int64 z) { y = MatMul(x, w)  z = Neg(ids) }"
    return model(text, w=floats(20, 30))


def with_external_data(folder, location="weights.bin"):
    source, path = pair(), folder / "model.onnx"
    folder.mkdir(exist_ok=True)
    onnx.save(source, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    source.graph.initializer[0].external_data[0].value = location
    path.write_bytes(source.SerializeToString())
    return path


def test_the_command_compiles_verifies_and_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = with_external_data(tmp_path / "my models")
    stretto_("compile", path, "--shape", "batch=1..4", "--shape", "length = 2..9")
    stretto_("verify", "model.stretto")
    assert as_json("run", "model.stretto", "--random")
    fast = stretto.load("model.stretto")
    assert_as_in_runtime(fast, path, random_inputs(pair(), batch=3, length=5))
    with pytest.raises(StrettoError, match="tied by 'batch'"):
        fast(floats(2, 20), np.ones((3, 4), np.int64))


def ranges(shapes, args=(), source=None):
    inputs = prepare(source or pair(), args, None, None, shapes).signature.inputs
    return "; ".join(map(str, inputs)), inputs[0].shape[0] == inputs[1].shape[0]


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": "1..4", "length": "2..9"},
        {"ids": "1..4,2..9"},
        {"ids": "b=1..4,2..9"},
        {"batch": "1..4", "ids": "batch,2..9"},
        ["1..4,20", "1..4,2..9"],
        ["batch=1..4,20", "batch,2..9"],
    ],
)
def test_the_files_names_tie_sizes(shapes):
    assert ranges(shapes) == ("x: float32[1..4, 20]; ids: int64[1..4, 2..9]", True)


def test_other_ranges_or_names_keep_sizes_apart():
    assert ranges(["1..4,20", "1..6,3"]) == ("x: float32[1..4, 20]; ids: int64[1..6, 3]", False)
    assert not ranges(["a=1..4,20", "b=1..4,3"])[1]


def test_examples_give_what_shapes_leaves_out():
    example = random_inputs(pair(), batch=2, length=5)
    assert ranges({"batch": "1..4"}, example) == ("x: float32[1..4, 20]; ids: int64[1..4, 5]", True)


def test_names_need_not_be_identifiers():
    source = pair()
    source.graph.input[0].name = source.graph.node[0].input[0] = "input.1:0"
    source.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    fast = stretto.compile(source, shapes={"input.1:0": "1..2,20", "past + 1": "1..3"})
    assert_as_in_runtime(fast, source, random_inputs(source, batch=2, **{"past + 1": 3}))


def test_a_size_with_no_range_is_named():
    with pytest.raises(StrettoError, match="Input 'ids' .* 'length' has no range"):
        stretto.compile(pair(), shapes={"batch": "1..4"})


def test_an_outputs_range_bounds_a_size_that_data_decides():
    source = model("""g (int64 count) => (float y) <int64 zero = {0}, int64 one = {1}, int64[1] four = {4}> {
        steps = Range(zero, count, one)  real = Cast<to = 1>(steps)  many = Tile(real, four)  y = Sin(many)
    }""")
    fast = stretto.compile(source, shapes={"y": "1..43"})
    assert not [each for each in fast.report.fallbacks if "sin" in each.op]
    assert_as_in_runtime(fast, source, {"count": np.array(10)})
    with pytest.raises(StrettoError, match="11"):
        fast(np.array(11))


def test_an_input_that_decides_an_axis_is_fixed_by_its_example():
    source, x = model("g (float[2, 3] x, int64[1] axes) => (float y) { y = ReduceSum(x, axes) }"), floats(2, 3)
    with pytest.raises(StrettoError, match="ReduceSum .* 'axes' must be known"):
        stretto.compile(source)
    with pytest.warns(StrettoWarning, match="Input 'axes' decides"):
        fast = stretto.compile(source, (x, np.array([1])))
    assert_as_in_runtime(fast, source, {"x": x, "axes": np.array([1])})
    with pytest.raises(StrettoError, match="Input 'axes' decides an axis"):
        fast(x, np.array([0]))


def test_an_input_that_decides_a_shape_stays_free():
    source, x = model("g (float[2, 6] x, int64[2] shape) => (float y) { y = Reshape(x, shape) }"), floats(2, 6)
    fast = stretto.compile(source, (x, np.array([3, 4])))
    for shape in ([4, -1], [0, 6], [12, 1]):
        assert_as_in_runtime(fast, source, {"x": x, "shape": np.array(shape)})
    with pytest.raises(StrettoError):
        fast(x, np.array([5, 2]))


def test_unknown_ops_are_all_named_unless_nothing_reads_them():
    source = model("""g (float[2] x, bool c) => (float y) {
        a = own.First(x)  idle = own.Unread(x)
        y = If(c) <then_branch = t () => (float u) { u = own.Second(a) }, else_branch = e () => (float v) {
            v = Relu<novel = 1>(a) }>
    }""")
    with pytest.raises(StrettoError, match="own.First, .* own.Second, .* Relu with the attribute 'novel'") as caught:
        stretto.compile(source)
    assert "Unread" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("g (string[2] x) => (string y) { y = Identity(x) }", 18, "string, which is the type of the input 'x'"),
        ("g (seq(float) x) => (int64 y) { y = SequenceLength(x) }", 18, "input 'x' is of ONNX's sequence_type"),
        ("g (float[2] x) => (float y) { y = Relu(z) }", 18, "'z' is read before it is made"),
        ("g (float[2] x) => (float y) { y = Relu(x) }", 999, "opset 999"),
        ("g (float[2] x, float[3] z) => (float y) { y = Add(x, z) }", 18, "Add in the node that makes"),
        ('g (float[2] x) => (float y) { y = own.F(x) } <domain: "own"> F (a) => (b) { b = own.F(a) }', 18, "not valid"),
    ],
)
def test_refusals(text, opset, message):
    with pytest.raises(StrettoError, match=message):
        stretto.compile(model(text, opset))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "no file"),
        (b"", "names no opset"),
        (b"version https://git-lfs", "LFS"),
        (b"\x08\x07:\xff\x01", "cut short"),
    ],
)
def test_files_that_are_no_model(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "model.ONNX").write_bytes(contents)
    with pytest.raises(StrettoError, match=message):
        stretto.compile(tmp_path / "model.ONNX")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_not_read(tmp_path, way):
    outside = tmp_path / "weights.bin"
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    path = with_external_data(tmp_path / "model", location)
    (path.parent / "weights.bin").rename(outside)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(StrettoError, match="leads out of the model's folder"):
        load(path)


def test_a_download_caches_links_are_followed(tmp_path):
    path = with_external_data(tmp_path / "blobs")
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(path.parent / name)
    assert_as_in_runtime(load(tmp_path / "snapshot/model.onnx"), path, random_inputs(pair(), batch=1, length=1))


def test_data_that_is_short_or_missing(tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(StrettoError, match="truncated"):
        load(path)
    data.unlink()
    with pytest.raises(StrettoError, match="Put that file there"):
        load(path)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(StrettoError, match=r"stretto\[onnx\]"):
        stretto.compile("model.onnx")
