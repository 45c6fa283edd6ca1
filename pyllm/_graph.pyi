"""Builds graphs of the core's ops. It is used while a model loads; `_runtime` runs the result.

Shapes are in NumPy order, and only the outermost axis can be symbolic. pyllm.h describes each op.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Operand: TypeAlias = Tensor | Weight | float | NDArray[Any]
_Index: TypeAlias = int | slice | EllipsisType | None

def default_threads() -> int: ...
def memory_bytes() -> int: ...
def instruction_sets() -> list[str]:
    """Those that this build can run here, best first."""

def supports_type(type: int) -> bool:
    """Whether a weight can have the type with this GGUF id."""

def can_quantize(type: int) -> bool:
    """Whether `Backend.quantize` can write it."""

CPU: int
"""Device 0. Device n + 1 is CUDA's number n."""

def gpu_count() -> int:
    """At least 1. Otherwise it raises DeviceError, which says whether the build, the driver or a GPU is missing."""

def describe_gpu(device: int) -> dict[str, Any]:
    """Its name, major and minor (compute capability), driver_version, free_bytes and total_bytes."""

def gpu_ceilings(device: int) -> tuple[float, float]:
    """Measures bytes per second, read and written, in a copy, and operations per second in F16."""

class Backend:
    """An instruction set, or "reference", with its threads and a queue on each GPU. It serves one caller at a time."""

    def __init__(self, name: str | None = None, threads: int = 0) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def threads(self) -> int: ...
    def multiply_ceiling(self, type: int) -> float:
        """Measures operations per second."""

    def read_ceiling(self, bytes: int) -> float:
        """Measures bytes per second."""

    def convert(self, data: _Bytes, source_type: int, target_type: int, columns: int) -> _Bytes: ...
    def quantize(
        self,
        data: _Bytes,
        source_type: int,
        target_type: int,
        columns: int,
        importance: NDArray[np.float32] | None = None,
    ) -> _Bytes: ...
    def find_non_finite_row(self, data: _Bytes, type: int, columns: int) -> int | None: ...

