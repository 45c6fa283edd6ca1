"""Eval callbacks: showing named tensors to Python or to C while a step runs."""

from __future__ import annotations

import difflib
import fnmatch
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import Graph, Tensor
from pyllm._runtime import NativeCallback
from pyllm.engine.devices import device_name
from pyllm.errors import ArgumentError

EVERY_OP = ("*", "*/*")

_HEADS, _WEIGHTS = "attn_heads", "attn_weights"


@dataclass(eq=False, slots=True)
class Activation:
    """A tensor that was just computed, for one batch of tokens. Its arrays are copies, and safe to keep."""

    name: str
    values: NDArray[Any]
    """float32, or int32 for a router's choices."""
    sequences: NDArray[np.int64]
    """The `seq` of each row. Like `positions` it is read-only, and empty for a tensor that is the same in any step."""
    positions: NDArray[np.int32]
    """The position of each row in its sequence."""
    op: str
    inputs: tuple[str, ...]
    """The names of the tensors and the weights that the op read."""
    device: str


EvalCallback: TypeAlias = Callable[[Activation], NDArray[Any] | None]
OnEval: TypeAlias = EvalCallback | tuple[Any, Any] | Any
"""Also a function in C: a capsule, a ctypes function, or a pair of that and its user data."""
Patterns: TypeAlias = str | Sequence[str]


class Watch(NamedTuple):
    """What the plans of one graph need of an observer."""

    observed: Sequence[str] = ()
    weighed: Sequence[str] = ()
    native: NativeCallback | None = None
    show: Callable[[int, NDArray[Any], tuple[NDArray[Any], NDArray[Any]]], NDArray[Any] | None] | None = None


class Observer:
    """Calls `on_eval` for the tensors whose names match one of some shell-style patterns."""

    def __init__(self, on_eval: OnEval, patterns: Patterns | None) -> None:
        self._native = _native(on_eval)
        self._on_eval: Any = on_eval if self._native else arguments.function("on_eval", on_eval)
        if patterns is None:
            patterns = EVERY_OP if self._native else "*"
        self._patterns = checked_patterns(patterns)
        self._replacements = 0

    @staticmethod
    def of(on_eval: OnEval, patterns: Patterns | None) -> Observer | None:
        if on_eval is None and patterns not in (None, "*"):
            raise ArgumentError("eval_names would have no effect without on_eval")
        return on_eval if on_eval is None or isinstance(on_eval, Observer) else Observer(on_eval, patterns)

    @property
    def replacements(self) -> int:
        """How many tensors the callback has changed."""
        return self._native.changes if self._native else self._replacements

    def check(self, graphs: Iterable[Graph]) -> None:
        """Refuses a pattern that matches none of a model's tensors."""
        if self._patterns != list(EVERY_OP):
            check_patterns(self._patterns, [name for graph in graphs for name in self._offered(graph)])

    def watch(self, graph: Graph) -> Watch:
        offered = self._offered(graph)
        chosen = [name for name in offered if any(matches(name, pattern) for pattern in self._patterns)]
        own = graph.names.keys()
        observed, weighed = [name for name in chosen if name in own], [name for name in chosen if name not in own]
        facts = [(name, *_origin(offered[name])) for name in observed + weighed]

        def show(index: int, values: NDArray[Any], rows: tuple[NDArray[Any], NDArray[Any]]) -> NDArray[Any] | None:
            name, op, inputs, device = facts[index]
            shape, dtype = values.shape, values.dtype
            replacement = self._on_eval(Activation(name, values, rows[0], rows[1], op, inputs, device))
            if replacement is None:
                return None
            if index >= len(observed):
                raise ArgumentError(
                    f"{name} is computed only to be seen, so on_eval must return None; change its {_HEADS}"
                )
            self._replacements += 1
            return _fitted(replacement, name, shape, dtype)

        return Watch(observed, [name.removesuffix(_WEIGHTS) + _HEADS for name in weighed], self._native, show)

    def _offered(self, graph: Graph) -> dict[str, Tensor]:
        """In C, attention's weights come from a function of their own."""
        offered = {}
        for name, tensor in graph.names.items():
            if name.endswith(_HEADS) and tensor._op == "attention" and not self._native:
                offered[name.removesuffix(_HEADS) + _WEIGHTS] = tensor
            offered[name] = tensor
        return offered


def checked_patterns(patterns: object) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or not patterns or not all(isinstance(each, str) for each in patterns):
        raise ArgumentError(f"tensor names must be a pattern or a list of patterns, not {reprlib.repr(patterns)}")
    return list(patterns)


def matches(name: str, pattern: str) -> bool:
    """Ops without names of their own, and attention's weights, are many and costly. A pattern must spell them out."""
    is_meant = ("/" in name) == ("/" in pattern) and name.endswith(_WEIGHTS) <= ("weights" in pattern)
    return is_meant and fnmatch.fnmatchcase(name, pattern)


def check_patterns(patterns: Iterable[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            alike = [name for name in names if ("/" in name) == ("/" in pattern)]
            near = ", ".join(difflib.get_close_matches(pattern, alike, cutoff=0))
            raise ArgumentError(f"no tensor's name matches {pattern!r}; the nearest are {near}")


def _origin(tensor: Tensor) -> tuple[str, tuple[str, ...], str]:
    """The op that computes it, that op's inputs, and its device."""
    root = tensor._operands[0] if tensor._op == "view" else tensor
    return root._op, tuple(_input_names(root)), device_name(root.device)


def _input_names(tensor: Tensor) -> Iterator[str]:
    for operand in tensor._operands:
        if operand._op == "cache_write" or (operand._op == "view" and not operand._name):
            yield from _input_names(operand)
        else:
            yield operand._name or {"weight": "constant"}.get(operand._op, operand._op)


def _fitted(replacement: object, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if not isinstance(replacement, np.ndarray):
        raise ArgumentError(
            f"on_eval must return None or an array of {shape} for {name}, not {reprlib.repr(replacement)}"
        )
    if replacement.shape != shape:
        raise ArgumentError(f"on_eval must return None or an array of {shape} for {name}, not {replacement.shape}")
    if replacement.dtype.kind not in ("biuf" if dtype.kind == "f" else "iu"):
        raise ArgumentError(f"on_eval must return numbers that {dtype} can hold for {name}, not {replacement.dtype}")
    fitted = np.ascontiguousarray(replacement, dtype).reshape(shape)
    if dtype.kind != "f" and not np.array_equal(fitted, replacement):
        raise ArgumentError(f"on_eval must return numbers that {dtype} can hold for {name}")
    return fitted


def _native(on_eval: Any) -> NativeCallback | None:
    """A bare integer is never taken for an address: a slip would end the process."""
    function, user = on_eval if isinstance(on_eval, tuple) and len(on_eval) == 2 else (on_eval, None)
    if not (ctypes := sys.modules.get("ctypes")) or not isinstance(function, ctypes._CFuncPtr):
        return NativeCallback.of_capsule(on_eval)
    if not function:
        raise ArgumentError("on_eval is a null pointer")
    pointers = type(None), type(ctypes.byref(ctypes.c_int())), ctypes._Pointer, ctypes.Array, ctypes.c_void_p
    if not isinstance(user, pointers):
        raise ArgumentError(f"on_eval's user data must be a pointer, such as ctypes.byref(x), not {user!r}")
    user_address = ctypes.cast(user, ctypes.c_void_p).value or 0
    return NativeCallback(ctypes.cast(function, ctypes.c_void_p).value, user_address, on_eval)
