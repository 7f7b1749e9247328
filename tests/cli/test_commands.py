import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import stretto
from tests.cli import models
from tests.cli.conftest import MODELS, as_json, stretto_
from tests.harness import GPU, TF32, Fn, assert_same, sample
from tests.paddle import recipes

IDS, X = np.arange(6).reshape(2, 3), np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def expected():
    with torch.no_grad():
        return models.pair()(torch.tensor(IDS), torch.tensor(X))


def test_compile_a_factory_with_examples():
    report = as_json("compile", f"{MODELS}:linear", "-p", "FP16")
    assert (report["file"], report["precision"], len(report["engines"])) == ("linear.stretto", "fp16", 1)
    assert report["bytes"] == Path("linear.stretto").stat().st_size
    assert as_json("run", "linear.stretto", "--random")["outputs"][0]["shape"] == [2, 2]


def test_compile_with_trtexecs_flags():
    ends = "--minShapes=ids:1x1,x:1x4", "--optShapes=ids:2x3,x:2x4", "--max-shapes", "ids:4x6,x:4x4"
    as_json("compile", f"{MODELS}:pair", *ends, "--no-buckets")
    assert_same(stretto.load("pair.stretto")(torch.tensor(IDS), torch.tensor(X)), expected(), TF32)


def test_compile_a_file_of_code_with_example_arrays():
    Path("my net.py").write_text("import torch\nnet = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Tanh())\n")
    np.save("x.npy", X)
    report = as_json("compile", "my net.py:net", "-i", "x.npy", "--shapes", '{"input": "1..9,4"}')
    assert (report["inputs"], report["fallbacks"]) == (["input: float32[1..9, 4]"], [])


def test_an_exported_program_is_verified_against_its_own_file(monkeypatch):
    model, args = models.linear()
    torch.export.save(torch.export.export(model, args, dynamic_shapes=[{0: torch.export.Dim("n", max=8)}]), "a.pt2")
    assert as_json("compile", "a.pt2", "-s", "input=1..4,3")["inputs"] == ["input: float32[1..4, 3]"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert as_json("verify", "../a.stretto")["ok"]


def test_specialized_sizes_are_verified_too():
    report = as_json("compile", f"{MODELS}:linear", "-s", "n=1..8,3", "--specialize", "n = 5")
    assert len(report["engines"]) == 2
    calls = as_json("verify", "linear.stretto", f"{MODELS}:linear")["calls"]
    assert "input: float32[5, 3]" in [call["inputs"] for call in calls]


def test_eight_bits_take_their_scales_from_files():
    for name in "ab":
        np.save(f"{name}.npy", sample(16, 256).numpy())
    words = ["compile", f"{MODELS}:wide", "-i", "a.npy", "-p", "int8"]
    report = as_json(*words, "--calibration", "a.npy", "--calibration", "b.npy")
    assert report["notes"] == ["1 of 1 linear layers run in int8"]
    assert "calibration" in stretto_(*words, status=2).stderr


def test_tuning_needs_a_gpu():
    words = ["compile", f"{MODELS}:linear", "--tune"]
    if GPU:
        assert as_json(*words)["notes"][-1].startswith("Tuned: ")
    else:
        assert "no usable one" in stretto_(*words, status=2).stderr


def test_a_paddle_folder():
    (call, *_) = recipes.write("format_probe", "probe")
    np.savez("in.npz", **call)
    assert as_json("compile", "probe/inference.json", "-i", "in.npz")["file"] == "probe.stretto"
    assert as_json("verify", "probe.stretto", "-i", "in.npz")["ok"]
    assert as_json("run", "probe.stretto", "in.npz")["outputs"]


def test_a_transformers_folder():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertForSequenceClassification(BertConfig(vocab_size=9, max_position_embeddings=16, **sizes)).save_pretrained("bert")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    assert as_json("compile", "hf:bert")["inputs"] == [f"{name}: int64[1..8, 1..16]" for name in names]
    assert as_json("verify", "bert.stretto")["ok"]
    assert [output["name"] for output in as_json("run", "bert.stretto", "--random")["outputs"]] == ["logits"]


def _files(**arrays):
    for name, array in arrays.items():
        np.save(f"{name}.npy", array)


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda: _files(a=IDS, b=X), ["a.npy", "b.npy"]),
        (lambda: _files(a=IDS, b=X), ["x=b.npy", "-i", "a.npy"]),
        (lambda: _files(a=IDS.astype(">i4"), **{"lr=1": np.asfortranarray(X, np.float64)}), ["a.npy", "lr=1.npy"]),
        (lambda: np.savez("in.npz", IDS, X), ["in.npz"]),
        (lambda: np.savez_compressed("in.npz", x=X, labels=IDS, ids=IDS.astype(float)), ["in.npz"]),
        (lambda: safetensors.numpy.save_file({"x": X, "ids": IDS}, "IN.SAFETENSORS"), ["IN.SAFETENSORS"]),
    ],
)
def test_inputs_as_people_save_them(pair, save, words):
    save()
    stretto_("run", pair, *words, "-o", "out.npz")
    assert_same({name: torch.tensor(x) for name, x in np.load("out.npz").items()}, expected(), TF32)


