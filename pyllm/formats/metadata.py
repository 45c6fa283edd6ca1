"""Typed access to a model's keys and values, with the user's overrides."""

import copy
import json
import reprlib
import sys
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ArgumentError, ModelFileError

T = TypeVar("T")

MAX_LAYERS = 1 << 16
# Lists with an entry for each layer are made before any tensor can contradict these, in GGUF and in config.json.
_LAYER_COUNTS = ("block_count", "_layers", "n_layer")

_REQUIRED: Any = object()


class Metadata(Mapping[str, Any]):
    """A read-only mapping with typed getters, whose errors name the key.

    A getter raises if the key is absent, unless it is given a default, which may be None.
    Values are Python scalars, NumPy arrays and sequences of strings.
    """

    def __init__(self, values: Mapping[str, Any], origin: str = "the model's metadata") -> None:
        self._values = dict(values)
        self._origin = origin
        self._prefix = ""
        self._overrides: frozenset[str] = frozenset()
        self._used: set[str] = set()
        self._read_scalars: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        self._used.add(self._prefix + key)
        return self._values[self._prefix + key]

    def __contains__(self, key: object) -> bool:
        return f"{self._prefix}{key}" in self._values

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def items(self) -> ItemsView[str, Any]:
        """The keys and values. Listing an override does not count as using it."""
        return {key: self._values[self._prefix + key] for key in self}.items()

    @property
    def integer(self) -> "Getter[int]":
        """Gets an integer of any width, or the one value of a per-layer array whose entries are all equal."""
        return Getter(self, "an integer", _integer)

    @property
    def number(self) -> "Getter[float]":
        """Gets a finite number."""
        return Getter(self, "a finite number", _number)

    @property
    def flag(self) -> "Getter[bool]":
        """Gets a boolean."""
        return Getter(self, "true or false", _flag)

    @property
    def string(self) -> "Getter[str]":
        """Gets a string."""
        return Getter(self, "a string", _string)

    @property
    def strings(self) -> "Getter[list[str]]":
        """Gets a list of strings. Bytes that are not UTF-8 appear as `surrogateescape` leaves them."""
        return Getter(self, "a list of strings", _strings)

    @property
    def array(self) -> "Getter[NDArray[Any]]":
        """Gets a one-dimensional array of numbers or booleans."""
        return Getter(self, "a list of numbers", _array)

    @overload
    def per_layer(self, key: str, count: int, default: int | Sequence[int] = ...) -> list[int]: ...
    @overload
    def per_layer(self, key: str, count: int, default: None) -> list[int] | None: ...
    def per_layer(self, key: str, count: int, default: int | Sequence[int] | None = _REQUIRED) -> list[int] | None:
        """Gets an integer for each of `count` layers, from an array or from one value for all. Booleans are 0 and 1."""
        if not 0 <= count <= MAX_LAYERS:
            raise ModelFileError(f"{self._origin} claims {count:,} layers, and the limit is {MAX_LAYERS:,}")

        def spread(value: Any) -> list[int] | None:
            if (single := _integer(value)) is not None and np.ndim(value) == 0:
                return [single] * count
            values = _array(value)
            if values is None or len(values) != count or values.dtype.kind == "f":
                return None
            return [int(entry) for entry in values]

        if key not in self and default is not _REQUIRED:
            return None if default is None else spread(default)
        return Getter(self, f"an integer, or one for each of {count} layers", spread)(key)

    def scoped(self, prefix: str) -> "Metadata":
        """A view in which keys are relative to `prefix`, such as "llama."."""
        view = copy.copy(self)
        view._prefix += prefix
        return view

    def overridden(self, overrides: Mapping[str, Any]) -> "Metadata":
        """A copy in which `overrides` replace or add values.

        A replacement must have the type of the value that it replaces. Text, as from a command line, is parsed to that
        type or, if the key is new, to the type of the getter that asks for it.
        """
        if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
            raise ArgumentError(f"overrides must map metadata keys to values, not be {_brief(overrides)}")
        result = copy.copy(self)
        result._values = self._values | {self._prefix + key: value for key, value in overrides.items()}
        result._overrides = self._overrides | {self._prefix + key for key in overrides}
        for key in overrides:
            if key in self:
                result._values[self._prefix + key] = result._getter_like(self._values[self._prefix + key], key)(key)
        result._used = self._used - {self._prefix + key for key in overrides}
        return result

    def as_read(self, key: str) -> Any:
        """A value in the type that a getter last asked for, which an override may not have had."""
        return self._read_scalars.get(self._prefix + key, self._values[self._prefix + key])

    def is_overridden(self, key: str) -> bool:
        """Whether the value is the user's, and not the file's."""
        return self._prefix + key in self._overrides

    def unused_overrides(self) -> list[str]:
        """The overridden keys that nothing has read, through this object or any view of it."""
        return sorted(self._overrides - self._used)

    def invalid(self, key: str, expected: str) -> ArgumentError | ModelFileError:
        """The exception to raise when the value of `key` is not `expected`, which reads like "a positive number"."""
        key = self._prefix + key
        if key not in self._values:
            return ModelFileError(f"{self._origin} lacks the key {key!r}")
        problem = f"{key!r} must be {expected}, not {_brief(self._values[key])}"
        if key in self._overrides:
            return ArgumentError(f"the override {problem}")
        return ModelFileError(f"in {self._origin}, {problem}")

    def _getter_like(self, existing: Any, key: str) -> "Getter[Any]":
        if isinstance(existing, bool):
            return self.flag
        if isinstance(existing, float):
            return self.number
        if isinstance(existing, str):
            return self.string
        if isinstance(existing, int):
            return self.integer
        if _strings(existing):
            return self.strings
        # One integer may stand for a whole per-layer array.
        replacement = parsed(self[key])
        return self.integer if isinstance(replacement, int | np.integer) else self.array


