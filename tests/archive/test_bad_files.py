"""Each of these is refused by `read`, which comes before anything reaches TensorRT."""

import contextlib
import io
import json
import pickle
import random
import zipfile

import pytest
import torch

import stretto
from stretto import StrettoError
from stretto.archive import container
from stretto.archive import format as saved_file
from stretto.archive.ops import find_op
from tests.archive.editing import edited, members_of, reworded, zipped


def refusal(content):
    with pytest.raises(StrettoError) as caught:
        saved_file.read(io.BytesIO(content))
    with pytest.raises(StrettoError, match=r"^Cannot load"):
        stretto.load(io.BytesIO(content))
    return str(caught.value)


def test_foreign_files(content):
    torch.save({"weight": torch.ones(2)}, checkpoint := io.BytesIO())
    assert "empty" in refusal(b"")
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    manifests = [zipped({"manifest.json": text}) for text in ("{}", "[1]", '{"format": "onnx"}', '{"format": true}')]
    for foreign in (b"hello", pickle.dumps([1]), checkpoint.getvalue(), zipped({}), *manifests):
        assert "not a compiled model" in refusal(foreign)


def test_truncated_files(content):
    for length in (2, 30, len(content) // 2, len(content) - 22, len(content) - 1):
        assert "cut short" in refusal(content[:length])


def test_changed_and_missing_members(content):
    members = members_of(content)
    for name in members.keys() - {"manifest.json"}:
        assert f"{name} fails its checksum" in refusal(zipped(members | {name: members[name][:-1] + b"\xfe"}))
        assert "damaged" in refusal(zipped({other: data for other, data in members.items() if other != name}))
    for name in ("program.json", "engines/0.bin", "weights/0.bin"):
        assert "damaged" in refusal(edited(content, {name: None}))
    for text in (b"", b"[]", b"[1]", b"[" * 100_000, b'[{"$": "ref", "to": 0}]'):
        assert "damaged" in refusal(edited(content, {"program.json": text}))
    assert "damaged" in refusal(zipped(members | {"extra.json": "{}"}))
    for parts in (None, {}, {"program": {"weights": [], "engines": []}}, {"program": {"weights": [99], "engines": 1}}):
        assert "damaged" in refusal(edited(content, parts=parts))


def test_files_from_a_later_version(content):
    assert "format 3, from Stretto 9.0" in refusal(edited(content, {"new thing": b""}, format=3, stretto="9.0"))
    assert "Upgrade Stretto" in refusal(reworded(content, '"MatMul"', '"Teleport"'))
    assert "Upgrade Stretto" in refusal(reworded(content, '"MatMul",', '"MatMul","conjugate":true,'))


def test_a_constant_must_hold_as_many_bytes_as_its_shape_says(content):
    assert "48 bytes" in refusal(reworded(content, '"shape":[3,4],"data"', '"shape":[3000,4],"data"'))


@pytest.mark.parametrize("op", ["aten.from_file", "aten.save", "aten._print", "aten.set_", "prim.Print", "os.system"])
def test_ops_off_the_allow_list(content, op):
    assert "allow-list" in refusal(reworded(content, "aten.nonzero.default", f"{op}.default"))


def test_ops_that_only_compute_are_allowed(content):
    for name in ("div.Tensor_mode", "stft.center", "item.default", "rand.default", "linalg_svd.default"):
        assert str(find_op(f"aten.{name}", ())) == f"aten.{name}"
    assert "lacks" in refusal(reworded(content, "aten.nonzero.default", "aten.newer.default"))
    for name in ("aten.__class__.__init__", "load_library.__call__.__call__", "aten.add.overloads"):
        refusal(reworded(content, "aten.nonzero.default", name))


@pytest.mark.parametrize("name", ["../up.json", "/root.json", "program/../../up.plan", "C:\\up.json", "../"])
def test_member_paths_that_escape(content, name):
    assert "a path that Stretto never writes" in refusal(edited(content, {name: b""}))


def test_limits(content, tmp_path, monkeypatch):
    inflating = zipped(members_of(content) | {"engines/9.bin": bytes(64 << 20)}, zipfile.ZIP_DEFLATED)
    assert "past the limit" in refusal(inflating)
    assert "past the limit" in refusal(zipped(members_of(content) | {f"{i}.json": b"" for i in range(100_000)}))
    fast, huge = stretto.load(io.BytesIO(content)), tmp_path / "huge"
    with monkeypatch.context() as patch:
        patch.setattr(container, "MAX_BYTES", len(content) - 1)
        assert f"{len(content)} bytes, past the limit" in refusal(content)
    monkeypatch.setattr(container, "MAX_JSON_BYTES", 1000)
    assert "JSON past the limit" in refusal(content)
    with pytest.raises(StrettoError, match="cannot be saved"):
        fast.save(huge)
    assert not huge.exists()


def test_fuzzed_bytes_are_refused_unless_every_member_is_intact(content):
    rng, refused = random.Random(1), 0
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        headers = [entry.header_offset for entry in archive.infolist()]
    for _ in range(600):
        # The zip's own records are a small part of the file, and the likeliest to upset a reader.
        places = rng.randrange(len(content)), rng.choice(headers) + rng.randrange(50), -rng.randrange(1, 1200)
        at, fuzzed = rng.choice(places), bytearray(content)
        if rng.random() < 0.7:
            fuzzed[at] ^= 1 << rng.randrange(8)
        else:
            fuzzed[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
        try:
            saved = saved_file.read(io.BytesIO(fuzzed))
        except StrettoError:
            refused += 1
        else:
            saved_file.write(again := io.BytesIO(), saved)
            assert again.getvalue() == content
    assert refused > 400


@pytest.mark.filterwarnings("ignore::stretto.StrettoWarning")
def test_fuzzed_json_with_matching_checksums_raises_nothing_but_our_error(content, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Loading engines so often takes long.
    rng, text = random.Random(2), members_of(content)["program.json"]
    junk = [None, True, -1, 2**64, 0.5, "", "eval", [], [[]], {}, {"$": "ref", "to": 1}, {"$": "list", "items": []}]
    refused = 0
    for _ in range(250):
        holder = rows = json.loads(text)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if (
                not isinstance(holder[key], dict | list)
                or not holder[key]
                or (holder is not rows and rng.random() < 0.4)
            ):
                break
            holder = holder[key]
        holder[key] = rng.choice(junk)
        refused += 1
        with contextlib.suppress(StrettoError):
            stretto.load(io.BytesIO(edited(content, {"program.json": json.dumps(rows).encode()})))
            refused -= 1
    assert refused > 120