def test_outputs(split):
    np.savez("in.npz", ids=IDS, x=X.astype(float))
    result = as_json("run", split, "in.npz", "-o", "out.safetensors")
    assert_same(dict(sorted(safetensors.torch.load_file("out.safetensors").items())), expected(), TF32)
    assert result["outputs"][1]["mean"] == pytest.approx(1, 1e-3)
    assert "Input 'x' is float64, and the model takes float32, so it is converted." in result["warnings"]


def test_ints_scalars_and_nan():
    model = Fn(lambda x, n: (x / x) * n)
    dims = {"x": None, "n": torch.export.Dim("n", min=2, max=9)}
    stretto.compile(model, (torch.ones(()), 3), dynamic_shapes=dims).save("m.stretto")
    _files(x=np.float32(2), zero=np.float32([0]), n=7)
    stretto_("run", "m.stretto", "x.npy", "n.npy", "-o", "y.npy")
    assert np.load("y.npy") == pytest.approx(7)
    assert as_json("run", "m.stretto", "zero.npy", "n.npy")["outputs"][0]["shape"] == []


def test_verify(pair):
    assert "agrees with its source" in stretto_("verify", pair, f"{MODELS}:pair").stdout
    np.savez("in.npz", ids=IDS, x=X)
    result = as_json("verify", pair, f"{MODELS}:retrained", "-i", "in.npz", status=1)
    assert (result["ok"], len(result["calls"]), result["culprit"]["module"]) == (False, 1, "mix")


def test_the_flag_that_verify_gives_cures_an_overflow():
    words = ["compile", f"{MODELS}:loud", "-s", "1..64,3", "-p", "fp16"]
    stretto_(*words)
    assert as_json("verify", "loud.stretto", f"{MODELS}:loud", status=1)["calls"][-1]["error"] is None
    flags = stretto_("verify", "loud.stretto", f"{MODELS}:loud", status=1).stdout.split("Compile with ")[1].split()
    stretto_(*words, *flags)
    stretto_("verify", "loud.stretto", f"{MODELS}:loud")


def test_ops():
    assert "aten.conv2d.default" in as_json("ops", "torch.ops.aten.CONV")["ops"]["convolution"]
    assert "0 ops" in stretto_("ops", "[/nothing]").stdout


@pytest.mark.gpu
def test_bench(pair):
    rows = as_json("bench", pair, "--calls", 5, "--against", f"{MODELS}:pair")["results"]
    assert [row["label"] for row in rows] == ["smallest", "tuned", "largest"]
    assert all(0 < row["median_ms"] <= row["p99_ms"] and row["pytorch_median_ms"] > 0 for row in rows)
    assert "Median" in stretto_("bench", pair, "--calls", 5).stdout


