"""The per-step path: sequence memory, running plans, and sampling. Each object serves one thread at a time."""

from collections.abc import Callable
from collections.abc import Sequence as _Items
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, Graph, Tensor

@final
class Cache:
    """The pages and recurrent states of a graph's sequences. `type` is the GGUF id of F16 or F32."""

    def __new__(cls, graph: Graph, type: int, max_bytes: int) -> Cache: ...
    @property
    def used_bytes(self) -> int: ...
    @property
    def forgets(self) -> bool:
        """Whether it has windows or recurrent states, so that not every rewind is possible."""

    def bytes_for(self, length: int) -> int: ...

@final
class Sequence:
    """The memory of some tokens: none at first, or those of `source`, whose pages it shares."""

    def __new__(cls, cache: Cache, source: Sequence | None = None) -> Sequence: ...
    def __len__(self) -> int: ...
    def clear(self) -> None:
        """Lets go of everything at once, a source too. A traceback may keep the object itself for long."""

    def swap(self, other: Sequence) -> None: ...
    def attach(self, source: Sequence) -> None:
        """Gives an empty sequence a copy of an encoder's to attend to."""

    def can_rewind(self, length: int) -> bool:
        """Always true of 0. Straight after a step, also of the length before it."""

    def rewind(self, length: int) -> None: ...

@final
class Plan:
    def __new__(
        cls,
        graph: Graph,
        backend: Backend,
        outputs: _Items[Tensor],
        max_tokens: int,
        observed: _Items[Tensor] = (),
        fuse: bool = True,
    ) -> Plan: ...
    @property
    def stage_count(self) -> int: ...
    @property
    def buffer_bytes(self) -> int: ...
    def run(
        self,
        sequences: _Items[Sequence],
        token_counts: _Items[int],
        inputs: _Items[NDArray[Any]],
        output_rows: _Items[int] = (),
        on_eval: Callable[[int, NDArray[Any]], NDArray[Any] | None] | None = None,
        outputs: _Items[NDArray[Any]] | None = None,
    ) -> list[NDArray[Any]]:
        """Runs one step and returns the outputs, which are written to `outputs` if that is given.

        `on_eval` gets the number and a copy of each observed tensor, and may return a replacement.
        """

@final
class Sampler:
    def __new__(cls, vocabulary_size: int) -> Sampler: ...
    def choose(
        self,
        logits: NDArray[np.float32],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        seed: int,
        draw: int,
    ) -> int: ...
