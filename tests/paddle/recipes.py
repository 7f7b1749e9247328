"""Writes the stored programs out as whole Paddle models, with seeded weights. Needs only NumPy."""

import json
import lzma
import struct
from pathlib import Path

import numpy as np

DATA = Path(__file__).with_name("data")
IMAGE = "batch=1..4,3,32..256/32,32..256/32"
SHAPES = {
    "resnet18": ["1..4,3,32..256,32..256"],
    "mobilenet_v3_small": ["1..4,3,32..256,32..256"],
    "transformer_encoder": ["1..4,1..64"],
    "ppocrv5_mobile_det": [IMAGE],
    "ppyoloe_small": [IMAGE, "batch,2"],
    "ppyoloe_small_nms": [IMAGE, "batch,2"],
    "format_probe": ["1..4,4"],
    "ops_probe_paddle300": ["2..4,4,8,8"],
    "ops_probe_paddle331": ["2..4,4,8,8"],
}
_DTYPE_CODES = {"bool": 0, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6}


def read(name):
    return json.loads(lzma.decompress((DATA / f"{name}.json.xz").read_bytes()))


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def header(dtype, shape):
    descriptor = b"\x08" + varint(_DTYPE_CODES[dtype]) + b"".join(b"\x10" + varint(n) for n in shape)
    return struct.pack("<IQIi", 0, 0, 0, len(descriptor)) + descriptor


def draw(spec, random=None):
    if "values" in spec:
        return np.array(spec["values"], spec["dtype"]).reshape(spec["shape"])
    noise = random.uniform(-(3**0.5), 3**0.5, spec["shape"])
    return (spec["mean"] + spec["spread"] * noise).astype(spec["dtype"])


def write(name, folder):
    """Save the model in `folder`, and return some calls: each the inputs by name."""
    recipe, random, folder = read(name), np.random.RandomState(0), Path(folder)
    weights = [draw(spec, random) for spec in recipe.get("weights", ())]
    records = b"".join(header(w.dtype.name, w.shape) + w.tobytes() for w in weights)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "inference.json").write_text(recipe["program"])
    (folder / "inference.pdiparams").write_bytes(records or bytes.fromhex(recipe["pdiparams"]))
    return [{name: draw(spec, random) for name, spec in call.items()} for call in recipe["calls"]]


def op(name, operands, results, **attributes):
    """An op as the JSON holds it."""

    def tagged(value):
        if isinstance(value, list):
            return {"#": "0.a_array", "D": list(map(tagged, value))}
        return {"#": "0.a_" + {bool: "bool", int: "i32", float: "f32", str: "str"}[type(value)], "D": value}

    named = [{"N": key, "AT": tagged(value)} for key, value in attributes.items()]
    return {"#": f"1.{name}", "A": named, "I": [{"%": value} for value in operands], "O": results}
