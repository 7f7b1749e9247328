import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import stretto
from stretto.compiled import runner_of
from stretto.program.signature import Signature
from stretto.runtime import engine, plans, workspace
from stretto.runtime.cuda_graph import CudaGraph
from tests.harness import DEVICE, TF32, Fn, assert_same, sample


def model_function(x):
    return (x * 2 + 1).tanh() - x.mean(0)


@pytest.fixture(scope="module")
def fast():
    return stretto.compile(Fn(model_function), (sample(4, 6),), shapes=["0..64,6"])


@pytest.fixture(scope="module")
def network():
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64), nn.LayerNorm(64)).to(DEVICE).eval()
    return model.requires_grad_(False), stretto.compile(model, shapes=["1..512@8,64"])


def count_launches(monkeypatch):
    launches, launch = [], CudaGraph.launch
    monkeypatch.setattr(CudaGraph, "launch", lambda graph, stream: launches.append(launch(graph, stream)))
    return launches


def test_a_later_call_leaves_earlier_outputs_alone(fast):
    inputs = [sample(4, 6).to(DEVICE) for _ in range(5)]
    assert_same([fast(x) for x in inputs], [model_function(x) for x in inputs])


def test_strided_misaligned_and_empty_inputs(fast):
    base = sample(200).to(DEVICE)
    views = [
        base[1:25].view(4, 6),
        base[:30].view(6, 5).T,
        base[3:75:2].view(6, 6),
        base[:6].expand(7, 6),
        base[:0].view(0, 6),
    ]
    for x in views * 3:  # Launched, captured and replayed.
        assert_same(fast(x), model_function(x))


def test_results_come_back_as_the_inputs_came(fast):
    x = sample(3, 6)
    assert fast(x).device.type == "cpu"
    assert fast(x.to(DEVICE)).device.type == DEVICE.type
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    for array in (x.numpy(), x.numpy()[::-1].copy()[::-1], frozen, x.numpy().astype(">f4"), np.asfortranarray(x)):
        assert_same(torch.from_numpy(fast(array)), model_function(x))


def test_any_autograd_mode(fast):
    x = sample(9, 6).to(DEVICE)
    for _ in range(3):
        with torch.inference_mode():
            assert_same(fast(x.clone()), model_function(x))
    result = fast(x.clone().requires_grad_())
    assert not result.requires_grad
    assert_same(result, model_function(x))


def test_threads_at_mixed_shapes(network):
    model, fast = network

    def work(seed):
        stream = torch.cuda.Stream() if DEVICE.type == "cuda" and seed % 2 else None
        with torch.cuda.stream(stream):
            for index in range(40):
                x = torch.randn(1 + (seed + index) % 5 * 100, 64, device=DEVICE)
                assert_same(fast(x), model(x), TF32)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.gpu
def test_engines_run_on_the_callers_stream(network):
    model, fast = network
    stream, x = torch.cuda.Stream(), torch.zeros(7, 64, device="cuda")
    errors = []
    for _ in range(6):  # Launched, captured, replayed, and recorded whole.
        source = torch.randn_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # Work on any other stream would read `x` too early.
            result = fast(x.copy_(source))
        stream.synchronize()
        errors.append((result - model(source)).abs().max().item())
    assert max(errors) < TF32, errors


@pytest.mark.gpu
@pytest.mark.parametrize("buckets", [True, False])
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_calls_at_many_sizes_queue_up_on_a_busy_gpu(network, cuda_graphs, buckets):
    model = network[0]
    fast = stretto.compile(model, shapes=["1..512,64"], cuda_graphs=cuda_graphs, buckets=buckets)
    inputs = [torch.randn(size, 64, device="cuda") for size in (40, 1, 300)] * 6
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        results = [(torch.cuda._sleep(50_000_000), fast(x))[1] for x in inputs]
    torch.cuda.synchronize()
    errors = [float((result - model(x)).abs().max()) for x, result in zip(inputs, results, strict=True)]
    assert max(errors) < TF32, errors


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_repeated_shape_is_one_graph_launch(cuda_graphs, monkeypatch):
    x = sample(4, 6).cuda()
    fast = stretto.compile(Fn(model_function), (x,), cuda_graphs=cuda_graphs)
    fast(x)
    launches = count_launches(monkeypatch)
    assert_same(fast(x), model_function(x))
    assert len(launches) == cuda_graphs


@pytest.mark.gpu
def test_the_graphs_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_GRAPHS", 2)
    fast = stretto.compile(Fn(lambda x: x + 1), shapes=["1..64,262144"], buckets=False)
    held = []
    for size in range(30, 24, -1):
        x = torch.randn(size, 262144)
        for _ in range(20):
            assert torch.equal(fast(x), x + 1)
        held.append(torch.cuda.memory_allocated())
    assert max(held[2:]) <= held[1]


