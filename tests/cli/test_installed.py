"""The project as users get it: installed outside the checkout, and run as a command."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def call(*words, **how):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=env, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_resnet_from_the_hub(tmp_path, origin):
    import timm
    import torch

    uv = shutil.which("uv") or Path(sys.executable).with_name("uv")
    call(uv, "venv", "--python", sys.executable, "env")
    # PyTorch and TensorRT are borrowed from this environment. Its own .pth files, and so this checkout, are not.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    if origin == "wheel":
        call(uv, "build", ROOT, "--out-dir", "dist")
    wanted = next(Path("dist").glob("*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    call(uv, "pip", "install", "--python", "env", "--no-deps", wanted)
    assert call("env/bin/python", "-c", "import stretto; print(stretto.__file__)").startswith(str(packages))

    def stretto(*words):
        return json.loads(call("env/bin/stretto", *words, "--json"))

    file = stretto("compile", "timm:resnet18.a1_in1k")["file"]
    facts = stretto("inspect", file, "--html", "page.html")
    assert (len(facts["engines"]), facts["fallbacks"]) == (1, [])
    assert [call["label"] for call in stretto("verify", file)["calls"]] == ["smallest and tuned", "largest"]
    x = torch.randn(3, 3, 224, 224)
    np.save("x.npy", x.numpy())
    stretto("run", file, "x.npy", "-o", "y.npy")
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(x).detach().numpy()
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=0.05 if torch.cuda.is_available() else 1e-3)
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='stretto')(torch.ones(1)).item())"
    assert call("env/bin/python", "-c", code).strip() == "2.0"