class Getter(Generic[T]):
    """Gets values of one type from a `Metadata`: `getter(key)`, or `getter(key, default)`."""

    def __init__(self, metadata: Metadata, expected: str, convert: Callable[[Any], T | None]) -> None:
        self._metadata = metadata
        self._expected = expected
        self._convert = convert

    @overload
    def __call__(self, key: str, default: T = ...) -> T: ...
    @overload
    def __call__(self, key: str, default: T | None) -> T | None: ...
    def __call__(self, key: str, default: T | None = _REQUIRED) -> T | None:
        metadata = self._metadata
        if key in metadata:
            value = self._convert(metadata[key])
            if value is None and metadata._prefix + key in metadata._overrides:
                value = self._convert(parsed(metadata[key]))
            if isinstance(value, int) and value > MAX_LAYERS and key.endswith(_LAYER_COUNTS):
                raise metadata.invalid(key, f"within the limit of {MAX_LAYERS:,} layers")
            if isinstance(value, bool | int | float | str):
                metadata._read_scalars[metadata._prefix + key] = value
            if value is not None:
                return value
        elif default is not _REQUIRED:
            return default
        raise metadata.invalid(key, self._expected)


# Each converter returns None for a value that does not have its type.


def _integer(value: Any) -> int | None:
    if (values := _array(value)) is not None and len(np.unique(values)) == 1:
        value = values[0]
    number = _number(value)
    return int(value) if number is not None and number.is_integer() else None


def _number(value: Any) -> float | None:
    value = value.item() if isinstance(value, np.generic) else value
    return float(value) if type(value) in (int, float) and abs(value) <= sys.float_info.max else None


def _flag(value: Any) -> bool | None:
    return bool(value) if isinstance(value, int | np.integer | np.bool_) and value in (0, 1) else None


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _strings(value: Any) -> list[str] | None:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return None
    return list(value) if set(map(type, value)) <= {str} else None


def _array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, list | tuple) and all(isinstance(entry, int | float | np.number) for entry in value):
        value = np.array(value)
    return value if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf" else None


def parsed(value: Any) -> Any:
    """What command-line text such as "True", ".5" or "[8, 4]" stands for. Anything else is returned as it is."""
    if isinstance(value, str):
        parsers: list[Callable[[str], Any]] = [int, float, json.loads, lambda text: json.loads(text.lower())]
        for parse in parsers:
            try:
                return parse(value)
            except (ValueError, RecursionError):
                continue
    return value


def _brief(value: Any) -> str:
    return reprlib.repr(value[:7].tolist() if isinstance(value, np.ndarray) and value.ndim else value)
