"""Python callables as samplers."""

import reprlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllm._runtime import Chain
from pyllm.arguments import signature_of
from pyllm.errors import ArgumentError, SamplingError

LogitsFunction: TypeAlias = Callable[..., ArrayLike | None]
"""Takes `(logits)` or `(tokens, logits)`, and returns new logits, or None if it changed them in place."""


class Function:
    """A user's callable, with what it takes found out and what it returns checked."""

    def __init__(self, function: LogitsFunction) -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._takes_tokens = not _can_take(function, 1)
        if self._takes_tokens and not _can_take(function, 2):
            raise ArgumentError(f"the sampler {self.name} must take (logits) or (tokens, logits)")

    def __call__(self, chain: Chain, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        try:
            result = self._function(chain.history, logits) if self._takes_tokens else self._function(logits)
            values = logits if result is None else np.asarray(result)
        except (KeyboardInterrupt, SystemExit):  # These are meant for the thread, and not for one request.
            raise
        except BaseException as error:
            raise SamplingError(f"the sampler {self.name} raised {type(error).__name__}: {error}") from error
        if values.dtype.kind not in "iuf" or values.shape != logits.shape:
            found = f"{values.dtype} {list(values.shape)}" if isinstance(result, np.ndarray) else reprlib.repr(result)
            raise SamplingError(f"the sampler {self.name} must return {len(logits)} logits or None, not {found}")
        return as_logits(values)


def as_logits(values: NDArray[np.generic]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float32)


def _can_take(function: LogitsFunction, count: int) -> bool:
    try:
        signature_of(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not say.
        pass
    return True
