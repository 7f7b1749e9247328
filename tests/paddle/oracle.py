"""Has Paddle save every test program and compute its right values, in a process without PyTorch.

    python -m tests.paddle.oracle FOLDER [NAME ...]

Each model's folder gets `expected.npz` (`in<call>_<i>` and `out<call>_<i>`) and `about.json`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle

from tests.paddle import cases, recipes


def run(prefix, calls):
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor = paddle.static.Executor(paddle.CPUPlace())
        program, names, outputs = paddle.static.load_inference_model(str(prefix), executor)
        return [executor.run(program, {name: call[name].copy() for name in names}, outputs) for call in calls]


def record(folder, calls, results, **about):
    arrays = {f"in{c}_{i}": x for c, call in enumerate(calls) for i, x in enumerate(call.values())}
    arrays |= {f"out{c}_{i}": x for c, outputs in enumerate(results) for i, x in enumerate(outputs)}
    np.savez(folder / "expected.npz", **arrays)
    (folder / "about.json").write_text(json.dumps(about))


def make_case(case, folder, dynamic):
    random = np.random.RandomState(0)
    paddle.seed(0)
    points = cases.POINTS if dynamic else cases.POINTS[:1]
    calls = [{name: spec.sample(point, random) for name, spec in case.inputs.items()} for point in points]
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        inputs = [paddle.static.data(name, spec.declared(dynamic), spec.dtype) for name, spec in case.inputs.items()]
        results, labels, generator = [], [], case.function(*inputs)
        for made in generator:
            for result in made if isinstance(made, list | tuple) else [made]:
                results.append(result)
                labels.append(f"cases.py:{generator.gi_frame.f_lineno}")
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        by_formula = {i: result for i, result in enumerate(results) if isinstance(result, cases.ByFormula)}
        outputs = [getattr(result, "formula", result) for result in results]
        operands = [operand for result in by_formula.values() for operand in result.operands]
        paddle.static.save_inference_model(
            str(folder / "inference"), inputs, outputs + operands, executor, program=main
        )
    shapes = [spec.ranges() for spec in case.inputs.values()] if dynamic else None
    expected = [values[: len(outputs)] for values in run(folder / "inference", calls)]
    record(folder, calls, expected, labels=labels, shapes=shapes)
    if by_formula:
        put_in_ops(folder / "inference.json", by_formula, len(outputs))


def put_in_ops(path, by_formula, count):
    """A CPU build will not even save these ops, so each takes its formula's place in the file afterwards."""
    document = json.loads(path.read_text())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    fetches = [op for op in ops if op["#"] == "1.fetch"]
    ops[:] = [op for op in ops if op["#"] != "1.fetch"]
    operands = (fetch["I"][0] for fetch in fetches[count:])
    for index, made in by_formula.items():
        result = {"%": 10**6 + index}
        types = [fetches[index]["O"][0] | result]
        ops.append(recipes.op(made.name, [next(operands)["%"] for _ in made.operands], types, **made.attributes))
        fetches[index]["I"] = [result]
    ops += fetches[:count]
    path.write_text(json.dumps(document))


def make_model(name, folder):
    calls = recipes.write(name, folder)
    record(folder, calls, run(folder / "inference", calls), shapes=recipes.SHAPES[name])


def make_legacy(folder):
    calls = [{"x": np.random.RandomState(n).randn(n, 3, 8, 8).astype("float32")} for n in (2, 1)]
    with paddle.pir_utils.OldIrGuard(), paddle.static.scope_guard(paddle.static.Scope()):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            x = paddle.static.data("x", [-1, 3, 8, 8])
            outputs = cases.legacy(x)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(str(folder / "inference"), [x], outputs, executor, program=main)
        record(folder, calls, run(folder / "inference", calls), shapes=["1..4,3,8,8"])


def main(root, *names):
    paddle.enable_static()
    cases.bind(paddle)
    for name in names or [*cases.CASES, *recipes.SHAPES, "legacy"]:
        if name in cases.CASES:
            make_case(cases.CASES[name], Path(root, f"{name}-static"), dynamic=False)
            make_case(cases.CASES[name], Path(root, f"{name}-dynamic"), dynamic=True)
        elif name == "legacy":
            make_legacy(Path(root, name))
        elif name != "format_probe":  # Paddle cannot load its own infinities.
            make_model(name, Path(root, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
