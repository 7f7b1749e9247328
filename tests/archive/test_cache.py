import os
import signal
import stat
import subprocess
import sys

import pytest
import torch

import stretto
from stretto import StrettoError, StrettoWarning
from stretto.archive.atomic import UNFINISHED
from stretto.archive.cache import DiskCache, open_cache
from stretto.targets.tensorrt.build import processes
from tests.harness import TF32, assert_same


@pytest.fixture
def builds(monkeypatch):
    """The graphs that went to TensorRT."""
    graphs, real = [], processes.build
    monkeypatch.setattr(
        processes, "build", lambda graph, *rest, **more: graphs.append(graph) or real(graph, *rest, **more)
    )
    return graphs


def test_an_engine_is_built_again_only_if_something_changed(tmp_path, monkeypatch, builds):
    monkeypatch.setenv("STRETTO_CACHE", str(folder := tmp_path / "new" / "cache"))
    model, x = torch.nn.Linear(4, 4).eval(), torch.randn(2, 4)

    def built(**options):
        builds.clear()
        assert_same(stretto.compile(model, x, **options)(x), model(x).detach(), 4e-3)
        return len(builds)

    assert built(cache=False) == 1 and not folder.exists()
    assert [built(), built(), built(precision="fp16"), built(shapes=["1..4,4"])] == [1, 0, 1, 1]
    model.bias.data[0] += 1
    assert [built(), built()] == [1, 0]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert [built(), built()] == [1, 0]


def test_a_folder_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    model, x = torch.nn.Linear(4, 4).eval(), torch.randn(2, 4)
    with pytest.warns(StrettoWarning, match="cannot be written"):
        fast = stretto.compile(model, x, cache=tmp_path / "file" / "cache")
    assert_same(fast(x), model(x).detach(), TF32)


def test_where_the_cache_is(tmp_path, monkeypatch):
    for name, value in {"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "STRETTO_CACHE": ""}.items():
        monkeypatch.setenv(name, value)
    assert open_cache().folder == tmp_path / ".cache" / "stretto"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert open_cache().folder == tmp_path / "xdg" / "stretto"
    monkeypatch.setenv("STRETTO_CACHE", "~/mine")
    monkeypatch.setenv("STRETTO_CACHE_GIB", " 0.5")
    assert (open_cache().folder, open_cache().limit) == (tmp_path / "mine", 2**29)
    assert open_cache("~/other").folder == tmp_path / "other" and open_cache(False) is None
    for option in (3, ""):
        with pytest.raises(StrettoError, match="`cache`"):
            open_cache(option)
    for limit in ("-1", "nan", "10GB"):
        monkeypatch.setenv("STRETTO_CACHE_GIB", limit)
        with pytest.raises(StrettoError, match="STRETTO_CACHE_GIB"):
            open_cache()


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path):
    cache = DiskCache(tmp_path, 3500)
    for name in ("notes.entry", f"{UNFINISHED}00"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (0, 0))
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(cache._path(key), (age, age))
    assert cache.get("a")
    cache.put("d", bytes(1000))
    cache.put("too big", bytes(3500))
    assert set(tmp_path.iterdir()) == {tmp_path / "notes.entry", *map(cache._path, "acd")}


def test_only_a_whole_entry_of_our_own_is_a_hit(tmp_path):
    cache = DiskCache(tmp_path, 2**20)
    cache.put("other", b"other plan")
    path = cache._path("key")
    for damage in (
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(path.read_bytes()[:-1] + b"!"),
        lambda: path.write_bytes(cache._path("other").read_bytes()),
        lambda: path.chmod(0o666),
        lambda: path.unlink() or os.mkfifo(path, 0o600),
        lambda: path.unlink() or path.symlink_to(cache._path("other")),
    ):
        cache.put("key", b"plan")
        assert cache.get("key") == b"plan"
        damage()
        assert cache.get("key") is None
    cache.put("key", b"plan")
    assert (cache.get("key"), cache.get("other")) == (b"plan", b"other plan")


WRITER = """
import itertools, pathlib, sys
from stretto.archive.cache import DiskCache
cache = DiskCache(pathlib.Path(sys.argv[1]), 2**20)
for turn in itertools.count():
    cache.put(str(turn % 7), bytes([turn % 7]) * 200_000)
    key = turn * 3 % 7
    assert cache.get(str(key)) in (None, bytes([key]) * 200_000)
    if turn == 100:
        print(flush=True)
"""


def test_processes_share_the_cache_and_may_be_killed_at_any_time(tmp_path):
    cache = DiskCache(tmp_path, 2**20)
    command = [sys.executable, "-c", WRITER, str(tmp_path)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL] * 4
    assert all(cache.get(str(key)) in (None, bytes([key]) * 200_000) for key in range(7))
    cache.put("after", b"plan")
    assert cache.get("after") == b"plan" and sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2**20
