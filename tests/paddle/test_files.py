"""Finding and reading a model's files, and the errors for bad ones. These need no Paddle."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

import stretto
from stretto import StrettoError
from stretto.frontends.paddle import is_paddle
from tests.harness import TF32, assert_same
from tests.paddle import recipes

pytestmark = pytest.mark.usefixtures("without_paddle")


@pytest.fixture
def folder(tmp_path):
    recipes.write("transformer_encoder", tmp_path / "my model")
    return tmp_path / "my model"


IDS = torch.arange(12).reshape(2, 6)


def edit(folder, change):
    """Rewrite the program after `change(ops)`."""
    document = json.loads((folder / "inference.json").read_text())
    change(document["program"]["regions"][0]["blocks"][0]["ops"])
    (folder / "inference.json").write_text(json.dumps(document))


def named(ops, name):
    return [op for op in ops if op["#"] == f"1.{name}"]


def test_every_way_to_name_a_model(folder):
    (folder / "config.json").write_text("{}")
    (folder / "inference.pdmodel").write_bytes(b"the same model in the legacy format")
    expected = stretto.from_paddle(folder)(IDS)
    for path in (f"{folder}/", folder / "inference", folder / "inference.json", folder / "inference.pdiparams"):
        assert is_paddle(path)
        assert torch.equal(stretto.from_paddle(path)(ids=IDS.numpy()), expected)
    assert not any(map(is_paddle, ("model.pt2", folder / "other", torch.nn.ReLU(), None)))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_reformatted_json(folder, encoding, newline):
    expected, path = stretto.from_paddle(folder)(IDS), folder / "inference.json"
    text = json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True)
    path.write_text(text, encoding=encoding, newline=newline)
    assert torch.equal(stretto.from_paddle(folder)(IDS), expected)


def test_it_is_a_plain_module(folder):
    module, other = stretto.from_paddle(folder), stretto.from_paddle(folder)
    other.load_state_dict({name: weight * 2 for name, weight in module.state_dict().items()})
    assert not torch.allclose(module(IDS), other(IDS))
    assert torch.equal(torch.export.export(module, (IDS,)).module()(IDS), module(IDS))


def test_inputs_by_example_position_and_name(folder):
    expected = stretto.from_paddle(folder)(IDS)
    fast = stretto.compile(folder, IDS.numpy()[:1], dynamic_shapes=({0: torch.export.Dim("batch", max=2)},))
    assert_same([fast(IDS), fast(ids=IDS)], [expected] * 2, TF32 * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"'ids' is int64\[-1, -1\].*no range.*MIN..MAX,MIN..MAX"),
        ({"shapes": {"x": "1,2"}}, r"names 'x'.*\['ids'\]"),
        ({"shapes": ["1,2,3"]}, r"saved for int64\[-1, -1\]"),
        ({"args": IDS.float()}, "is float32.*saved for int64"),
        ({"args": (IDS, IDS)}, "2 by position"),
        ({"args": (3,)}, "one tensor or NumPy array for each"),
    ],
)
def test_bad_inputs(folder, options, message):
    with pytest.raises(StrettoError, match=message):
        stretto.compile(folder, **options)


def test_all_unsupported_ops_are_listed_with_their_layers(folder):
    def rename(ops):
        for op in named(ops, "softmax") + named(ops, "layer_norm"):
            op["#"] += "_v9"

    edit(folder, rename)
    with pytest.raises(StrettoError) as error:
        stretto.from_paddle(folder)
    lines = {line.split(",")[0].strip(): line for line in str(error.value).splitlines()}
    assert "MultiHeadAttention" in lines["pd_op.softmax_v9"]
    assert "LayerNorm" in lines["pd_op.layer_norm_v9"]


@pytest.mark.parametrize(("index", "wrong"), [(0, {"#": "0.t_f16"}), (1, [-1, -1, 99]), (1, [-1])])
def test_results_are_checked_against_the_file(folder, index, wrong):
    edit(folder, lambda ops: named(ops, "embedding")[0]["O"][0]["TT"]["D"].__setitem__(index, wrong))
    with pytest.raises(StrettoError, match=r"pd_op.embedding in .*gives float32\[2, 6, 32\], but the file declares"):
        stretto.from_paddle(folder)(IDS)


def test_a_model_with_state_is_refused(folder):
    def accumulate(ops):
        add = next(op for op in named(ops, "add") if op["I"][1]["%"] in [p["O"]["%"] for p in ops if p["#"] == "p"])
        add["#"], add["I"] = "1.add_", add["I"][::-1]

    edit(folder, accumulate)
    with pytest.raises(StrettoError, match="overwrites the weight.*keeps state"):
        stretto.from_paddle(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("inference.json", lambda data: data[:900], "not valid JSON, or is cut short"),
        ("inference.json", lambda data: b"[" * 10**6, "not valid JSON"),
        ("inference.json", lambda data: b'{"hidden_size": 4}', "not a Paddle"),
        ("inference.json", lambda data: data.replace(b'"version":4', b'"version":5'), "version 5.*newest.* 4"),
        ("inference.json", lambda data: data.replace(b'"blocks"', b'"b"'), "damaged"),
        ("inference.pdiparams", lambda data: data[:-1], "truncated"),
        ("inference.pdiparams", lambda data: b"", "truncated.*weight 1 of"),
        ("inference.pdiparams", lambda data: data + data, "does not match.*bytes follow"),
        (
            "inference.pdiparams",
            lambda data: recipes.header("int32", [7]) + data,
            r"int32\[7\], not float32\[100, 32\]",
        ),
        ("inference.pdiparams", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_files(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(StrettoError, match=message):
        stretto.from_paddle(folder)


def test_a_huge_declared_weight_is_not_allocated(folder):
    program = folder / "inference.json"
    program.write_text(program.read_text().replace("[100,32]", f"[{2**50},32]"))
    (folder / "inference.pdiparams").write_bytes(recipes.header("float32", [2**50, 32]))
    with pytest.raises(StrettoError, match="truncated"):
        stretto.from_paddle(folder)


def test_wrong_paths(folder):
    def refused(path, message):
        with pytest.raises(StrettoError, match=message):
            stretto.compile(path, shapes=["1,2"])

    refused(folder.parent, "models in folders: 'my model'")
    refused(folder / "other.json", "no Paddle program at")
    refused(folder / "best.pdparams", "weights for training")
    shutil.copy(folder / "inference.json", folder / "second.json")
    refused(folder, "several models: 'inference.json', 'second.json'")
    refused(folder / "second.json", "there is no .*second.pdiparams")
    for path in folder.glob("*.json"):
        path.unlink()
    refused(folder, "holds no Paddle program")
    (folder / "inference.pdmodel").write_bytes(b"\n")
    refused(folder, r"legacy format.*stretto\[paddle\]")


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_fuzzed_programs_run_or_are_refused(tmp_path):
    (call,), chance = recipes.write("format_probe", tmp_path), random.Random(0)
    path, refusals = tmp_path / "inference.json", 0
    document = json.loads(path.read_text())
    # Not the loop, whose end a change could put off for ever.
    ops = [op for op in document["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] != "1.while"]
    for node, key in chance.sample(list(places(ops)), 400):
        before = node[key]
        node[key] = chance.choice([None, True, -1, 0, 3, 2**70, 0.5, "", "1.if", "1.relu_", [], [[]], {}, {"%": 7}])
        path.write_text(json.dumps(document))
        node[key] = before
        try:
            stretto.from_paddle(tmp_path)(**call)
        except StrettoError:
            refusals += 1
    assert 100 < refusals < 400


def test_fuzzed_weights_load_or_are_refused(tmp_path):
    recipes.write("format_probe", tmp_path)
    path, chance, refusals = tmp_path / "inference.pdiparams", np.random.RandomState(0), 0
    whole = path.read_bytes()
    for _ in range(300):
        at = chance.randint(len(whole))
        path.write_bytes(whole[:at] + chance.bytes(chance.randint(1, 3)) + whole[at + chance.randint(1, 3) :])
        try:
            stretto.from_paddle(tmp_path)
        except StrettoError:
            refusals += 1
    assert 150 < refusals < 300