MISTAKES = [
    ("compile missing.pt2", "no model 'missing.pt2'"),
    ("compile empty.npy", "empty.npy"),
    ("compile timm:no_such_net", "timm cannot load 'no_such_net'"),
    ("compile no_such_module:net", "does not import"),
    (f"compile {MODELS}:absent", "no attribute 'absent'"),
    (f"compile {MODELS}:broken", "KeyError: 'weights' ("),
    ("compile builtins:int", "Pass an `nn.Module`"),
    (f"compile {MODELS}:pair", "--shape"),
    (f"compile {MODELS}:pair -s ids=2,3 -s y=2,4", "none of the model's inputs"),
    (f"compile {MODELS}:loud -s 8..1,3", "--shape for input 'input', dimension 0"),
    (f"compile {MODELS}:scripted", "is TorchScript"),
    (f"compile {MODELS}:scripted -s 1..4,3", "is TorchScript"),
    (f"compile {MODELS}:linear --maxShapes=input:4x3", "Give its min, opt and max"),
    (f"compile {MODELS}:linear --optShapes=input:4x3 -s 4,3", "keep one"),
    (f"compile {MODELS}:linear -p fp61", "--precision is 'fp61'"),
    (f"compile {MODELS}:linear --no-fallback --in-pytorch aten.linear", "With --no-fallback"),
    (f"compile {MODELS}:linear -o absent/m.stretto", "folder does not exist"),
    (f"compile {MODELS}:linear --specialize 4", "--specialize is '4'"),
    ("inspect ids.npy", "Cannot load 'ids.npy'"),
    ("inspect PAIR --html PAIR", "would be lost"),
    ("run absent.stretto --random", "Cannot load 'absent.stretto'"),
    ("run PAIR", "--random"),
    ("run PAIR ids.npy", "takes ids, x, but the files hold an unnamed array"),
    ("run PAIR ids.npy absent.npy", "no file 'absent.npy'"),
    ("run PAIR ids.npy empty.npy", "does not load as arrays"),
    ("run PAIR ids.npy cut.npy", "does not load as arrays"),
    ("run PAIR ids.npy objects.npy", "Python objects"),
    ("run PAIR ids.npy words.npy", "does not load as arrays"),
    ("run PAIR x.npy x.npy", "cannot hold its values"),
    ("run PAIR ids.npy huge.npy", "cannot hold its values"),
    ("run PAIR ids.npy ids.npy", "dimension 1 is 3, but must be 4"),
    ("run PAIR x=x.npy x=x.npy", "given twice"),
    ("run PAIR ids.npy x.npy -o x.npy", "would be lost"),
    ("run PAIR ids.npy x.npy -o out.csv", "End it in one of"),
    ("run PAIR ids.npy x.npy -o out.npy", "Write a .npz"),
    ("verify PAIR", f"{MODELS}:pair`"),
    ("export PAIR", "one of --plan"),
    ("export PAIR --triton x.npy", "x.npy"),
    ("export PAIR --triton models --name ../up", "cannot call a model"),
    *[("bench PAIR", "no usable one"), ("inspect PAIR --profile", "no usable one")] * (not GPU),
]


@pytest.mark.parametrize(("line", "message"), MISTAKES)
def test_a_mistake_gets_one_message_and_leaves_nothing(pair, line, message):
    _files(ids=IDS, x=X, objects=np.array([{}]), words=np.array(["a"]), huge=X.astype(float) * 1e60)
    Path("empty.npy").touch()
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    before = {path: path.read_bytes() for path in [pair, *Path().iterdir()]}
    assert message in as_json(*(pair if word == "PAIR" else word for word in line.split()), status=2)["error"]
    assert before == {path: path.read_bytes() for path in [pair, *Path().iterdir()]}


def test_an_interrupt():
    Path("slow.py").write_text("def net():\n    raise KeyboardInterrupt\n")
    assert "Interrupted" in stretto_("compile", "slow:net", status=130).stderr


def test_help_needs_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; from stretto.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "compile", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "--precision" in done.stdout, done.stderr
    done = subprocess.run([sys.executable, "-c", code, "doctor"], capture_output=True, text=True)
    assert done.returncode == 1 and "does not import" in done.stdout, done.stderr
