"""Stretto against its peers on streams of requests of mixed shapes, in fp16 with random weights.

python -m benchmarks.streams [--workloads texts images] [--contenders stretto buckets] [--take-turns] [--json FILE]

300 requests warm a contender up, and 300 others are timed; each phase stops after 8 seconds. `loaded` is Stretto's
second start: a new process loads the file that `stretto` saved after its stream, with the same cache.
"""

import argparse
import dataclasses
import gc
import json
import math
import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import servers
from benchmarks.timing import DEVICE, GPU, gpu_mebibytes, platform, relative_error, synchronize, timed, worst
from benchmarks.workers import workers
from benchmarks.workloads import WORKLOADS

PHASES = "warm-up", "timed"
PHASE_SECONDS = 8
SPARE_SECONDS = 30
"""What a save, a load or a stream's last calls may take before the contender counts as hung."""
FILE = "model.stretto"
LABELS = {
    "stretto": "Stretto",
    "loaded": "Stretto, loaded",
    "buckets": "torch.compile, buckets",
    "eager_seen": "eager, every shape seen",
    "eager": "eager",
    "torch_compile": "torch.compile, dynamic",
    "torch_tensorrt": "Torch-TensorRT",
}
"""In the order of timing. The last ones can take their phases' whole time."""
PEERS = {
    "texts": ["buckets", "eager", "torch_compile", "torch_tensorrt"],
    "images": ["eager_seen", "eager", "torch_compile", "torch_tensorrt"],
}
COLUMNS = {
    "mean": ("Mean, ms", ".3f"),
    "p50": ("p50", ".3f"),
    "p99": ("p99", ".3f"),
    "slowest": ("Slowest, warm-up included", ".1f"),
    "timed": ("Requests timed", "d"),
    "error": ("Error", ".1e"),
    "ready_seconds": ("Compile or load, s", ".1f"),
    "gpu_mib": ("GPU, MiB", ".0f"),
}


def checked(count):
    """The requests whose results are compared with float32. Even the slowest contender reaches the early ones."""
    return {("warm-up", 0), *(("timed", number % count) for number in range(-4, 3))}


class Contender:
    """Lives in a worker."""

    def __init__(self, workload, name, count):
        os.environ["TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"] = "0"  # cuDNN then forgets no shape that it has seen.
        self.workload, self.name, self.count = workload, name, count
        self.model = None if name == "loaded" else workload.model()
        torch.ones(1, device=DEVICE)
        synchronize()

    def compile(self):
        requests = [(phase, number) for phase in PHASES for number in range(self.count)]
        special = {
            "buckets": servers.torch_compile_buckets,
            "eager_seen": partial(servers.eager_seen, requests=requests),
        }
        return self._prepare(special.get(self.name) or getattr(servers, self.name), self.model, self.workload)

    def load(self, path):
        def load():
            import stretto

            return stretto.load(path)

        return self._prepare(load)

    def _prepare(self, server, *arguments):
        start = time.perf_counter()
        self.call = server(*arguments)
        synchronize()
        figures = {"ready_seconds": time.perf_counter() - start}
        if self.name in ("stretto", "loaded"):
            report = self.call.report
            figures |= {"buckets": len(getattr(report, "buckets", ())), "fallbacks": len(report.fallbacks)}
            figures["report"] = str(report)
        return figures

    def stream(self):
        """The milliseconds of each request by phase, some results, and the process's GPU memory."""
        times, results, sample = {phase: [] for phase in PHASES}, {}, checked(self.count)
        for phase in PHASES:
            end = time.perf_counter() + PHASE_SECONDS
            for number in range(self.count):
                result, milliseconds = timed(self.call, self.workload.request(phase, number))
                times[phase].append(milliseconds)
                if (phase, number) in sample:
                    results[phase, number] = result.cpu().numpy().copy()
                del result  # So that the next call can reuse its memory.
                if time.perf_counter() > end:
                    break
        return times, results, gpu_mebibytes()

    def go_on(self, seconds):
        """Further requests: of all shapes for half of the time, and then of one, until Stretto adds a bucket for it."""
        from stretto.compiled import runner_of

        times, start, refiner = [], time.perf_counter(), runner_of(self.call).refiner

        def serve(number):
            stage = "loading a bucket" if refiner.for_caller else "beside the background work" * refiner.is_working
            collections = gc.get_stats()[-1]["collections"]
            milliseconds = timed(self.call, self.workload.request("later", number))[1]
            stage += ", in a full collection" * (gc.get_stats()[-1]["collections"] > collections)
            times.append((milliseconds, len(times), stage))

        while time.perf_counter() < start + seconds / 2:
            serve(len(times))
        before = refiner.added
        while time.perf_counter() < start + seconds and refiner.added == before:
            serve(0)
        for _ in range(self.count):
            serve(0)
        return {"later": {"requests": len(times), "added": refiner.added, "slowest": sorted(times)[:-6:-1]}}

    def save(self, path):
        self.call.save(path)
        return {"file_mib": path.stat().st_size / 2**20}


