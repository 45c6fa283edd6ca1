"""The per-step path: sequence memory, running plans, and sampling. Each object serves one thread at a time."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as _Items
from typing import Any, Protocol, final, type_check_only

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, Graph, Tensor

@final
class Cache:
    """The pages and recurrent states of a graph's sequences. `type` is a GGUF id, or that of keys and that of values.

    If any are on a GPU, it needs the backend of the plans that will use it.
    """

    def __new__(
        cls, graph: Graph, type: int | tuple[int, int], max_bytes: int, backend: Backend | None = None
    ) -> Cache: ...
    @property
    def used_bytes(self) -> int: ...
    @property
    def forgets(self) -> bool:
        """Whether it has windows or recurrent states, so that not every rewind is possible."""

    @property
    def has_windows(self) -> bool: ...
    def bytes_of(self, sequences: Iterable[Sequence]) -> int:
        """What these hold together."""

    def trim(self) -> None:
        """Gives back the memory of pages that no sequence uses."""

    def bytes_for(self, length: int) -> int: ...

@final
class Sequence:
    """The memory of some tokens: none at first, or the first `length` of `source`, whose pages it shares."""

    def __new__(cls, cache: Cache, source: Sequence | None = None, length: int | None = None) -> Sequence: ...
    def __len__(self) -> int: ...
    def clear(self) -> None:
        """Lets go of everything at once, a source too. A traceback may keep the object itself for long."""

    def swap(self, other: Sequence) -> None: ...
    def attach(self, source: Sequence) -> None:
        """Gives an empty sequence a copy of an encoder's to attend to."""

    def attached(self) -> Sequence | None:
        """A copy of that."""

    def can_rewind(self, length: int) -> bool:
        """Always true of 0. Straight after a step, also of the length before it and of its marks."""

    def rewind(self, length: int) -> None: ...
    def shift(self, graph: Graph, start: int, count: int) -> None: ...
    def save(self, graph: Graph, write: Callable[[bytes], object]) -> None: ...
    def restore(self, graph: Graph, length: int, read: Callable[[int], bytes]) -> None: ...

@final
class NativeCallback:
    """The addresses of a `pyllm_eval_callback` and of its user data, with whatever keeps them valid."""

    def __new__(cls, function: int, user: int, owner: object) -> NativeCallback: ...
    @staticmethod
    def of_capsule(capsule: object) -> NativeCallback | None:
        """None if it is no capsule. The capsule's context is the user data."""

    @property
    def changes(self) -> int:
        """How often it has said that it changed a node."""

@final
class Plan:
    def __new__(
        cls,
        graph: Graph,
        backend: Backend,
        outputs: _Items[Tensor],
        max_tokens: int,
        observed: _Items[str] = (),
        fuse: bool = True,
        max_outputs: int = 0,
        weighed: _Items[str] = (),
        native: NativeCallback | None = None,
        timed: bool = False,
    ) -> Plan:
        """`weighed` names attention whose weights are observed. `native` is asked about those in `observed`."""

    def stages(
        self, sequences: int, length: int, tokens: int, outputs: int, cache_type: tuple[int, int]
    ) -> list[tuple[int, bool, float, float, list[tuple[str, str | None, str, float, float]]]]:
        """The device of each, whether it is a chain, its start and its end if the plan is timed, and its ops.

        Each op has its kind, its name, its first input's type, and its operations and bytes in a step of this size.
        """

    @property
    def split_count(self) -> int: ...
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
        on_eval: Callable[[int, NDArray[Any], tuple[NDArray[Any], NDArray[Any]]], NDArray[Any] | None] | None = None,
        outputs: _Items[NDArray[Any]] | None = None,
        samplings: _Items[Sampling] = (),
        more_follows: bool = False,
        marks: _Items[int] = (),
        numbers: _Items[int] | None = None,
    ) -> list[NDArray[Any]]:
        """Runs one step and returns the outputs, which are written to `outputs` if that is given.

        `on_eval` gets an index into `observed` and then `weighed`, a copy of the values, and the rows' sequences, by
        their `numbers`, and positions. It may return a replacement. A native callback takes its place, and without an
        `on_eval` neither is called.

        A plan that samples takes one of `samplings` for each output row. With `more_follows`, a step with no outputs
        may return while GPUs still work on it, and a later step of the backend then raises what went wrong. `marks` are
        the rows, in order, just after which their sequences must be able to end.
        """

MAX_RANKED: int

@final
class Samplers:
    """A run of samplers as the core reads them. Each description has a "kind", and the fields of pyllm.h for that."""

    def __new__(cls, vocabulary_size: int, descriptions: Iterable[dict[str, Any]], completion: int = 0) -> Samplers:
        """Each `completion`, below 2 ** 24, draws other random numbers from the same seeds."""

    @property
    def vocabulary_size(self) -> int: ...

@final
class Chain:
    """What a chain of samplers remembers from one token to the next."""

    draw: int
    """How many tokens it has accepted."""
    state: float
    """That of the sampler that chooses."""

    def __new__(cls, history: Iterable[int] = ()) -> Chain: ...
    def __len__(self) -> int: ...
    @property
    def history(self) -> NDArray[np.int32]: ...
    def accept(self, token: int, state: float) -> None: ...
    def copy(self) -> Chain: ...

@type_check_only
class _Task(Protocol):
    def wait(self) -> None: ...

@final
class Sampling:
    """The work on one row of logits, for a plan or for `run`. Its results raise if the logits were unusable."""

    def __new__(
        cls,
        samplers: Samplers,
        chain: Chain | None = None,
        pending: tuple[_Task, ...] = (),
        top: int | None = None,
        target: int = -1,
    ) -> Sampling:
        """`pending` are filling in the masks. With `top`, it scores as many tokens, and `target` or the chosen one."""

    def run(self, backend: Backend, logits: NDArray[np.float32], tokens: NDArray[np.int32] | None = None) -> None:
        """On the host, from the logits of some ascending tokens, or else of all."""

    @property
    def token(self) -> int | None: ...
    @property
    def next_state(self) -> float: ...
    def candidates(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The tokens and logits that survived, if there was a chain and it did not choose."""

    def score(self, token: int) -> float:
        """The log-probability of the target, or of the token that was chosen here or later on."""

    def top_scores(self) -> dict[int, float]: ...
