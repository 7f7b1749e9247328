"""`stretto doctor`. It must work where PyTorch or TensorRT does not import."""

# ruff: noqa: PLC0415

import importlib.metadata
import re
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal

from packaging.version import Version

import stretto
from stretto.cli.console import Exit, Output, table
from stretto.errors import StrettoError, summarize
from stretto.targets.tensorrt import library

RTX_CAPABILITIES = ((8, 0), (8, 6), (8, 9))
"""What TensorRT-RTX's plans run on by default, besides 12.0 and later."""


@dataclass(frozen=True)
class Machine:
    gpu: str | None = None
    capability: tuple[int, int] = (0, 0)
    driver_cuda: int | None = None
    """The newest major version of CUDA that the driver runs."""
    torch: str | None = None
    torch_cuda: int | None = None
    torch_sees_gpu: bool = False
    rtx: bool = True
    tensorrt: str | None = None
    tensorrt_cuda: int | None = None
    torch_error: str = ""
    tensorrt_error: str = ""


@dataclass(frozen=True)
class Finding:
    part: str
    status: Literal["ok", "note", "problem"]
    found: str
    fix: str = ""


def _look() -> Machine:
    facts: dict[str, object] = {}
    with suppress(Exception):  # There is no driver.
        from cuda.bindings import driver

        def ask(function: str, *args: object) -> object:
            status, *answer = getattr(driver, function)(*args)
            if int(status):
                raise OSError(status)
            return answer[0] if answer else None

        facts["driver_cuda"] = int(str(ask("cuDriverGetVersion"))) // 1000 or None
        ask("cuInit", 0)
        device, attributes = ask("cuDeviceGet", 0), driver.CUdevice_attribute
        parts = (getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        facts["capability"] = tuple(ask("cuDeviceGetAttribute", part, device) for part in parts)
        facts["gpu"] = bytes(ask("cuDeviceGetName", 256, device)).split(b"\0")[0].decode()  # type: ignore[call-overload]
    try:
        import torch

        facts |= {"torch": str(torch.__version__), "torch_sees_gpu": torch.cuda.is_available()}
        facts["torch_cuda"] = torch.version.cuda and Version(torch.version.cuda).major
    except Exception as error:
        facts["torch_error"] = summarize(error)
    try:
        module = library.choose("gpu" in facts)
        facts |= {"rtx": module == library.RTX, "tensorrt": library.load(module).api.__version__}
        names = (str(package.name).replace("-", "_") for package in importlib.metadata.distributions())
        builds = [int(match[1]) for name in names if (match := re.fullmatch(rf"{module}_cu(\d+)_libs", name))]
        facts["tensorrt_cuda"] = builds[0] if len(builds) == 1 else None
    except StrettoError as error:
        facts["tensorrt_error"] = str(error)
    return Machine(**facts)  # type: ignore[arg-type]


def _gpu(m: Machine) -> Finding:
    if m.gpu is None:
        found = "none that the driver can use" if m.driver_cuda else "none, or no NVIDIA driver"
        return Finding(
            "GPU", "note", found, "Models compile and save here, but calls use the slow reference evaluator."
        )
    found = f"{m.gpu}, compute capability {m.capability[0]}.{m.capability[1]}, driver for CUDA {m.driver_cuda}"
    if m.capability < (7, 5):
        return Finding("GPU", "problem", found, "TensorRT needs a Turing GPU (7.5) or a later one.")
    if (m.driver_cuda or 0) < 12:
        return Finding("GPU", "problem", found, "Install an NVIDIA driver of release 580 or later.")
    return Finding("GPU", "ok", found)


def _torch(m: Machine) -> Finding:
    install = "Run `pip install 'torch>=2.11,<2.15'`."
    if m.torch is None:
        return Finding("PyTorch", "problem", f"does not import ({m.torch_error})", install)
    found = f"{m.torch}, " + (f"for CUDA {m.torch_cuda}" if m.torch_cuda else "without CUDA")
    if not (2, 11) <= Version(m.torch).release[:2] <= (2, 14):
        return Finding("PyTorch", "problem", found, install)
    if m.gpu is None or m.torch_sees_gpu:
        return Finding("PyTorch", "ok", found)
    fix = f"It cannot use this GPU. Install PyTorch's build for CUDA {m.driver_cuda}"
    newer = (m.torch_cuda or 0) > (m.driver_cuda or 0)
    return Finding("PyTorch", "problem", found, fix + (", or a driver of release 580 or later." if newer else "."))


def _tensorrt(m: Machine) -> Finding:
    if m.tensorrt is None:
        return Finding("TensorRT", "problem", "does not load", m.tensorrt_error)
    module = library.RTX if m.rtx else library.CLASSIC
    found = f"{'TensorRT-RTX' if m.rtx else 'TensorRT'} {m.tensorrt}"
    found += f", for CUDA {m.tensorrt_cuda}" if m.tensorrt_cuda else ""
    if library.too_old(module, m.tensorrt):
        return Finding("TensorRT", "problem", found, library.upgrade_advice(module))
    if m.gpu is None:
        return Finding("TensorRT", "ok", found)
    older_driver = (m.tensorrt_cuda or 0) > (m.driver_cuda or 0)
    classic = f"Run `pip install {f'tensorrt-cu{m.driver_cuda}' if older_driver else repr('stretto[classic]')}`."
    if m.rtx and m.capability not in (*RTX_CAPABILITIES, library.TURING) and m.capability < (12, 0):
        if m.capability == (9, 0) and Version(m.tensorrt).release[:2] == (1, 4) and not older_driver:
            return Finding("TensorRT", "note", found, f"It runs on Hopper, but NVIDIA does not list that. {classic}")
        return Finding("TensorRT", "problem", found, f"Its plans are not made for this GPU. {classic}")
    if older_driver:
        package = module.replace("_", "-")
        builds = " ".join(f"{package}-cu{m.tensorrt_cuda}{part}" for part in ("", "-bindings", "-libs"))
        fix = (
            f"Install a driver of release 580 or later. Or run `pip uninstall {package} {builds}`, "
            f"then `pip install {package}-cu{m.driver_cuda} 'cuda-bindings=={m.driver_cuda}.*'`."
        )
        return Finding("TensorRT", "problem", found, fix)
    if m.rtx and m.capability == library.TURING:
        limits = "On Turing, PyTorch runs float32 matrix products, 3-D convolutions and bfloat16. Compile in fp16."
        return Finding("TensorRT", "note", found, f"{limits} Classic TensorRT has the first two. {classic}")
    return Finding("TensorRT", "ok", found)


def diagnose(machine: Machine) -> list[Finding]:
    return [_gpu(machine), _torch(machine), _tensorrt(machine)]


def _trial(machine: Machine) -> Finding:
    """Versions can look right and still not work."""
    import torch

    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
    try:
        with warnings.catch_warnings(action="ignore"):
            stretto.verify(stretto.compile(model, (x,), fallback=False, cache=False), model)
    except Exception as error:
        cause = str(error) if isinstance(error, StrettoError) else summarize(error)
        return Finding("Trial", "problem", "a small model fails", cause)
    ran = "ran on the GPU" if machine.torch_sees_gpu else "ran on the reference evaluator"
    return Finding("Trial", "ok", f"a small model built, {ran} and agreed with PyTorch")


def examine(out: Output, check: bool = False) -> None:
    with out.working("Looking at this machine"):
        machine = _look()
    if check and not machine.torch_sees_gpu:
        raise StrettoError(
            "`stretto doctor --check` needs a GPU, and there is no usable one. `stretto doctor` says why."
        )
    findings = diagnose(machine)
    if not any(finding.status == "problem" for finding in findings):
        findings.append(_trial(machine))
    if check and any(finding.status == "problem" for finding in findings):
        findings.append(Finding("Self-test", "note", "not run", "Fix the problems above first."))
    elif check:
        from stretto.cli.selftest import self_test

        with out.working("Testing TensorRT on this GPU"):
            findings += self_test()
    ok = not any(finding.status == "problem" for finding in findings)
    out.status = Exit.OK if ok else Exit.CHECK_FAILED
    out.result(
        {"ok": ok, "stretto": stretto.__version__, "findings": list(map(asdict, findings))},
        f"Stretto {stretto.__version__}",
        table(["Part", "Status", "Found", "Advice"], ([f.part, f.status, f.found, f.fix] for f in findings)),
    )