@torch.no_grad()
def references(workload, count):
    """Results in float32, by request. If they fail, there are none, and every error is NaN."""
    torch.backends.cudnn.allow_tf32 = False
    try:
        model = workload.model(exact=True)
        return {
            request: model(*(x.float() if x.is_floating_point() else x for x in workload.request(*request))).cpu()
            for request in checked(count)
        }
    except Exception:
        traceback.print_exc()
        return {}
    finally:
        torch.cuda.empty_cache()


def measure(worker, expected, tolerance):
    if not (answer := worker.ask("stream", seconds=len(PHASES) * PHASE_SECONDS + SPARE_SECONDS)):
        return {}
    times, results, memory = answer
    pairs = [(torch.from_numpy(results[request]), expected[request]) for request in results.keys() & expected.keys()]
    error = worst(relative_error(ours, exact) if ours.shape == exact.shape else math.inf for ours, exact in pairs)
    slowest, phase, number = max((each, phase, n) for phase in PHASES for n, each in enumerate(times[phase]))
    return {
        "mean": np.mean(times["timed"]),
        "p50": np.percentile(times["timed"], 50),
        "p99": np.percentile(times["timed"], 99),
        "slowest": slowest,
        "slowest_request": f"{phase} request {number}",
        "timed": len(times["timed"]),
        "error": error,
        "right": error < tolerance,
        "gpu_mib": memory,
        "milliseconds": times,
    }


def compile_all(running, rows, take_turns, patience, pools):
    """Starts the compiles, and gives a function that waits for them.

    Each of Stretto's fills every core, so more than two at once would only take more memory. Its first has no
    other beside it, to keep that figure near what a free host gives.
    """
    began = time.perf_counter()

    def compile_one(key):
        spent = 0 if take_turns else time.perf_counter() - began
        if figures := running[key].ask("compile", seconds=patience - spent):
            rows[key] |= figures
            print(f"{running[key].label}: ready in {figures['ready_seconds']:.1f} s", flush=True)

    ours = [key for key in running if key[1] == "stretto"]
    peers = [key for key in running if key[1] not in ("stretto", "loaded")]
    if take_turns:
        return lambda: [compile_one(key) for key in ours + peers]

    def compile_ours():
        for keys in (ours[:1], ours[1:]):
            with ThreadPoolExecutor(2) as two:
                list(two.map(compile_one, keys))

    jobs = [pools.submit(compile_ours), *(pools.submit(compile_one, key) for key in peers)]
    return lambda: [job.result() for job in jobs]


def line(key, row):
    cells = [format(row[field], form) if field in row else "" for field, (_, form) in COLUMNS.items()]
    remark = row.get("failure") or ("" if row.get("right") else "WRONG")
    return "| " + " | ".join([key[0], LABELS[key[1]], *cells, remark]) + " |"


def heading():
    titles = ["Workload", "Contender", *(title for title, _ in COLUMNS.values()), "Remark"]
    return "\n| " + " | ".join(titles) + " |\n|" + " --- |" * len(titles)


