"""The exceptions that pyllm raises on purpose, and its warning category."""

import re
from typing import Any

# C0 and C1 controls other than tab and newline, and the surrogates that stand for bytes that are not UTF-8.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, unsafe: re.Pattern[str] = UNSAFE) -> str:
    """The text with its control characters spelled out. A message may quote a stranger's file, and reach a terminal."""
    return unsafe.sub(lambda match: ascii(match[0])[1:-1], text)


class Error(Exception):
    """The base of every exception that pyllm raises on purpose."""

    completions: list[Any] | None = None
    """If it ended one of a call's several generations: the results of all of them, in order."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ArgumentError(Error, ValueError):
    """An argument has a value or a type that the call cannot use."""


class GrammarError(ArgumentError):
    """A schema, regex or grammar is invalid or cannot be enforced, or a token or a text does not fit it."""


class ModelFileError(Error):
    """A model cannot be found or read, or its files are damaged or inconsistent."""


class StateFileError(Error):
    """A saved state cannot be read or written, is damaged, or belongs to another model or other settings."""


class UnsupportedError(Error):
    """The request or the file is valid, but needs something that pyllm does not have."""


class TemplateError(Error):
    """A chat template is missing, is broken, or rejects the messages."""


class ContextFullError(Error):
    """A sequence would outgrow `n_ctx`, or the cache would outgrow `cache_bytes`."""

    _counts: tuple[int, int] | None = None
    """If it is a prompt that does not fit: its tokens, and `n_ctx`."""


class OutOfMemoryError(Error, MemoryError):
    """The system or a GPU refused memory, or the system refused threads."""


class DeviceError(Error):
    """A GPU was asked for and cannot be used, or it failed."""


class SamplingError(Error):
    """No token can be chosen: the logits are not finite, every token is ruled out, or a Python sampler failed."""


class StateError(Error):
    """The object is closed, or another call is using it."""


class CancelledError(Error):
    """A callback asked for the work to stop."""


class ModelWarning(UserWarning):
    """Something about a model deserves attention, but does not stop it from running."""

    def __str__(self) -> str:
        return printable(super().__str__())


def _from_status(status: int, message: str) -> Error:
    """The exception for a `pyllm_status` of the core."""
    kinds = [ArgumentError, UnsupportedError, OutOfMemoryError, ContextFullError, CancelledError, DeviceError]
    return kinds[status - 1](message)
