"""Sets a whole model's speed against what the machine can do at best."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pyllm._graph import Backend, Graph
from pyllm.engine.options import CacheType

STREAMED_BYTES = 512 << 20
"""How much a test of memory goes through, which must be far more than the processor's caches hold."""


class Step(NamedTuple):
    """Each of some sequences of `length` tokens gets `tokens` more, and `outputs` of those get logits."""

    sequences: int
    length: int
    tokens: int
    outputs: int


def shares_of_ceilings(
    steps: Iterable[tuple[Graph, Step]], cache_type: CacheType, seconds: float, backend: Backend
) -> dict[str, float]:
    """The rates of steps that took `seconds`, and what part of that time each ceiling alone would have needed."""
    operations: Counter[int] = Counter()
    size = 0.0
    for graph, step in steps:
        by_type, step_bytes = graph.cost(**step._asdict(), cache_type=cache_type.codes)
        operations.update(by_type)
        size += step_bytes
    multiplying = sum(count / backend.multiply_ceiling(kind) for kind, count in operations.items())
    return {
        "operations_per_second": operations.total() / seconds,
        "multiply_share": multiplying / seconds,
        "bytes_per_second": size / seconds,
        "read_share": size / backend.read_ceiling(STREAMED_BYTES) / seconds,
    }
