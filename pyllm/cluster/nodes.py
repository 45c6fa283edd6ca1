"""What the machines of a Ray cluster have."""

import gc
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

_SECONDS_TO_SETTLE = 3


class Node(NamedTuple):
    cpus: float
    gpus: float


def live_nodes() -> list[Node]:
    return sorted(map(_node, _resources().values()))


def free_nodes() -> list[Node]:
    """What nobody has reserved. The workers of a job that has just ended get a moment to go."""
    from ray._private import state

    available: Any = state.available_resources_per_node
    gc.collect()  # A failed dataset leaves its actors in reference cycles.
    deadline = time.monotonic() + _SECONDS_TO_SETTLE
    while (free := sorted(map(_node, available().values()))) != live_nodes() and time.monotonic() < deadline:
        time.sleep(0.1)
    return free


def cpus_of_this_node() -> float:
    import ray

    return _node(_resources()[ray.get_runtime_context().get_node_id()]).cpus


def _resources() -> dict[str, Mapping[str, float]]:
    import ray

    nodes: Any = ray.nodes
    return {node["NodeID"]: node["Resources"] for node in nodes() if node["Alive"]}


def _node(resources: Mapping[str, float]) -> Node:
    return Node(resources.get("CPU", 0), resources.get("GPU", 0))
