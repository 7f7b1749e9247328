"""How a job reaches a build process. Its weights are not pickled: they go into a file that the process maps.

These pickles pass only between a process and its own child.
"""

import mmap
import pickle
from typing import IO, Any

_ALIGNMENT = 64
_MIN_MAPPED = 1 << 16


def send(job: Any, pipe: IO[bytes], weights: IO[bytes]) -> None:
    spans: list[tuple[int, int]] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes >= _MIN_MAPPED:
            start = weights.seek(-(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if spans else 0)
            spans.append((start, start + weights.write(data)))
        return data.nbytes < _MIN_MAPPED

    message = pickle.dumps(job, protocol=5, buffer_callback=set_aside)
    weights.flush()
    pickle.dump((message, spans), pipe)
    pipe.flush()


def receive(pipe: IO[bytes], weights: int) -> Any:
    message, spans = pickle.load(pipe)
    mapped = memoryview(mmap.mmap(weights, 0, access=mmap.ACCESS_COPY) if spans else b"")
    return pickle.loads(message, buffers=[mapped[start:end] for start, end in spans])
