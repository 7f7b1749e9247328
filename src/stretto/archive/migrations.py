"""Reads the older formats. What they give is saved again in the current one."""

from collections.abc import Iterator
from itertools import count, takewhile

import safetensors.numpy

from stretto import weights
from stretto.archive.codec import Encoded


def from_format_1(part: str, members: dict[str, memoryview]) -> Encoded:
    """The program or the trace. Format 2 kept the tags of format 1, and gave each new field a default.

    Format 1 had no table: each part had its own `N.plan` members, and its arrays in `N.safetensors` shards.
    """

    def numbered(suffix: str) -> Iterator[memoryview]:
        names = (f"{part}/{index}.{suffix}" for index in count())
        return (members[name] for name in takewhile(members.__contains__, names))

    arrays: dict[str, weights.Bytes] = {}
    for shard in numbered("safetensors"):  # The arrays in a shard are not aligned, so they cannot stay mapped.
        arrays |= safetensors.numpy.load(bytes(shard))
        weights.release(shard)
    in_order = [arrays[str(index)].reshape(-1).view("uint8") for index in range(len(arrays))]
    return Encoded(bytes(members[f"{part}.json"]), in_order, [plan.toreadonly() for plan in numbered("plan")])
