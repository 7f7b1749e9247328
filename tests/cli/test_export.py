import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stretto
from stretto.archive import format as saved_file
from stretto.integrations.triton_server import repository
from stretto.targets.tensorrt import library
from tests.cli import models
from tests.cli.conftest import as_json, stretto_
from tests.harness import TF32, Fn, assert_same


def config(path):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    parsed = text_format.Parse(Path(path).read_text(), schema.ModelConfig())
    ports = [(p.name, schema.DataType.Name(p.data_type), list(p.dims)) for p in (*parsed.input, *parsed.output)]
    return parsed, ports


def test_a_plan_and_its_description(pair):
    stretto_("export", pair, "--plan", "pair.plan")
    described = json.loads(Path("pair.plan.json").read_text())
    assert Path("pair.plan").read_bytes() == saved_file.read(pair).program.variants[0].steps[0].plan
    ids = next(port for port in described["inputs"] if port["argument"] == "ids")
    assert [ids[key] for key in ("dtype", "shape", "min", "opt", "max")] == ["int64", [-1, -1], [1, 1], [2, 6], [4, 6]]
    assert [(port["result"], port["sizes"]) for port in described["outputs"]] == [
        ("scores", ["batch", 4]), ("total", ["batch"]),
    ]  # fmt: skip


def test_a_plan_may_keep_the_models_own_names():
    def model(**given):
        return {"scores/0:0": given["image:0"].relu(), "mask": given["mask"] + 1}

    examples = {"image:0": torch.randn(2, 3), "mask": torch.randn(2)}
    fast = stretto.compile(Fn(model), (), examples, shapes={"image:0": "1..4,3"}, buckets=False)
    fast.save("net.stretto")
    described = as_json("export", "net.stretto", "--plan", "net.plan", "--keep-names")
    names = [port["name"] for port in (*described["inputs"], *described["outputs"])]
    assert names == ["image:0", "mask", "scores/0:0", "mask_"]
    plan = Path("net.plan").read_bytes()
    assert all(name.encode() in plan for name in names) and b"input0" not in plan
    fast.save("bare.stretto", portable=False)
    assert "no layers" in as_json("export", "bare.stretto", "--plan", "bare.plan", "--keep-names", status=2)["error"]


@pytest.mark.gpu
@pytest.mark.parametrize("names", [[], ["--keep-names"]])
def test_the_plan_runs_from_its_description_alone(pair, names):
    described = as_json("export", pair, "--plan", "pair.plan", *names)
    trt = library.load(library.choose(True))
    runtime = trt.api.Runtime(trt.logger)
    engine = runtime.deserialize_cuda_engine(Path("pair.plan").read_bytes())
    kernels = trt.new_kernel_cache(engine)
    context, _config = trt.new_context(engine, kernels)
    inputs, outputs = {"ids": torch.randint(10, (3, 5)).cuda(), "x": torch.randn(3, 4).cuda()}, {}
    for port in described["inputs"]:
        context.set_input_shape(port["name"], inputs[port["argument"]].shape)
        context.set_tensor_address(port["name"], inputs[port["argument"]].data_ptr())
    for port in described["outputs"]:
        outputs[port["result"]] = torch.empty(tuple(context.get_tensor_shape(port["name"])), device="cuda")
        context.set_tensor_address(port["name"], outputs[port["result"]].data_ptr())
    memory = torch.empty(engine.device_memory_size_v2 + 256, dtype=torch.uint8, device="cuda")
    context.set_device_memory(memory.data_ptr(), memory.numel())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    assert_same(outputs, models.pair().cuda()(**inputs), TF32)


def test_no_plan_for_a_model_with_fallbacks(split):
    assert "aten.softmax" in as_json("export", split, "--plan", "p.plan", status=2)["error"]
    assert not list(Path().iterdir())