@pytest.mark.gpu
def test_a_context_that_changes_shape_often_is_replaced_ever_more_rarely(network, monkeypatch):
    model, made, make = network[0], [], plans.Context
    fast = stretto.compile(model, shapes=["1..512@8,64"], cuda_graphs=False, specialize=False)
    inputs = [sample(rows, 64).cuda() for rows in (3, 40)]
    monkeypatch.setattr(plans, "Context", lambda plan: made.append(calls) or make(plan))
    for calls in range(9000):
        result = fast(inputs[calls % 2])
        if made and made[-1] == calls:
            assert_same(result, model(inputs[calls % 2]), TF32)
    lives = np.diff(made)
    assert len(lives) >= 3
    assert engine.MIN_RESHAPES < lives[0] < lives[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("buckets", [True, False])
def test_a_call_inside_the_callers_own_graph(buckets):
    model, fast = model_function, stretto.compile(Fn(model_function), shapes=["1..64,64"], buckets=buckets)
    x, graph = torch.randn(11, 64, device="cuda"), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    fast(torch.randn(30, 64, device="cuda"))
    x.normal_()
    graph.replay()
    assert_same(result, model(x), TF32)


@pytest.mark.gpu
def test_a_thread_that_has_never_used_cuda(fast):
    x, results = sample(13, 6), []
    for _ in range(4):
        thread = threading.Thread(target=lambda: results.append(fast(x)))
        thread.start()
        thread.join()
    assert_same(results, [model_function(x)] * 4)


@pytest.mark.gpu
@pytest.mark.parametrize("buckets", [True, False])
def test_every_small_size_is_right_when_replayed(network, buckets):
    model = network[0]
    fast = stretto.compile(model, shapes=["1..512@8,64"], buckets=buckets)
    inputs = [torch.randn(size, 64, device="cuda") for size in range(1, 13) for _ in range(3)]
    assert_same([fast(x) for x in inputs], [model(x) for x in inputs], TF32)


@pytest.mark.gpu
def test_inputs_that_alternate_between_addresses(network):
    model, fast = network
    inputs = [torch.empty(size, 64, device="cuda") for size in (33, 33, 200, 33)]
    pairs = [(fast(x.normal_()), model(x)) for x in inputs * 8]
    assert_same(*zip(*pairs, strict=True), TF32)


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [None, ["n=1..40,6", "n,6"]])
def test_a_repeated_layout_is_not_checked_again(shapes, monkeypatch):
    class Model(nn.Module):
        def forward(self, x, y, scale=2):
            return {"sum": x - scale * y, "rows": len(x), "top": y.amax(0)}

    model, kept = Model(), []
    fast = stretto.compile(model, (sample(5, 6), sample(5, 6)), shapes=shapes)

    def fresh():
        kept.append(torch.randn(5, 6, device="cuda"))
        return kept[-1]

    calls = [
        lambda x, y: ((x, x), {}),  # Which of the two is which cannot be learnt from this one.
        lambda x, y: ((x, y), {}),
        lambda x, y: ((), {"y": y, "x": x}),
        lambda x, y: ((x.T.contiguous().T, y), {"scale": 2}),
        lambda x, y: ((torch.complex(y, x).conj().imag, y), {}),
        lambda x, y: ((x.requires_grad_(), y), {}),
    ]
    checked, real = [], Signature.flatten
    monkeypatch.setattr(Signature, "flatten", lambda *args: checked.append(1) or real(*args))
    for call, is_checked in zip(calls, (True, False, False, False, False, True), strict=True):
        for _ in range(4):
            checked.clear()
            kept.append(given := call(fresh(), fresh()))
            assert_same(result := fast(*given[0], **given[1]), model(*given[0], **given[1]))
        assert bool(checked) == is_checked
        assert not result["sum"].requires_grad
    with pytest.raises(stretto.StrettoError, match="'scale'"):
        fast(fresh(), fresh(), scale=3)


