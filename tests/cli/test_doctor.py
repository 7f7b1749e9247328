from dataclasses import replace

import pytest

from stretto.cli.doctor import Machine, diagnose
from tests.cli.conftest import as_json
from tests.harness import GPU

ADA = Machine("RTX 4090", (8, 9), 13, "2.14.1+cu130", 13, True, True, "1.7.1.116", 13)


def test_this_machine():
    result = as_json("doctor")
    assert result["ok"] and [finding["part"] for finding in result["findings"]] == [
        "GPU",
        "PyTorch",
        "TensorRT",
        "Trial",
    ]
    assert result["findings"][0]["status"] == ("ok" if GPU else "note")


@pytest.mark.parametrize(
    ("changes", "statuses", "advice"),
    [
        ({}, "ok ok ok", ""),
        ({"gpu": None, "torch_sees_gpu": False}, "note ok ok", "reference evaluator"),
        ({"capability": (9, 0)}, "ok ok problem", "stretto[classic]"),
        ({"capability": (9, 0), "tensorrt": "1.4.0.76"}, "ok ok note", "NVIDIA does not list"),
        ({"capability": (9, 0), "rtx": False, "tensorrt": "11.0.0"}, "ok ok ok", ""),
        ({"capability": (7, 5)}, "ok ok note", "Compile in fp16"),
        ({"capability": (7, 0)}, "problem ok problem", "Turing"),
        ({"capability": (12, 0)}, "ok ok ok", ""),
        ({"driver_cuda": 12, "torch_sees_gpu": False}, "ok problem problem", "tensorrt-rtx-cu12"),
        ({"torch_cuda": None, "torch_sees_gpu": False}, "ok problem ok", "build for CUDA 13"),
        ({"torch": "2.9.0"}, "ok problem ok", "torch>=2.11"),
        ({"rtx": False, "tensorrt": "10.7.0"}, "ok ok problem", "tensorrt>=10.13"),
        ({"tensorrt": None, "tensorrt_error": "Install it."}, "ok ok problem", "Install it."),
    ],
)
def test_other_machines(changes, statuses, advice):
    findings = diagnose(replace(ADA, **changes))
    assert [finding.status for finding in findings] == statuses.split()
    assert advice in " ".join(finding.fix for finding in findings)
