"""`stretto doctor --check`: runs the self-test of TensorRT, and words what it found."""

import re
from collections.abc import Iterator

import torch

from stretto.cli.doctor import Finding
from stretto.system import cores
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.quirks.table import QUIRKS
from stretto.targets.tensorrt.selftest.cases import CASES
from stretto.targets.tensorrt.selftest.checks import Outcome, check, suits

_MAX_PROCESSES, _GPU_BYTES_A_PROCESS = 16, 2 << 30


def worded(outcome: Outcome) -> Iterator[Finding]:
    """A known fault is no problem, since its workaround is on. A layer that differs from its recording is one."""
    for name, wrong in outcome.examples.items():
        if wrong:
            # TensorRT's messages go on with places in its own source.
            yield Finding(name, "note", "fails: " + re.sub(r"\s+", " ", wrong)[:160], "Stretto works around this.")
        else:
            yield Finding(name, "ok", "its example passes")
    differing = {name: wrong for name, wrong in outcome.cases.items() if wrong}
    for name, wrong in differing.items():
        yield Finding(name, "problem", wrong, "Check your models with `stretto verify`, and please report this.")
    found = f"{len(outcome.cases) - len(differing)} of {len(outcome.cases)} cases give what was recorded"
    if left_out := len(CASES) - len(outcome.cases):
        found += f"; {left_out} more need types that this GPU lacks"
    yield Finding("Recordings", "problem" if differing else "ok", found)


def self_test() -> list[Finding]:
    trt, gpu = library.load(library.choose(gpu=True)), torch.cuda.get_device_capability()
    room = torch.cuda.mem_get_info()[0] // _GPU_BYTES_A_PROCESS
    cases = [name for name, case in CASES.items() if suits(case, trt, gpu)]
    return list(worded(check(list(QUIRKS), cases, max(1, min(cores(), room, _MAX_PROCESSES)))))