@pytest.mark.gpu
def test_a_call_with_fallbacks_and_updates_is_one_graph_launch(monkeypatch):
    def model(x, total):
        total.add_(x)
        return (torch.softmax(x * 2, 1) @ total.T).relu()

    x, total = sample(5, 6).cuda(), torch.zeros(5, 6, device="cuda")
    fast = stretto.compile(Fn(model), (x, total), in_pytorch=["aten.softmax"])
    assert len(fast.report.engines) == 2
    launches, expected_total = count_launches(monkeypatch), total.clone()
    for _ in range(8):
        launches.clear()
        assert_same((fast(x.normal_(), total), total), (model(x, expected_total), expected_total), TF32)
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [None, ["n=1..40,6", "n,6"]])
def test_several_steps_are_one_graph_launch_at_new_addresses_too(shapes, monkeypatch):
    def model(x, y):
        return torch.softmax(x * 2, 1) - y

    fast = stretto.compile(Fn(model), (sample(5, 6), sample(5, 6)), shapes=shapes, in_pytorch=["aten.softmax"])
    launches, kept = count_launches(monkeypatch), []
    calls = [
        (lambda x, y: ((x, x), {}), 2),  # Which of the two is which cannot be learnt from this one.
        (lambda x, y: ((x, y), {}), 1),
        (lambda x, y: ((y, y), {}), 1),
        (lambda x, y: ((), {"y": y, "x": x}), 1),
        (lambda x, y: ((x.T.contiguous().T, y), {}), 2),
    ]
    for call, expected in calls:
        for _ in range(6):
            launches.clear()
            kept.append(pair := (sample(5, 6).cuda(), sample(5, 6).cuda()))
            kept.append(given := call(*pair))
            assert_same(fast(*given[0], **given[1]), model(*given[0], **given[1]))
        assert len(launches) == expected


@pytest.mark.gpu
def test_inputs_at_new_addresses_are_still_written():
    def model(x, total):
        return torch.softmax(total.add_(x) * 2, 1) + 1

    fast = stretto.compile(Fn(model), (sample(5, 6), sample(5, 6)), in_pytorch=["aten.softmax"])
    for x, total in [(sample(5, 6).cuda(), sample(5, 6).cuda()) for _ in range(8)]:
        expected = total.clone()
        assert_same((fast(x, total), total), (model(x, expected), expected))


@pytest.mark.gpu
def test_a_fallback_that_waits_for_the_gpu_is_not_recorded():
    def model(x):
        return torch.linalg.inv(x + 4 * torch.eye(5, device=x.device)) + 1

    x = sample(5, 5).cuda()
    fast = stretto.compile(Fn(model), (x,), in_pytorch=["aten.linalg_inv"])
    for _ in range(8):
        assert_same(fast(x.uniform_()), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"shapes": ["1..512,64"]}, {"shapes": ["1..512,64"], "buckets": False}])
def test_a_call_does_not_wait_for_one_on_another_stream(network, options, monkeypatch):
    model, x = network[0], torch.randn(9, 64, device="cuda")
    fast, makers, context = stretto.compile(model, (x,), **options), set(), plans.Context
    busy, free = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    monkeypatch.setattr(plans, "Context", lambda plan: makers.add(threading.current_thread()) or context(plan))
    for _ in range(20):  # By the last round, nothing is left to record.
        with torch.cuda.stream(busy):
            torch.cuda._sleep(1_000_000_000)
            first = fast(x)
        with torch.cuda.stream(free):
            second = fast(x)
        free.synchronize()
        overtook = not busy.query()
        busy.synchronize()
        assert_same([first, second], [model(x)] * 2, TF32)
    assert overtook and len(runner_of(fast).workspaces) == 2
    if "buckets" not in options:  # The dynamic engine takes a context for each shape that comes back.
        assert makers and threading.current_thread() not in makers


@pytest.mark.gpu
def test_graphs_of_whole_calls_share_their_memory():
    def model(x):
        return torch.softmax(x[:, :, None] * x[:, None], 2).sum(1)

    fast = stretto.compile(Fn(model), shapes=["1..16,1024"], in_pytorch=["aten.softmax"])
    inputs, reserved = [torch.randn(16, 1024, device="cuda") for _ in range(6)], []
    for x in inputs:
        for _ in range(8):
            assert_same(fast(x), model(x))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 32 << 20  # Each graph has two tensors of 64 MiB between its steps.
    assert_same([fast(x.normal_()) for x in inputs], [model(x) for x in inputs])


@pytest.mark.gpu
def test_calls_that_update_buffers_stay_in_order_across_streams():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(6))

        def forward(self, x):
            return self.total.mul_(2).add_(x.sum(0)) + 0

    model = Total().eval()
    fast, inputs = stretto.compile(model, shapes=["1..9,6"]), [sample(n, 6).cuda() for n in (2, 9, 4, 1)]
    torch.cuda.synchronize()
    results = []
    for index, x in enumerate(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000 * (4 - index))
            results.append(fast(x))
    torch.cuda.synchronize()
    assert_same(results, [model(x.cpu()) for x in inputs])


@pytest.mark.gpu
def test_a_first_call_on_a_busy_stream_finds_everything_prepared(network, monkeypatch):
    model = network[0]
    fast, x = stretto.compile(model, shapes=["1..512,64"]), torch.randn(9, 64, device="cuda")
    monkeypatch.setattr(plans, "Context", None)
    torch.cuda._sleep(500_000_000)
    assert_same(fast(x), model(x), TF32)
