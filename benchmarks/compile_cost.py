"""What a compile costs on the host, in time as a model deepens and in memory on a large one. Needs no GPU.

python -m benchmarks.compile_cost
"""

import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import torch

import stretto
from benchmarks import models
from stretto.compiler.options import Options
from stretto.compiler.pipeline import Compiler, trace_model
from stretto.frontends.torch.source import prepare


def stages(depth):
    """Seconds for a BERT of width 256 and that many layers."""
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=depth, hidden_size=256, num_attention_heads=4, intermediate_size=1024)
    source = prepare(models.Encoder(BertModel(config)).half().eval(), models.tokens(8, 128, "cpu"), None, None, None)
    start = time.perf_counter()
    captured = trace_model(source)
    traced = time.perf_counter()
    engines = Compiler(source.signature, captured, None).build(Options()).report.engines
    building = sum(engine.build_seconds for engine in engines)
    return len(engines), traced - start, time.perf_counter() - traced - building, building


def resident(pid):
    """The bytes of a process and its children, with shared pages counted once."""
    try:
        own = int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) * 1024
        return own + sum(map(resident, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except (OSError, TypeError):  # It has just ended.
        return 0


def memory():
    """The weights, and the peak over what the process held before it had them, in bytes."""
    pid, done, seen = multiprocessing.current_process().pid, threading.Event(), []
    stretto.compile(torch.nn.ReLU().eval(), torch.ones(1), cache=False)
    import transformers.models.llama.modeling_llama  # noqa: F401

    def watch():
        while not done.wait(0.05):
            seen.append(resident(pid))

    before = resident(pid)
    torch.set_default_dtype(torch.float16)
    model, inputs = models.llama_decode(1, "cpu")
    torch.set_default_dtype(torch.float32)
    threading.Thread(target=watch).start()
    with tempfile.TemporaryDirectory() as empty:
        stretto.compile(model.eval(), inputs, cache=empty)
    done.set()
    return sum(weight.nbytes for weight in model.parameters()), max(seen) - before


def main():
    weights, peak = memory()
    print(f"Weights {weights / 2**30:.2f} GiB; peak with them {peak / 2**30:.2f} GiB, or {peak / weights:.2f} times")
    print("| Layers | Engines | Tracing | Stretto's passes and converters | TensorRT's build |\n|" + " --- |" * 5)
    for depth in (12, 120):
        print("| {} | {} | {:.1f} | {:.1f} | {:.1f} |".format(depth, *stages(depth)), flush=True)


if __name__ == "__main__":
    main()
