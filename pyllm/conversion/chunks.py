"""Cutting a long text into the chunks that a model is measured on."""

import contextlib
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm.engine.load import load
from pyllm.engine.model import Model
from pyllm.errors import ArgumentError, ModelFileError
from pyllm.formats.files import NOT_TEXT, StrPath, quoted, read_text

Text: TypeAlias = str | os.PathLike[str] | arguments.TokenIds
"""The text itself, the `Path` of a file that holds it, or its token ids."""


def using(model: Model | StrPath) -> contextlib.AbstractContextManager[Model]:
    """A model that is loaded here is closed afterwards."""
    return contextlib.nullcontext(model) if isinstance(model, Model) else load(model)


def read(text: Text) -> str | arguments.TokenIds:
    if not isinstance(text, os.PathLike):
        return text
    try:
        content = read_text(path := arguments.file_path("text", text))
    except ModelFileError as error:
        raise ArgumentError(str(error)) from None
    if "\0" in content:
        raise ArgumentError(f"{quoted(path)} {NOT_TEXT}")
    return content.removesuffix("\n")


def name_of(text: Text) -> list[str]:
    return [Path(text).name] if isinstance(text, os.PathLike) else []


def cut(model: Model, text: str | arguments.TokenIds, length: int, most: int | None) -> NDArray[np.int32]:
    """[chunks, length] ids, each chunk framed as the model wants a text. What is left over is not used."""
    length = arguments.integer("n_ctx", length, 4)
    most = None if most is None else arguments.integer("chunks", most, 1)
    if length > model.n_ctx:
        raise ArgumentError(f"a chunk of {length} tokens is longer than the model's n_ctx of {model.n_ctx}")
    ids = model.tokenizer.encode(text, add_special=True) if isinstance(text, str) else text
    array = arguments.token_ids(ids, model.vocab_size) if text is ids or len(ids) else np.empty(0, np.int32)
    if len(array) < length:
        hint = "; a file is given as a pathlib.Path" if isinstance(text, str) and os.path.isfile(text) else ""  # noqa: PTH113
        raise ArgumentError(f"the text has {len(array)} tokens, and one chunk takes {length}{hint}")
    chunks = array[: len(array) // length * length].reshape(-1, length)[:most]
    if isinstance(text, str):
        frame = model.tokenizer._vocabulary
        chunks[:, : len(frame.prefix)] = frame.prefix
        if not model._generates or model._has_encoder:
            chunks[:, length - len(frame.suffix) :] = frame.suffix
    return chunks
