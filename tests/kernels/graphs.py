from stretto.compiled import runner_of
from stretto.runtime.call_graph import CallGraph


def is_one_graph(fast):
    """Whether a whole call has been recorded in a CUDA graph."""
    items = (item for workspace in runner_of(fast).workspaces for item in workspace.graphs._items.values())
    return any(isinstance(item, tuple) and isinstance(item[0], CallGraph) for item in items)


def may_be_one_graph(fast):
    """Whether every step allows that, as far as the calls so far have shown. This needs no GPU."""
    return all(executor.recordable for copy in runner_of(fast)._copies for executor in copy.executors)
