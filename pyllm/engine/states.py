"""Saves a sequence with its tokens, and restores it if it fits a context."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

import numpy as np

from pyllm import arguments
from pyllm._runtime import Sequence
from pyllm.engine.history import History
from pyllm.engine.identity import Identity, differences
from pyllm.engine.runner import Runner
from pyllm.errors import ArgumentError, ContextFullError, StateFileError
from pyllm.formats.files import StrPath, opened, quoted, replacing
from pyllm.formats.state import StateReader, StateWriter

Saved: TypeAlias = StrPath | bytes | bytearray | memoryview


def save(history: History, runner: Runner, identity: Identity, target: StrPath | None) -> bytes | None:
    if target is None:
        _write(memory := io.BytesIO(), history, runner, identity)
        return memory.getvalue()
    path = arguments.file_path("a state", target)
    try:
        with replacing(path) as file:
            _write(file, history, runner, identity)
    except OSError as error:
        raise StateFileError(f"cannot write {quoted(path)}: {error.strerror}") from None
    return None


def restore(saved: Saved, runner: Runner, identity: Identity, vocabulary_size: int) -> History:
    with _reading(saved) as reader:
        length, source_length = _check_header(reader, runner, identity)
        tokens = np.frombuffer(reader.read(4 * length), "<i4")
        if (np.maximum(tokens, ~tokens) >= vocabulary_size).any():
            raise reader.refusal("is damaged: it has tokens outside the vocabulary")
        sequence, source = Sequence(runner.cache), Sequence((runner.encoder or runner).cache)
        try:
            if runner.encoder and source_length:
                source.restore(runner.encoder.graph, source_length, reader.read)
                sequence.attach(source)
            sequence.restore(runner.graph, length, reader.read)
            reader.finish()
        except BaseException as error:
            sequence.clear()
            if isinstance(error, ArgumentError):
                raise reader.refusal(f"is damaged: {error}") from None
            raise
        finally:
            source.clear()
    return History(sequence, tokens.tolist())


def _write(file: BinaryIO, history: History, runner: Runner, identity: Identity) -> None:
    sequence, source = history.sequence, history.sequence.attached()
    try:
        writer = StateWriter(file, {**identity, "length": len(sequence), "source_length": len(source or ())})
        writer.write(np.array(history.entries, "<i4").tobytes())
        if runner.encoder and source:
            source.save(runner.encoder.graph, writer.write)
        sequence.save(runner.graph, writer.write)
        writer.finish()
    finally:
        if source:
            source.clear()


@contextlib.contextmanager
def _reading(saved: Saved) -> Iterator[StateReader]:
    if isinstance(saved, bytes | bytearray | memoryview):
        yield StateReader(io.BytesIO(bytes(saved)), "the state")
    else:
        with opened(path := arguments.file_path("a state", saved), StateFileError) as file:
            yield StateReader(file, quoted(path))


def _check_header(reader: StateReader, runner: Runner, identity: Identity) -> tuple[int, int]:
    """Returns the lengths of the sequence and of its source."""
    try:
        difference = next(differences(reader.header, identity), None)
        length, source_length = (arguments.integer(key, reader.header[key]) for key in ("length", "source_length"))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise reader.refusal(f"is damaged: its header lacks a field or has a bad one ({error!r})") from None
    if difference:
        raise reader.refusal(difference)
    if (source_length and not runner.encoder) or (runner.encoder and length and not source_length):
        raise reader.refusal("is damaged: the length of its encoder's input does not fit the model")
    if (longest := max(length, source_length)) > runner.settings.n_ctx:
        raise ContextFullError(f"the state has {longest} tokens, which exceeds n_ctx={runner.settings.n_ctx}")
    return length, source_length
