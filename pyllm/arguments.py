"""Checks of what callers pass, with errors that name the argument."""

import contextlib
import inspect
import math
import os
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ArgumentError

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
TokensOrEmbeddings: TypeAlias = TokenIds | NDArray[np.floating[Any]]

LARGEST_LENGTH = 2**31 - 1

_SIZE = re.compile(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)

_Function = TypeVar("_Function")


def integer(name: str, value: object, least: int = 0, most: int = LARGEST_LENGTH) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= int(value) <= most:
        raise ArgumentError(f"{name} must be an integer from {least} to {most}, not {reprlib.repr(value)}")
    return int(value)


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    is_real = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not is_real or not least <= value <= min(most, 3e38):
        bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise ArgumentError(f"{name} must be a finite number {bounds}, not {reprlib.repr(value)}")
    return float(value)


def byte_count(name: str, value: object) -> int:
    """From a number of bytes, or from text such as "900M" (10^6 each), "1.5G" or "850MiB" (2^20 each)."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value)):
            raise ArgumentError(f"{name} must be a size such as 900M or 4.5G, not {value!r}")
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        value = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return integer(name, value, 1, 2**62)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def check_text(text: object, what: str) -> None:
    """Refuse anything but a string of valid Unicode."""
    if not isinstance(text, str):
        raise ArgumentError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise ArgumentError(
            f"{what} is not valid Unicode: lone surrogate U+{code:04X} at index {error.start}"
        ) from None


def choice(name: str, value: object, options: Collection[str]) -> str:
    """One of some lower-case words, given in any case."""
    if not isinstance(value, str) or value.lower() not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(options)}, not {reprlib.repr(value)}")
    return value.lower()


def function(name: str, value: _Function) -> _Function:
    if value is not None and not callable(value):
        raise ArgumentError(f"{name} must be a function, not {reprlib.repr(value)}")
    return value


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """That of a caller's function, whose annotations may name what exists only for a type checker."""
    if sys.version_info >= (3, 14):  # These evaluate annotations only when something reads them.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def file_path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    with contextlib.suppress(UnicodeEncodeError):
        if isinstance(text, str) and text and b"\0" not in os.fsencode(text) and not text.endswith(os.sep):
            return Path(os.path.expanduser(text))  # noqa: PTH111  # Path's own raises for an unknown user.
    raise ArgumentError(f"{name} needs the path of a file, not {reprlib.repr(value)}")


def token_ids(ids: object, vocabulary_size: int) -> NDArray[np.int32]:
    """At least one id, each within the vocabulary."""
    # A step leaves the processor's caches cold, and each call of NumPy then takes some 20 µs.
    if type(ids) is list and len(ids) == 1 and type(ids[0]) is int and 0 <= ids[0] < vocabulary_size:
        return np.array(ids, np.int32)
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.shape == (0,):
        raise ArgumentError("the prompt is empty: there must be at least one token")
    if array.ndim != 1 or not (array.dtype.kind in "iu" or all(type(entry) is int for entry in array)):
        raise ArgumentError(f"token ids must be a flat list of integers, not {reprlib.repr(ids)}")
    if (outside := (array < 0) | (array >= vocabulary_size)).any():
        index = int(outside.argmax())
        raise ArgumentError(f"token id {array[index]} at index {index} is outside the vocabulary of {vocabulary_size}")
    return array.astype(np.int32)


def is_embeddings(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind == "f"


def embeddings(value: Any, width: int) -> NDArray[np.float32]:
    """A copy of at least one finite row of the model's width."""
    if len(value) == 0 or value.shape[1] != width:
        raise ArgumentError(f"embeddings must be [tokens, {width}] with at least one token, not {list(value.shape)}")
    with np.errstate(over="ignore"):
        rows = np.array(value, np.float32, order="C")
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise ArgumentError(f"the embedding at index {int(is_finite.argmin())} holds a NaN or an infinity")
    return rows
