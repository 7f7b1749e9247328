"""The Ray Data example, on a real Ray that listens on the loopback interface only."""

import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import stretto
from tests.harness import TF32, assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_batch_inference.py"

DRIVER = """
import runpy, sys, ray
ray.init(address="local", num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=100 * 2**20, _temp_dir=sys.argv[1])
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
ray.shutdown()
"""
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
PATIENT = {"RAY_raylet_start_wait_time_s": "300", "RAY_worker_register_timeout_seconds": "300"}


@pytest.mark.slow
def test_every_row_gets_its_own_result(tmp_path):
    pytest.importorskip("ray")
    import pyarrow as pa
    import pyarrow.parquet as pq

    model, x = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.GELU()).eval(), torch.randn(45, 6)
    stretto.compile(model, shapes=["1..8,6"]).save(tmp_path / "model.stretto")
    pq.write_table(pa.table({"id": np.arange(45), "x": list(x.numpy())}), tmp_path / "rows.parquet")
    # Without this file in its home, Ray asks clouds' metadata services where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = os.environ | LOCAL | PATIENT | {"HOME": str(tmp_path), "PYTHONUSERBASE": site.getuserbase()}
    with tempfile.TemporaryDirectory() as session:  # A socket's path must be short.
        paths = [tmp_path / name for name in ("model.stretto", "rows.parquet", "scores")]
        command = [sys.executable, "-c", DRIVER, session, EXAMPLE, *paths]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = pq.read_table(tmp_path / "scores").sort_by("id").to_pydict()
    assert rows["id"] == list(range(45))
    assert_same(torch.tensor(np.array(rows["output"], dtype=np.float32)), model(x).detach(), TF32)
