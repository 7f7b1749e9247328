"""Times the first compile of BERT-base beside later starts, each in a new process and up to its first result.

python -m benchmarks.startup [--json FILE]

The clock starts once PyTorch is imported and CUDA is up, and for a compile once the model is made.
Importing Stretto and TensorRT is counted. The weights are random.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPES = {"input_ids": "batch=1..32@8,length=1..512@128", "attention_mask": "batch,length"}
STARTS = {
    "compile": "First compile, empty cache",
    "load": "Second start, from the saved file",
    "load-lean": "The same, saved with portable=False",
    "load-cold": "From the saved file, empty cache",
    "compile-again": "Compile again, from the cache",
}


def start(kind: str, folder: Path, layers: int) -> dict:
    import torch

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch = 8 if device == "cuda" else 1
    ids = torch.randint(30000, (batch, 128)).to(device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    cache = folder / ("empty" if kind == "load-cold" else "cache")
    path = folder / ("lean.stretto" if kind == "load-lean" else "bert.stretto")
    if kind.startswith("compile"):
        import transformers

        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers)).eval().to(device)

    began = time.perf_counter()
    import stretto

    if kind.startswith("compile"):
        fast = stretto.compile(model, (), inputs, shapes=SHAPES, precision="fp16", cache=cache)
    else:
        fast = stretto.load(path, cache=cache)
    ready = time.perf_counter()
    result = fast(**inputs).last_hidden_state.cpu()
    done, finished_at = time.perf_counter(), time.time()

    if kind == "compile":
        with torch.no_grad():
            torch.save(model(**inputs).last_hidden_state.cpu(), folder / "expected.pt")
        fast.save(path)
        fast.save(folder / "lean.stretto", portable=False)
    expected = torch.load(folder / "expected.pt")
    error = float((result - expected).norm() / expected.norm())
    assert error < 1e-2, f"{kind}: the result is off by {error}"
    return {
        "seconds": done - began,
        "first_call_seconds": done - ready,
        "finished_at": finished_at,
        "error": error,
        "file_mib": path.stat().st_size / 2**20,
        "platform": f"{fast.report.tensorrt}, PyTorch {torch.__version__}, "
        + (torch.cuda.get_device_name() if device == "cuda" else "no GPU (reference evaluator)"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--starts", nargs="*", choices=list(STARTS)[1:], default=list(STARTS)[1:])
    parser.add_argument("--layers", type=int, default=12, help="fewer than BERT-base's 12, for a quick trial")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(start(options.child[0], Path(options.child[1]), options.layers)))
        return
    figures = {}
    print(f"{'':38}{'To result':>10}{'Of first':>10}{'First call':>12}{'From launch':>13}{'File':>10}")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("compile", *options.starts):
            # The driver has a cache of compiled kernels too, which must be as empty as Stretto's.
            driver_cache = {"CUDA_CACHE_PATH": f"{folder}/driver-{kind == 'load-cold'}"}
            command = [sys.executable, __file__, "--child", kind, folder, f"--layers={options.layers}"]
            launched = time.time()
            child = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | driver_cache)
            row = figures[kind] = json.loads(child.stdout.splitlines()[-1])
            row["process_seconds"] = row.pop("finished_at") - launched
            print(
                f"{STARTS[kind]:38}{row['seconds']:8.2f} s{row['seconds'] / figures['compile']['seconds']:10.1%}"
                f"{row['first_call_seconds']:10.2f} s{row['process_seconds']:11.2f} s{row['file_mib']:6.0f} MiB",
                flush=True,
            )
            if options.json:
                options.json.write_text(json.dumps(figures, indent=2))
    print(figures["compile"]["platform"])


if __name__ == "__main__":
    main()
