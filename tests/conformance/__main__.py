"""python -m tests.conformance [--headline] [--jobs N] [--json FILE] [ENTRY ...]"""

import argparse
import fnmatch
import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from tests.conformance import worker
from tests.conformance.judge import FAILURES, VERDICTS, Result
from tests.conformance.processes import Processes


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=sys.modules[__package__].__doc__)
    parser.add_argument("entries", nargs="*", default=["*"], help="names or patterns, such as 'special.*'")
    parser.add_argument("--headline", action="store_true", help="one float32 sample of each entry, at fixed sizes")
    parser.add_argument("--samples", type=int, default=3, choices=range(1, 10), metavar="N", help="for each dtype (3)")
    parser.add_argument("--dynamic", type=int, default=2, choices=range(6), metavar="N", help="dynamic samples (2)")
    parser.add_argument("--only-dynamic", action="store_true", help="leave out the samples at fixed sizes")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes (1)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write every result")
    parser.add_argument("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="start no more then")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder '{options.json.parent}' for --json")
    return options


def main():
    options = parse()
    deadline = time.monotonic() + options.stop_after
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    scope = (["float32"], 1, 0) if options.headline else (worker.DTYPES, options.samples, options.dynamic)
    processes = Processes()

    def run(name):
        if time.monotonic() > deadline:
            return []
        try:
            results = processes.call(worker.run, name, *scope, not options.only_dynamic)
        except BrokenExecutor:
            results = [Result(name, "crashed", f"its process died, or took over {worker.SECONDS_PER_ENTRY} s")]
        for result in results:
            if result.verdict in FAILURES:
                print(f"{result.verdict}: {name}{' (dynamic)' * result.dynamic}: {result.detail}", flush=True)
        return results

    with ThreadPoolExecutor(options.jobs) as threads:
        machine, known = next(threads.map(lambda _: processes.call(worker.describe), range(options.jobs)))
        if unknown := [pattern for pattern in options.entries if not fnmatch.filter(known, pattern)]:
            sys.exit(f"No OpInfo entry matches {unknown}. Names are like 'add' or 'nn.functional.pad.reflect'.")
        names = [name for name in known if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.entries)]
        by_entry = list(threads.map(run, names))
    results = [result for entry in by_entry for result in entry]
    samples = Counter()
    for result in results:
        samples[result.verdict] += result.samples
    # An entry gets the worst verdict of the samples that were not left out.
    order = ["left out", "whole", "fallback", *reversed(FAILURES)]

    def count(chosen):
        return Counter(max((r.verdict for r in entry), key=order.index, default="not run") for entry in chosen)

    entries = count(by_entry)
    # What the float32 samples at fixed sizes gave. With one sample of each dtype, that is the headline.
    float32 = count(
        [r for r in entry if not r.dynamic and "float32" in (r.dtypes or ["float32"])]
        or (entry and [Result("", "left out")])
        for entry in by_entry
    )
    print(f"\n{machine}\n{'':20} {'entries':>8} {'samples':>8} {'entries in float32 at fixed sizes':>34}")
    for verdict in [*VERDICTS, *["not run"] * bool(entries["not run"])]:
        print(f"{verdict:20} {entries[verdict]:8} {samples[verdict]:8} {float32[verdict]:34}")
    if padding := Counter(result.padding for result in results if result.padding):
        print(f"Dynamic samples with an engine: {dict(padding)}")
    if options.json:
        record = {"machine": machine, "entries": entries, "samples": samples, "results": list(map(asdict, results))}
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    return any(entries[verdict] for verdict in (*FAILURES, "not run"))


if __name__ == "__main__":
    sys.exit(main())