class Weight:
    """It can join a graph at once, and needs `borrow` or `pack` before that is planned."""

    def __init__(self, type: int, shape: Sequence[int]) -> None: ...
    @property
    def type(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def device(self) -> int: ...
    @property
    def gpu_bytes(self) -> int:
        """What it takes if it is packed for a GPU."""

    def name(self, name: str) -> None:
        """For whoever looks at the inputs of an op."""

    def place(self, device: int) -> None:
        """For a matrix or a table with no data yet: where `pack` puts it, and where graphs built from now on use it."""

    def borrow(self, data: _Bytes) -> None: ...
    def pack(self, backend: Backend, data: _Bytes) -> None: ...

class Dimension:
    """The size of an axis that only a batch decides."""

    def __int__(self) -> NoReturn: ...
    def __index__(self) -> NoReturn: ...
    def __bool__(self) -> NoReturn: ...

TOKENS: Dimension
OUTPUTS: Dimension
WHOLE_SEQUENCE: int

class Graph:
    """An op runs where its matrix, its cache or its largest computed input is, or else where the op before it does."""

    def __init__(self) -> None: ...
    def continue_on(self, device: int) -> None:
        """As if the latest op ran there."""

    @property
    def operations(self) -> list[tuple[str, int, str]]:
        """The name of each op in order, its device, and the reason for that, such as "its weight is there"."""

    def check_shift(self) -> None:
        """Raises, with the reason, if its sequences cannot be shifted."""

    def cache_bytes(self, type: tuple[int, int], length: int) -> list[int]:
        """What one sequence keeps, by device."""

    def buffer_bytes(self, outputs: Sequence[Tensor], max_tokens: int, max_outputs: int = 0) -> list[int]:
        """What a plan's tensors would take, by device. The weights need no data. Kernels take some more."""

    def input(self, shape: Sequence[int | Dimension], *, integer: bool = False) -> Tensor: ...
    def constant(self, value: _Operand) -> Tensor: ...
    def positions(self) -> Tensor:
        """Integers [tokens]: where each token is in its sequence."""

    def cost(
        self, *, sequences: int, length: int, tokens: int, outputs: int, cache_type: tuple[int, int]
    ) -> tuple[dict[int, float], float]:
        """The operations by type, and the bytes to read, when each sequence of `length` gets `tokens` more."""

    @property
    def block(self) -> int:
        """A step can start only at a multiple of this: 1 if the graph is causal, and at most `WHOLE_SEQUENCE`."""

    @property
    def inputs(self) -> list[Tensor]: ...
    @property
    def names(self) -> dict[str, Tensor]:
        """In the order of the graph, with those that ops have after the named tensor that they lead to."""

    def __contains__(self, name: str) -> bool:
        """Whether a tensor was given this name."""

class Tensor:
    __array_ufunc__: None
    @property
    def graph(self) -> Graph: ...
    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> int: ...
    @property
    def _name(self) -> str | None: ...
    @property
    def _op(self) -> str: ...
    @property
    def _operands(self) -> list[Tensor]: ...
    def named(self, name: str) -> Tensor:
        """Offers the tensor to eval callbacks. Go on with the result, which callbacks can change."""

    def reshape(self, *shape: int | Dimension) -> Tensor: ...
    def broadcast_to(self, *shape: int | Dimension) -> Tensor: ...
    def swap_axes(self, first: int, second: int) -> Tensor: ...
    def sum(self, axis: int) -> Tensor: ...
    def __getitem__(self, key: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def __bool__(self) -> NoReturn: ...
    def __neg__(self) -> Tensor: ...
    def __add__(self, other: _Operand, /) -> Tensor: ...
    def __sub__(self, other: _Operand, /) -> Tensor: ...
    def __mul__(self, other: _Operand, /) -> Tensor: ...
    def __truediv__(self, other: _Operand, /) -> Tensor: ...
    def __radd__(self, other: _Operand, /) -> Tensor: ...
    def __rsub__(self, other: _Operand, /) -> Tensor: ...
    def __rmul__(self, other: _Operand, /) -> Tensor: ...
    def __rtruediv__(self, other: _Operand, /) -> Tensor: ...

def copy(x: Tensor) -> Tensor: ...
def concat(a: Tensor, b: Tensor, axis: int) -> Tensor: ...
def gather(weight: _Operand, x: Tensor) -> Tensor: ...
def sample(x: Tensor) -> Tensor:
    """A token from each row of logits, by the samplers that the step brings for it."""

def select_outputs(x: Tensor) -> Tensor:
    """Keeps the rows of the tokens whose results the batch asks for."""

def to_float(x: Tensor) -> Tensor: ...
def minimum(a: Tensor, b: _Operand) -> Tensor: ...
def maximum(a: Tensor, b: _Operand) -> Tensor: ...
def exp(x: Tensor) -> Tensor: ...
def log(x: Tensor) -> Tensor: ...
def floor(x: Tensor) -> Tensor: ...
def sigmoid(x: Tensor) -> Tensor: ...
def softplus(x: Tensor) -> Tensor: ...
def tanh(x: Tensor) -> Tensor: ...
def relu(x: Tensor) -> Tensor: ...
def silu(x: Tensor) -> Tensor: ...
def gelu(x: Tensor) -> Tensor:
    """The tanh form."""

def gelu_erf(x: Tensor) -> Tensor: ...
def softmax(x: Tensor) -> Tensor: ...
def rms_norm(x: Tensor, epsilon: float) -> Tensor: ...
def layer_norm(x: Tensor, epsilon: float) -> Tensor: ...
def group_norm(x: Tensor, epsilon: float) -> Tensor:
    """Normalises each group of [tokens, groups, size] over all the tokens of its sequence."""

def rope_table(frequencies: Tensor, magnitude: float = 1.0) -> Tensor: ...
def rope(x: Tensor, table: Tensor, *, interleaved: bool) -> Tensor: ...
def remember(
    keys: Tensor, values: Tensor | None = None, *, window: int = 0, block: int = 1, value_size: int = 0
) -> Tensor:
    """Caches [tokens, heads, size] for `attend`. Without `values`, the first `value_size` of each key are its value.

    Queries see positions less than `window` away, up to the end of their `block`, which may be `WHOLE_SEQUENCE`.
    """

def attend(
    queries: Tensor,
    memory: Tensor,
    *,
    scale: float,
    softcap: float = 0.0,
    sinks: _Operand | None = None,
    bias: _Operand | None = None,
) -> Tensor:
    """Attention over what `remember` gave. If that was in another graph, it is over all of the sequence's source.

    `sinks` is [heads]. `bias` is [heads, 2 * reach + 1], by the key's position less the query's, and goes on as a
    straight line past both ends.
    """

def attend_expanded(queries: Tensor, memory: Tensor, to_keys: _Operand, to_values: _Operand, *, scale: float) -> Tensor:
    """Attention over latents that [heads, rank, size] and [heads, value size, rank] expand to keys and values."""

def attention(queries: Tensor, keys: Tensor, values: Tensor, *, scale: float, window: int = 0) -> Tensor:
    """`remember` and `attend` at once."""

def matmul(weight: _Operand, x: Tensor) -> Tensor:
    """[out, in] with [rows, ..., in], or [heads, out, in] with [rows, heads, in]."""

def moe_route(
    logits: Tensor,
    used: int,
    *,
    sigmoid: bool = False,
    normalize: bool = False,
    bias: _Operand | None = None,
    groups: int = 1,
    groups_used: int = 1,
    group_terms: int = 2,
) -> tuple[Tensor, Tensor]:
    """The chosen experts, best first, and their weights. A group's score is the sum of its best `group_terms`."""

def expert_matmul(weight: _Operand, x: Tensor, choices: Tensor) -> Tensor: ...
def neighbours(x: Tensor, before: int, after: int = 0) -> Tensor:
    """[tokens, before + 1 + after, ...]: the rows around each token, oldest first, and zeros outside its sequence."""

def ssm_scan(x: Tensor, step: Tensor, rates: _Operand, write: Tensor, read: Tensor) -> Tensor:
    """Each token makes a state [size, channels] `exp(step * rates) * state + outer(write, step * x)`, and reads it."""

def linear_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decay: Tensor,
    *,
    rate: Tensor | None = None,
    read_first: bool = False,
) -> Tensor:
    """Each token makes a head's state `decay * state + outer(key, value)`, and reads `query @ state`.

    `decay` is [tokens, heads, key size or 1]. Consecutive heads share a query and key head. With a `rate` [tokens,
    heads] this is the delta rule, which writes `rate * (value - key @ (decay * state))`.
    """
