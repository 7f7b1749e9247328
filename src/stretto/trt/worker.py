"""The build process: reads layer graphs from its parent, and answers each with a plan.

TensorRT can crash while it builds, and cannot be interrupted, so it never builds in the user's
process. The pickles on these pipes pass only between a process and its own child.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from typing import Any

import stretto.trt.emitters  # noqa: F401 (registers them)
from stretto.errors import BuildError, StrettoError
from stretto.ir.graph import Graph
from stretto.trt.fences import fenced
from stretto.trt.library import Library, load
from stretto.trt.network import Network


def build(library: Library, builder: Any, graph: Graph) -> Any:
    """The plan, as a buffer. Any logged error is fatal: TensorRT drops some calls and builds on."""
    library.errors.take()
    network = Network(library, builder)
    safe = fenced(graph)
    try:
        network.add_graph(safe)
    except BuildError as error:
        origins = [layer.origin for layer in graph.layers]
        if error.layer is not None and len(safe.layers) > len(origins):
            error.layer = origins.index(safe.layers[error.layer].origin)
        raise
    config = library.new_config(builder)
    if graph.dynamic:
        config.add_optimization_profile(network.profile)
    plan = builder.build_serialized_network(network.trt, config)
    if (logged := library.errors.take()) or plan is None:
        raise BuildError(logged or "TensorRT gave no plan and no reason")
    return plan


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(module: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever native code prints must stay out of the replies.
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    library = load(module)
    builder = library.api.Builder(library.logger)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        reply: tuple[Any, Any]
        try:
            plan = memoryview(build(library, builder, pickle.load(requests)))
            reply = pickle.PickleBuffer(plan.toreadonly()), None
            del plan
        except BuildError as error:
            reply = None, BuildError(str(error), error.layer)
        except Exception:
            reply = None, StrettoError(f"The build process failed:\n{traceback.format_exc()}")
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        del reply


if __name__ == "__main__":
    main(sys.argv[1])