def summarize(rows):
    print(heading(), *(line(key, row) for key, row in rows.items()), "", sep="\n")
    for (workload, name), row in rows.items():
        if "mean" not in row:
            continue
        ours, start = rows.get((workload, "stretto"), {}), f"{workload}: {LABELS[name]}"
        if name in ("stretto", "loaded"):
            first = row["ready_seconds"] + row["milliseconds"]["warm-up"][0] / 1e3
            print(
                f"{start}: first result after {first:.1f} s; slowest call {row['slowest']:.1f} ms "
                f"({row['slowest_request']}); {row['buckets']} buckets; {row['fallbacks']} fallbacks"
                + (f"; file of {row['file_mib']:.0f} MiB" if "file_mib" in row else "")
            )
            if later := row.get("later"):
                slowest = "; ".join("{:.1f} ms at call {} {}".format(*each).strip() for each in later["slowest"])
                print(f"{start}: {later['requests']} more calls added {later['added']} buckets; slowest {slowest}")
        elif "mean" in ours:
            ratios = ", ".join(f"{field} {row[field] / ours[field]:.2f}x" for field in ("mean", "p50", "p99"))
            print(f"{start}, over Stretto: {ratios}", "" if row["right"] and ours["right"] else "(WRONG results)")


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--take-turns", action="store_true", help="give each compile the host to itself")
    parser.add_argument(
        "--patience", type=float, default=900, help="seconds for all compiles, or with --take-turns for each"
    )
    parser.add_argument("--go-on", type=float, metavar="SECONDS", help="keep the last `loaded` serving for this long")
    parser.add_argument("--tiny", action="store_true", help="small models and few requests, to try without a GPU")
    parser.add_argument("--json", type=Path, help="also write the figures here, and every request's time")
    options = parser.parse_args()
    if "loaded" in options.contenders and "stretto" not in options.contenders:
        parser.error("`loaded` needs the file that `stretto` saves: choose both")
    return options


def main():
    options = read_options()
    count = 6 if options.tiny else 300
    workloads = {name: dataclasses.replace(WORKLOADS[name], tiny=options.tiny) for name in options.workloads}
    rows = {
        (workload, name): {}
        for workload in workloads
        for name in LABELS
        if name in options.contenders and name in ("stretto", "loaded", *PEERS.get(workload, ["eager_seen"]))
    }
    if not rows:
        raise SystemExit("None of those contenders runs any of those workloads.")
    sharing = "Each compile had the host to itself." if options.take_turns else "Compiles shared the host's cores."
    setting = f"{platform()}. {sharing}"
    torch.set_num_threads(2)  # As in the workers, so that sums on the CPU round alike.

    def write():
        if options.json:
            figures = [{"workload": workload, "contender": name, **row} for (workload, name), row in rows.items()]
            options.json.write_text(json.dumps({"setting": setting, "rows": figures}, indent=1))

    with ThreadPoolExecutor(len(rows) + 1) as pool, workers() as start:
        running = {}
        for workload, name in rows:
            cache = running[workload, "stretto"].cache if name == "loaded" else None
            make = partial(Contender, workloads[workload], name, count)
            running[workload, name] = start(f"{workload}, {LABELS[name]}", make, cache)
        for worker in running.values():
            worker.wait()
        wait_for_compiles = compile_all(running, rows, options.take_turns, options.patience, pool)
        expected = {name: references(workload, count) for name, workload in workloads.items()}
        wait_for_compiles()
        write()
        print(heading(), flush=True)
        for key in sorted(rows, key=lambda key: list(LABELS).index(key[1])):
            (workload, name), worker, row = key, running[key], rows[key]
            path = Path(worker.cache, FILE)
            if name == "loaded" and "file_mib" not in rows[workload, "stretto"]:
                worker.failure = "no saved file"
                worker.close()
            elif name == "loaded":
                row |= worker.ask("load", path, seconds=2 * SPARE_SECONDS) or {}
            row |= measure(worker, expected[workload], workloads[workload].tolerance)
            if name == "stretto" and (workload, "loaded") in rows:
                row |= worker.ask("save", path, seconds=SPARE_SECONDS) or {}
            if name == "loaded" and workload == options.workloads[-1] and options.go_on and GPU:
                row |= worker.ask("go_on", options.go_on, seconds=options.go_on + SPARE_SECONDS) or {}
            worker.close()
            row["failure"] = worker.failure
            print(line(key, row), flush=True)
            write()
    summarize(rows)
    print(setting)


if __name__ == "__main__":
    main()