def test_a_triton_repository_grows_by_versions(split):
    assert [as_json("export", split, "--triton", "models")["version"] for _ in range(2)] == [1, 2]
    parsed, ports = config("models/split/config.pbtxt")
    assert (parsed.name, parsed.backend, parsed.max_batch_size) == ("split", "python", 0)
    assert ports == [
        ("ids", "TYPE_INT64", [-1, -1]), ("x", "TYPE_FP32", [-1, 4]),
        ("scores", "TYPE_FP32", [-1, 4]), ("total", "TYPE_FP32", [-1]),
    ]  # fmt: skip
    assert Path("models/split/2/model.stretto").read_bytes() == split.read_bytes()
    assert "differs" in as_json("export", split, "--triton", "models", "--batching", status=2)["error"]
    assert sorted(path.name for path in Path("models/split").iterdir()) == ["1", "2", "config.pbtxt"]


def test_only_a_classic_plan_goes_to_the_tensorrt_back_end(pair):
    program = replace(saved_file.read(pair).program, tensorrt=library.CLASSIC)
    repository.write(Path("models"), "pair", pair, program, [], True, [])
    parsed, ports = config("models/pair/config.pbtxt")
    assert (parsed.backend, parsed.max_batch_size, parsed.HasField("dynamic_batching")) == ("tensorrt", 4, True)
    assert [name for name, _, _ in ports] == ["input0", "input1", "output0", "output1"]
    assert parsed.output[1].HasField("reshape") and Path("models/pair/1/model.plan").exists()
    assert not repository.is_native(replace(program, tensorrt=library.RTX))


def test_odd_names_and_types_still_parse():
    model = Fn(lambda batch: {'a" }\n': batch["x y"].sum(), "rows": batch["x y"].shape[0], "no": None})
    stretto.compile(model, ({"x y": torch.ones(2, dtype=torch.bfloat16)},), shapes=["1..4"]).save("odd.stretto")
    stretto_("export", "odd.stretto", "--triton", "models", "--allow-op", 'my"lib')
    parsed, ports = config("models/odd/config.pbtxt")
    assert [port[1:] for port in ports] == [("TYPE_FP32", [-1]), ("TYPE_FP32", [1]), ("TYPE_INT64", [1])]
    assert ports[0][0] == "batch.x.y" and parsed.parameters["allow_ops"].string_value == 'my"lib'
    assert "cannot batch" in as_json("export", "odd.stretto", "--triton", "other", "--batching", status=2)["error"]


def test_scalars_and_empty_tensors_keep_to_tritons_rules():
    stretto.compile(Fn(lambda x, gain: (x.sum() * gain, x[:0] + 1)), (torch.ones(2), torch.ones(()))).save("m.stretto")
    stretto_("export", "m.stretto", "--triton", "models")
    parsed, ports = config("models/m/config.pbtxt")
    assert [dims for _, _, dims in ports] == [[2], [1], [1], [-1]]
    assert not any(port.HasField("reshape") for port in (*parsed.input, *parsed.output))
    assert not repository.is_native(replace(saved_file.read("m.stretto").program, tensorrt=library.CLASSIC))


def test_the_python_back_end_joins_requests(split, monkeypatch):
    """Triton's own module exists only inside the server, so these few functions stand in for it."""
    server = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: SimpleNamespace(to_dlpack=request[name].__dlpack__),
        Tensor=SimpleNamespace(from_dlpack=lambda name, capsule: (name, torch.from_dlpack(capsule))),
        TritonError=str,
        InferenceResponse=lambda output_tensors, error=None: error or dict(output_tensors),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", server)
    stretto_("export", split, "--triton", "models", "--batching")
    served = runpy.run_path("models/split/1/model.py")["TritonPythonModel"]()
    place = {"model_repository": "models/split", "model_version": "1", "model_instance_kind": "CPU"}
    served.initialize({"model_config": '{"max_batch_size": 4}', **place})
    shapes = [(1, 3), (1, 5), (2, 3), (1, 7)]
    requests = [{"ids": np.random.randint(10, size=s), "x": np.random.randn(s[0], 4).astype("f4")} for s in shapes]
    *answers, refusal = served.execute(requests)
    for request, answer in zip(requests, answers, strict=False):
        assert_same(answer, models.pair()(**{name: torch.tensor(x) for name, x in request.items()}), TF32)
    assert "range 1..6" in refusal
