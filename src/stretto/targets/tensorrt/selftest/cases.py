"""One small graph for each kind of layer and mode, with inputs that include the awkward values."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stretto.graph.sizes import Symbol
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import control, sampling
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

RECORDED = Path(__file__).with_name("recorded.npz")
"""The bytes that TensorRT gave on a GPU for each output of each case, under its `key`."""
F32, F16, BF16, I64, I32 = torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32
INF, NAN = math.inf, math.nan
EXACT = 0.0
ROUNDING = {F32: 2e-6, F16: 2e-3, BF16: 1.6e-2}
TF32 = 4e-3
N = Symbol("n", 0, 16, 5)
POINT = {"n": 7}


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: tuple[torch.Tensor, ...]
    tolerance: float | None
    """Relative and absolute. None allows a few roundings of the result's type."""
    undefined: tuple[int, ...]
    """The flat positions at which the result depends on the order that a kernel works in."""

    @property
    def digest(self) -> str:
        """Changes with the question, so that an old answer is never compared with a new one."""
        ops = [layer.op for layer in self.graph.layers]
        weights = [op.data.tobytes() for op in ops if isinstance(op, layers.Constant)]
        question = ops, weights, [x.tolist() for x in self.inputs]
        return hashlib.sha256(repr(question).encode()).hexdigest()[:8]


CASES: dict[str, Case] = {}


def key(name: str, output: int) -> str:
    return f"{name}; {CASES[name].digest}; {output}"


def as_bytes(x: torch.Tensor) -> Bytes:
    return (
        x.flatten().contiguous().view(torch.uint8).numpy() if x.numel() else torch.empty(0, dtype=torch.uint8).numpy()
    )


def described(x: torch.Tensor) -> Tensor:
    return Tensor(DType(str(x.dtype).removeprefix("torch.")), tuple(x.shape))


def constant(x: torch.Tensor) -> layers.Constant:
    return layers.Constant(described(x).dtype, tuple(x.shape), as_bytes(x))


def case(
    name: str, op: Op, *inputs: torch.Tensor, weights: Sequence[torch.Tensor] = (), tolerance: float | None = None,
    dynamic: bool = False, undefined: Iterable[int] = (),
) -> None:  # fmt: skip
    """`op` on `inputs`, then on constant `weights`. If `dynamic`, one more input gives the size `N`."""
    given = tuple(map(described, inputs))
    constants = [Layer.of(constant(weight), (), "") for weight in weights]
    layer = Layer.of(op, (*given, *(made.outputs[0] for made in constants)), "")
    if dynamic:
        given, inputs = (*given, Tensor(DType.FLOAT32, (N,))), (*inputs, torch.zeros(POINT["n"]))
    name = " ".join([type(op).__name__, name, *(str(t.dtype) for t in given[:1])]).replace("  ", " ")
    assert name not in CASES, name
    CASES[name] = Case(Graph(given, (*constants, layer), layer.outputs), inputs, tolerance, tuple(undefined))


def noise(*shape: int, dtype: torch.dtype = F32, seed: int = 1) -> torch.Tensor:
    """Numbers from -2 to 2 that are the same in every release of PyTorch."""
    index = torch.arange(math.prod(shape)) + 1000 * seed
    whole = ((index * index * 7919 + index * 104729) % 8191 - 4095).reshape(shape)
    return (
        (whole / 2048).to(dtype) if dtype.is_floating_point else whole > 0 if dtype == torch.bool else whole.to(dtype)
    )


