"""What tells a decoder's kernels which tokens to work on. A CUDA graph then serves any places of any sequences."""

from enum import Enum

from stretto.targets.kernels.blocks.writing import Setting, Table, Writer
from stretto.targets.kernels.kernel import Launch


class Shared(Enum):
    STEP = "how many sequences there are, their first new place, how many are new, and the keys of cross-attention"
    ARRIVALS = "for each head of some queries, how many of its programs have finished. It is zero between kernels"
    PARTS = "what those programs have found"


def read_step(writer: Writer) -> None:
    step = writer.pointer(Shared.STEP, "int32")
    writer.add(f"sequences, first, new, source = {', '.join(f'tl.load({step} + {n})' for n in range(4))}")


def write_tables(setting: Setting) -> Launch:
    writer = Writer(setting)
    read_step(writer)
    places = writer.pointer(Table.PLACES, "int32")
    writer.add(f"""
        row = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store({places} + 2 * row, row // new)
        tl.store({places} + 2 * row + 1, first + row % new)
        tl.store({writer.pointer(Table.COUNT, "int32")}, sequences * new)
    """)
    return writer.launch("tables", setting.room // 128, 4)._replace(overlaps=False)
