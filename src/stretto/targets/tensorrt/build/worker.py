"""The build process, which does jobs for its parent one at a time.

TensorRT can crash while it builds, and cannot be interrupted, so it never builds in the user's process.
"""

import os
import pickle
import sys
import threading
import traceback

from stretto import system
from stretto.errors import BuildError, StrettoError
from stretto.targets.tensorrt.build.jobs import Bench
from stretto.targets.tensorrt.build.messages import receive
from stretto.targets.tensorrt.library import capability, load


def _exit_with_parent(parent: int) -> None:
    system.wait_for_parent(parent)
    os._exit(1)


def main(module: str, parent: int, plans: int, weights: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever native code prints must stay out of the replies.
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    library = load(module)
    builder = library.api.Builder(library.logger)
    capability()  # The driver starts now, while the parent is still tracing.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        try:
            with open(plans, "wb", closefd=False) as file:
                file.seek(0)
                reply = receive(requests, weights)(Bench(library, builder, file))
        except BuildError as error:
            reply = BuildError(str(error), error.layer)
        except StrettoError as error:
            reply = StrettoError(str(error))
        except Exception:
            reply = StrettoError(f"The build process failed:\n{traceback.format_exc()}")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), system.open_shared(sys.argv[3]), system.open_shared(sys.argv[4]))