def pairs(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two vectors that hold every pair of the values."""
    return values.repeat_interleave(len(values)), values.repeat(len(values))


EDGES = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 1e-4, -20.0, 90.0, -90.0])
FEW_EDGES = torch.tensor([NAN, INF, -INF, 0.0, 1.0, -1.0, 0.5, -2.0, 3.0])
LARGE = torch.tensor([2**53 + 1, 2**53, -(2**55) - 3, 2**31, -(2**31) - 1, 2**32 + 1, 7, -7, 2, -1])
SPOTTED = noise(1, 1, 6, 8).flatten().index_fill(0, torch.tensor([0, 11, 29, 47]), NAN).reshape(1, 1, 6, 8)


def _sources() -> None:
    for x in (EDGES, EDGES.half(), EDGES.bfloat16(), LARGE, noise(5, dtype=torch.bool), noise(5, dtype=I32)):
        case(str(x.dtype), constant(x), tolerance=EXACT)
    for name, size in {"floor": (3 - N) // 3, "mod": (3 - N) % 5, "large": N * 2**40 + 1}.items():
        case(name, layers.SizeValue(size), dynamic=True)
    case("fixed", layers.Iota(5))
    case("varying", layers.Iota(N * 2), dynamic=True)


def _elementwise() -> None:
    finite = torch.tensor([0.0, -0.0, 0.5, -0.99, 1.5, 2.5, -2.5, 255.0, 2049.0, 2051.0, 60000.0])
    for x, target in itertools.product((finite, finite.half(), LARGE, LARGE.int(), LARGE > 0), DType):
        case(f"to {target} from", layers.Cast(target), x, tolerance=EXACT)
    for target in (DType.BOOL, DType.FLOAT16, DType.BFLOAT16):
        case(f"edges to {target}", layers.Cast(target), torch.cat([EDGES, torch.tensor([7e4, 1e-7, 1e-30])]))
    circular = [before + name + after for name in ("sin", "cos", "tan") for before in ("", "a") for after in ("", "h")]
    for function in ["exp", "log", "sqrt", "recip", "erf", *(name for name in circular if name != "tanh")]:
        case(function, layers.Unary(function), EDGES, tolerance=2e-5)
    for function, dtype in itertools.product(
        ["abs", "neg", "sign", "ceil", "floor", "round", "isnan", "isinf"], (F32, F16)
    ):
        case(function, layers.Unary(function), EDGES.to(dtype), tolerance=EXACT)
    for function in ("abs", "neg", "sign"):
        case(function, layers.Unary(function), LARGE)
    case("not", layers.Unary("not"), LARGE > 0)
    for function in ["sum", "sub", "prod", "div", "floor_div", "min", "max", "equal", "greater", "less"]:
        case(function, layers.Binary(function), *pairs(FEW_EDGES))
        case(function, layers.Binary(function), *pairs(FEW_EDGES.half()))
        case(function, layers.Binary(function), *pairs(LARGE))
    for function in ("min", "max"):
        case(function, layers.Binary(function), *pairs(FEW_EDGES.bfloat16()))
    case("pow", layers.Binary("pow"), *pairs(FEW_EDGES))
    for exponent in (2.0, 3.0, -1.0, 0.5):
        case(f"pow {exponent}", layers.Binary("pow"), FEW_EDGES, weights=[torch.tensor([exponent])])
    whole = pairs(torch.arange(1.0, 42.0, 2))
    case("div rounds correctly", layers.Binary("div"), *whole, tolerance=EXACT)
    # It is not always rounded correctly (`RECIPROCAL_DIVISION`).
    case("div by a constant", layers.Binary("div"), torch.arange(100.0) * 41, weights=[torch.tensor([41.0])])
    case("floor_div of multiples", layers.Binary("floor_div"), whole[0] * whole[1], whole[1], tolerance=EXACT)
    case("div of extremes", layers.Binary("div"), *pairs(torch.tensor([3e38, 1e38, 1e-37, 1.0])))
    for function in ("div", "floor_div"):
        case(function, layers.Binary(function), *pairs(torch.tensor([7, -7, 2, -2, 2**31 - 1], dtype=I32)))
    for function in ("and", "or", "xor"):
        case(function, layers.Binary(function), *pairs(torch.tensor([True, False])))
    case("broadcast", layers.Binary("sub"), noise(3, 1), noise(1, 4))
    case("empty", layers.Binary("sum"), noise(0, 3), noise(1, 3))
    activations: dict[str, tuple[float, ...]] = dict.fromkeys(("relu", "sigmoid", "tanh", "gelu_erf", "gelu_tanh"), ())
    activations |= {"leaky_relu": (0.1,), "clip": (-1.0, 2.0), "hard_sigmoid": (1 / 6, 0.5)}
    for (function, parameters), dtype in itertools.product(activations.items(), (F32, F16)):
        case(
            function,
            layers.Activation(function, *parameters),
            EDGES.to(dtype),
            tolerance=2e-5 if dtype == F32 else None,
        )
    for a, b in (pairs(FEW_EDGES), pairs(LARGE), pairs(LARGE > 0)):
        case(f"of {a.dtype} by", layers.Select(), noise(len(a), dtype=torch.bool), a, b, tolerance=EXACT)


def _movement() -> None:
    block = noise(3, 4)
    case("", layers.Reshape((2, 1, 6)), block, tolerance=EXACT)
    case("empty", layers.Reshape((4, 0, 2)), noise(0, 3))
    case("", layers.Transpose((2, 0, 1)), noise(2, 3, 2), tolerance=EXACT)
    case("backwards", layers.Slice((2, 3), (3, 2), (-1, -2)), block, tolerance=EXACT)
    case("broadcast", layers.Slice((1, 0), (N, 4), (0, 1)), block, tolerance=EXACT, dynamic=True)
    case("to nothing", layers.Slice((0, 0), (0, 4), (1, 1)), block)
    case("fill of nothing", layers.Slice((-1,), (3,), (1,), "fill"), noise(0), weights=[torch.tensor(2.0)])
    for x, fill in ((block, -INF), (LARGE.reshape(2, 5), -(2**63)), (block > 0, True)):
        weights = [torch.tensor(fill)]
        case("fill", layers.Slice((-1, 2), (5, 4), (1, 1), "fill"), x, weights=weights, tolerance=EXACT)
    case("fill past the end", layers.Slice((-8, 0), (3, 4), (1, 1), "fill"), block, weights=[torch.tensor(2.0)])
    for mode in ("clamp", "reflect", "wrap"):
        case(mode, layers.Slice((-2, 1), (7, 6), (1, 1), mode), block, tolerance=EXACT)
        case(f"{mode} varying", layers.Slice((5 - N, 0), (N, 4), (1, 1), mode), block, tolerance=EXACT, dynamic=True)
    case("", layers.Concat(1), block, noise(3, 0), noise(3, 2), tolerance=EXACT)
    places = torch.tensor([[4, 0, 2], [1, 3, 0]])
    for x in (EDGES[:10].reshape(2, 5), LARGE.reshape(2, 5), LARGE.reshape(2, 5) > 0):
        case("", layers.Gather(1), x, places, tolerance=EXACT)
        case("", layers.GatherElements(1), x, places.int(), tolerance=EXACT)
        case("", layers.ScatterElements(1), x, places, x[:, :3].flip(0), tolerance=EXACT)
    case("rank 0", layers.Gather(0), block, torch.tensor(2), tolerance=EXACT)
    case("nothing", layers.Gather(0), block, places[0, :0])
    case("nothing", layers.ScatterElements(0), block[0], places[0, :0], noise(0), tolerance=EXACT)
    case("into a corner", layers.ScatterElements(0), noise(5, 4), places, noise(2, 3, seed=2), tolerance=EXACT)


def _reductions() -> None:
    function: Any
    rows = torch.stack(pairs(FEW_EDGES[:6]), 1)
    for function in ("sum", "prod", "max", "min", "avg"):
        nan_first = range(6) if function in ("max", "min") else ()
        case(f"{function} of edges", layers.Reduce(function, (1,), False), rows, undefined=nan_first)
        case(function, layers.Reduce(function, (0, 2), True), noise(2, 3, 4))
        if function != "avg":
            case(function, layers.Reduce(function, (1,), False), LARGE.reshape(5, 2))
    for function in ("sum", "prod"):
        case(f"{function} of nothing", layers.Reduce(function, (1,), False), noise(2, 0))
    long = noise(4, 700).index_put((torch.arange(3), torch.tensor([0, 333, 699])), torch.tensor(NAN))
    for function, dtype in itertools.product(("max", "min"), (F32, F16)):
        case(f"{function} of long rows", layers.Reduce(function, (1,), False), long.to(dtype))
    case("avg past the range", layers.Reduce("avg", (1,), False), torch.full((1, 64), 6e4).half())
    case("", layers.CumSum(0), noise(5, 3))
    case("edges", layers.CumSum(0), torch.tensor([1, INF, 2, -INF, 3]))
    case("", layers.CumSum(0), LARGE)
    case("", layers.CumSum(0), noise(9, dtype=I32))
    top = torch.finfo(F32).max
    ordered = {
        "ties": noise(2, 40).round() + 0.5,
        "infinities": torch.tensor([[-INF, 1, INF, -INF, top, -top, INF, 0]]),
        "nan": torch.tensor([[1, NAN, INF, -INF, NAN, 0, 2, -1]]),
        "zeros": torch.tensor([[0.0, -0.0, 0.0, -0.0]]),
        "large": torch.cat([LARGE, torch.tensor([2**63 - 1, -(2**63)])])[None],
        "extremes": torch.tensor([[2**24 + 1, 2**24, -(2**31), 2**31 - 1, 2**31 - 2, -(2**31)]], dtype=I32),
    }
    for (name, x), largest in itertools.product(ordered.items(), (True, False)):
        case(f"{name} {largest=}", layers.TopK(x.shape[1], 1, largest), x, tolerance=EXACT)
    for k in (1, 3, 40, 300):
        case(f"{k} of many ties", layers.TopK(k, 1, True), noise(1, 5000).round() + 0.5, tolerance=EXACT)
    case("1 of nothing above -inf", layers.TopK(1, 1, True), torch.full((2, 5), -INF))
    case("varying", layers.TopK(N, 0, False), noise(16, 2), tolerance=EXACT, dynamic=True)


def _networks() -> None:
    kind: Any
    masked = torch.tensor([[1, 2, -INF], [-INF] * 3, [1e4, -1e4, 1e4], [NAN, 0, 1], [INF, 0, 1]])
    for dtype in (F32, F16, BF16):
        tolerance = TF32 if dtype == F32 else 2 * ROUNDING[dtype]

        def some(*shape: int, seed: int = 1, dtype: torch.dtype = dtype) -> torch.Tensor:
            return noise(*shape, dtype=dtype, seed=seed) / 2

        case("", layers.Softmax(1), masked.to(dtype))
        affine = [some(1, 16, seed=2), some(1, 16, seed=3)]
        rows = noise(4, 16) * torch.tensor([[1], [9000], [0], [1e-3]])
        case(
            "squares past float16",
            layers.Normalize((1,), 1e-5),
            rows.to(dtype),
            weights=affine,
            tolerance=None if dtype != F32 else 2e-5,
        )
        case("", layers.MatMul(), some(2, 3, 8), some(1, 8, 4, seed=2), tolerance=tolerance)
        case("transposed", layers.MatMul(True), some(3, 8), weights=[some(4, 8)], tolerance=tolerance)
        image, kernel, bias = some(1, 4, 5, 5), some(4, 2, 2, 3, seed=2), some(4, seed=3)
        conv = layers.Conv((2, 1), (1, 0), (0, 2), (1, 2), 2)
        case("", conv, image, weights=[kernel, bias], tolerance=tolerance)
        case("of computed weights", conv, image, kernel, bias, tolerance=tolerance)
    case("", layers.HideLater(3, 5), noise(2, 3, 5))
    case("of more queries than keys", layers.HideLater(5, 3), noise(5, 3))
    for dtype in (F16, BF16):
        case(
            "",
            layers.WideMatMul(),
            noise(24, 32, dtype=dtype),
            noise(16, 32, dtype=dtype, seed=2),
            tolerance=ROUNDING[dtype] * 2,
        )
    # Steps of 1/64 meet int8's ties and its ends; FP8 saturates at 1.75.
    for kind, scale, dtype in [("int8", 1 / 64, F16), ("int8", 1 / 128, F32), ("fp8", 1 / 256, F16)]:
        rows, weight = noise(24, 32, dtype=dtype), noise(16, 32, dtype=dtype, seed=2)
        case(kind, layers.QuantizedMatMul(kind, scale, scale), rows, weights=[weight], tolerance=4e-3)
    case("of nothing", layers.MatMul(), noise(2, 0), noise(0, 3))
    case(
        "far from zero",
        layers.Normalize((1,), 1e-5),
        noise(2, 16) + 1000,
        weights=[torch.ones(1, 16), torch.zeros(1, 16)],
        tolerance=1e-3,
    )
    conv = layers.Conv((1, 1, 1), (0, 1, 0), (0, 1, 0), (1, 1, 2), 1)
    case("volume", conv, noise(1, 2, 2, 3, 4), weights=[noise(2, 2, 2, 2, 2) / 4], tolerance=TF32)


def _images() -> None:
    function: Any
    mode: Any
    edge: Any
    for function, dtype in itertools.product(("max", "average"), (F32, F16)):
        padded = layers.Pool((2, 2), (1, 0), (2, 1), function, (3, 2))
        case(f"{function} padded", padded, noise(1, 2, 6, 5, dtype=dtype) - 3)
        plain = layers.Pool((2, 2), (0, 0), (0, 0), function, (2, 2))
        case(f"{function} of nan", plain, SPOTTED.to(dtype))
        case(f"{function} of -inf", plain, torch.full((1, 1, 2, 4), -INF, dtype=dtype))
        case(f"{function} past the range", plain, torch.full((1, 1, 2, 4), 6e4, dtype=dtype))
        case(
            f"{function} volume",
            layers.Pool((1, 2, 1), (1, 0, 0), (1, 0, 1), function, (2, 2, 3)),
            noise(1, 1, 2, 4, 4, dtype=dtype),
        )
    image = noise(1, 1, 4, 5)
    case("nearest", sampling.Resize((8, 20), "nearest", False), SPOTTED[..., :4, :5], tolerance=EXACT)
    for mode, corners in itertools.product(("linear", "cubic"), (False, True)):
        for size in ((7, 3), (1, 11)):
            case(f"{mode} {corners=} {size}", sampling.Resize(size, mode, corners), image, tolerance=2e-5)
        case(f"{mode} {corners=}", sampling.Resize((N, 6), mode, corners), image.half(), dynamic=True)
    case("line", sampling.Resize((8,), "linear", False), image[0], tolerance=2e-5)
    case("volume", sampling.Resize((3, 3, 7), "linear", False), noise(1, 1, 2, 4, 5), tolerance=2e-5)
    ties = torch.tensor([-1.5, -1, -0.75, -0.5, 0, 0.25, 0.5, 1, 1.25, 3, -4.5, 7]).repeat(2, 1).T.reshape(1, 2, 6, 2)
    grid = torch.cat([noise(1, 4, 6, 2, seed=2), ties], 1)
    for mode, edge, corners in itertools.product(
        ("nearest", "linear", "cubic"), ("fill", "clamp", "reflect"), (False, True)
    ):
        if (mode, edge) != ("nearest", "reflect"):
            case(f"{mode} {edge} {corners=}", sampling.GridSample(mode, edge, corners), image, grid, tolerance=2e-5)


def _body(examples: Sequence[torch.Tensor], *steps: tuple[Any, ...], outputs: Sequence[int]) -> Graph:
    """A graph in which each step is an op and the numbers of the tensors that it reads."""
    tensors, made = list(map(described, examples)), []
    for op, *read in steps:
        made.append(Layer.of(op, [tensors[number] for number in read], ""))
        tensors += made[-1].outputs
    return Graph(tuple(tensors[: len(examples)]), tuple(made), tuple(tensors[number] for number in outputs))


def _control() -> None:
    x, limit = noise(3), torch.tensor(20.0)
    yes, no = (_body([x], (layers.Unary(function), 0), outputs=[1]) for function in ("neg", "abs"))
    for flag in (torch.tensor(True), torch.tensor(False)):
        case(f"{flag.item()}", control.If(yes, no), flag, x)
        inputs = flag, torch.tensor(1.5), limit
        doubling = _body(inputs, (layers.Binary("sum"), 1, 1), (layers.Binary("less"), 3, 2), outputs=[4, 3])
        case(f"from {flag.item()}", control.While(doubling), *inputs)
    for reverse in (False, True):
        running = _body([x, x], (layers.Binary("sub"), 0, 1), outputs=[2])
        case(f"{reverse=}", control.Scan(running, 4, reverse), noise(4, 3, seed=2), x)


for _family in (_sources, _elementwise, _movement, _reductions, _networks, _images, _control):
    _family()
