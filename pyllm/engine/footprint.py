"""The memory that a network takes on each device, worked out without its weights' data."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import CPU, WHOLE_SEQUENCE, Graph
from pyllm.engine.network import Entry, Network, Trace
from pyllm.engine.options import ContextSettings
from pyllm.engine.program import plan_size, sampled_rows

PAGE_TOKENS = 64
"""The positions in a page of the cache."""
_FAR = 1 << 30  # Beyond any window.
_LARGEST_PLAN = 1 << 20


class Bytes(NamedTuple):
    weights: int
    cache: int
    buffers: int


def weight_bytes(network: Network) -> Counter[int]:
    """By device."""
    sizes: Counter[int] = Counter()
    for claim in network.weights.claims.values():
        sizes[claim.weight.device] += claim.nbytes if claim.weight.device == CPU else claim.weight.gpu_bytes
    return sizes


class Footprint:
    """That of the weights where they are placed now, and of one runner with one sequence."""

    def __init__(self, network: Network, settings: ContextSettings) -> None:
        self._settings = settings
        self._weights = weight_bytes(network)
        self._plans: dict[tuple[int, int], list[list[int]]] = {}
        trace = network.trace(settings, Entry(logits=network.has_logits))
        self.traces = [trace.encoder, trace] if trace.encoder else [trace]

    def at(self, length: int) -> dict[int, Bytes]:
        """By device, for a sequence of `length` tokens."""
        cache, buffers = self.cache(length), self._buffers(length)
        sizes = (Bytes(self._weights[device], int(cache[device]), int(buffers[device])) for device in range(len(cache)))
        return {device: each for device, each in enumerate(sizes) if any(each)}

    def cache(self, length: int) -> NDArray[np.float64]:
        """The most that a sequence holds on its way to `length` tokens, by device."""
        sizes: NDArray[np.float64] = np.sum([self._peak(trace.batch.graph, length) for trace in self.traces], axis=0)
        return sizes

    def _peak(self, graph: Graph, length: int) -> NDArray[np.float64]:
        def kept(tokens: int) -> NDArray[np.float64]:
            return np.array(graph.cache_bytes(self._settings.kv_type.codes, tokens), np.float64)

        page, lasting_page = kept(PAGE_TOKENS + 1) - kept(1), kept(_FAR + PAGE_TOKENS) - kept(_FAR)
        state, pages = kept(1) - page, -(-length // PAGE_TOKENS)
        # So that a call can be undone, it keeps the windows and states from before it, and from before its last step.
        window_pages = 2 * (kept(length) - state - lasting_page * pages)
        step_pages = (page - lasting_page) * 2 * (-(-self._settings.batch_size // PAGE_TOKENS) + 1)
        return (
            lasting_page * pages
            + np.minimum(window_pages + step_pages, (page - lasting_page) * (pages + 1))
            + 4 * state
        )

    def _buffers(self, length: int) -> NDArray[np.float64]:
        plans = []
        for index, trace in enumerate(self.traces):
            tokens = self._settings.batch_size
            if trace.batch.graph.block == WHOLE_SEQUENCE and length > tokens:
                tokens = min(plan_size(length), _LARGEST_PLAN)
            if (index, tokens) not in self._plans:
                self._plans[index, tokens] = _plan_bytes(trace, tokens)
            plans += self._plans[index, tokens]
        sizes: NDArray[np.float64] = np.sum(plans, axis=0, dtype=np.float64)
        return sizes


def _plan_bytes(trace: Trace, tokens: int) -> list[list[int]]:
    """For each plan that a `Program` makes, by device."""
    plans = [trace.batch.graph.buffer_bytes([trace.output], tokens)]
    if trace.sampled is not None:
        plans.append(trace.batch.graph.buffer_bytes([trace.sampled], tokens, sampled_rows(trace.output.shape[-1])))
    return plans
