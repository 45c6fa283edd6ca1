"""`pyllm embed`."""

import contextlib
import dataclasses
import io
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Argument, Option

from pyllm import arguments
from pyllm.cli import inputs
from pyllm.cli.adapters import Adapters
from pyllm.cli.options import AsJson, Loading, Source
from pyllm.cli.terminal import note
from pyllm.errors import ArgumentError, UnsupportedError

_Results = NDArray[np.float32] | list[NDArray[np.float32]]

_FORMATS = ["json", "jsonl", "npy", "array", "raw"]
_POOLINGS = ["none", "mean", "first", "cls", "last", "rank"]


@dataclass(frozen=True)
class Input:
    """Where the texts come from."""

    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="By default, the lines of stdin.")] = None
    prompts: Annotated[list[str] | None, Option("--prompt", "-p", help="Texts, one on each line.")] = None
    files: Annotated[list[Path] | None, Option("--file", "-f", help="A file of those, or - for stdin.")] = None
    separator: Annotated[
        str | None,
        Option("--separator", "--embd-separator", help="What parts the texts, in place of a line's end. '': nothing."),
    ] = None

    def read(self) -> list[str]:
        files = self.files or []
        if not (self.texts or self.prompts or files):
            if inputs.is_interactive():
                raise ArgumentError("there is no text; give some as arguments, with -f or through a pipe")
            files = [Path("-")]
        contents = [inputs.read_piped() if str(file) == "-" else inputs.read_file(file) for file in files]
        parts = [text for content in [*(self.prompts or []), *contents] for text in self._split(content)]
        return [*(self.texts or []), *parts]

    def _split(self, content: str) -> list[str]:
        # Files that were joined keep their byte order marks.
        content = re.sub(r"\r\n?", "\n", content).replace("\n\ufeff", "\n")
        parts = [content] if self.separator == "" else content.split(self.separator or "\n")
        while parts and not parts[-1].strip():
            parts.pop()
        texts = [part.strip("\n") for part in parts if part.strip()]
        if len(texts) < len(parts):
            note(f"note: blank texts get no result, and there are {len(parts) - len(texts)}")
        return texts


@dataclass(frozen=True)
class Output:
    """Where the results go, and in what form."""

    path: Annotated[Path | None, Option("--output", "-o", help="A file, whose suffix can give the format.")] = None
    named_format: Annotated[
        str | None, Option("--format", "--embd-output-format", help="json (default), jsonl, npy, array or raw.")
    ] = None
    as_json: AsJson = False

    def checked_format(self) -> str:
        """Fails before any work is done, if the results could not be written."""
        suffix = self.path.suffix[1:].lower() if self.path else ""
        usual = suffix if suffix in _FORMATS and not self.as_json else "json"
        chosen = arguments.choice("--format", self.named_format or usual, _FORMATS)
        if self.as_json and chosen != "json":
            raise ArgumentError(f"--json contradicts --format {chosen}")
        if (target := self._target) and (target.is_dir() or not target.parent.is_dir()):
            raise ArgumentError(f"cannot write {str(self.path)!r}: it must be a file in a folder that exists")
        if chosen == "npy" and not self.path and sys.stdout.isatty():
            raise ArgumentError("npy is binary; send it to a file with -o")
        return chosen

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[bytes], object]]:
        with self._target.open("wb") if self._target else contextlib.nullcontext(sys.stdout.buffer) as stream:
            yield stream.write

    @property
    def _target(self) -> Path | None:
        return self.path and arguments.file_path("--output", self.path)


@dataclass(frozen=True)
class _Loading(Loading):
    step_size: Annotated[int | None, Option("--ubatch-size", "-ub", min=1, help="As -b. The smaller counts.")] = None


def embed(
    *,
    source: Source,
    given: Input,
    query: Annotated[str | None, Option("--query", "-q", help="Score each text as an answer to this.")] = None,
    as_ids: Annotated[bool, Option("--ids", help="Each text is a list of token ids.")] = False,
    pooling: Annotated[str | None, Option(help="none, mean, first (or cls) or last, in place of the model's.")] = None,
    normalize: Annotated[bool | None, Option("--normalize/--no-normalize", help="To length 1 (default).")] = None,
    norm: Annotated[int | None, Option("--embd-normalize", help="The same: 2 for length 1, or -1 for none.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Shorten texts that are too long for the model.")] = False,
    output: Output,
    adapters: Adapters,
    loading: _Loading,
) -> None:
    """Embed texts or, with --query, rank them."""
    if source.flagged and source.positional is not None:  # With -m, the first argument is a text.
        given = dataclasses.replace(given, texts=[source.positional, *(given.texts or [])])
        source = dataclasses.replace(source, positional=None)
    _ = source.name  # A missing model is reported before stdin is waited for.
    sizes = [size for size in (loading.batch_size, loading.step_size) if size]
    loading = dataclasses.replace(loading, batch_size=min(sizes, default=None))
    pooling = pooling if pooling is None else arguments.choice("--pooling", pooling, _POOLINGS)
    normalize = _normalizes(normalize, norm)
    if query is None and pooling == "rank":
        raise ArgumentError("--pooling rank needs a --query")
    if query is not None and (pooling not in (None, "rank") or normalize or as_ids):
        raise ArgumentError("--query gives scores for texts, so it cannot take --pooling, --normalize or --ids")
    form, texts = output.checked_format(), given.read()
    items = [_token_ids(text, index) for index, text in enumerate(texts)] if as_ids else texts

    with loading.load(source) as model:
        lora = adapters.load(model)
        if query is None:
            pooling = "first" if pooling == "cls" else pooling
            results = model.embed(items, normalize is not False, pooling=pooling, truncate=truncate, lora=lora)
        else:
            results = model.rerank(query, texts, truncate=truncate, lora=lora)
    if form == "npy":
        pieces = iter([_npy(results)])
    else:
        pieces = (text.encode() for text in _formatted(form, texts, results, are_scores=query is not None))
    with output.opened() as write:
        for piece in pieces:
            write(piece)


def _normalizes(switch: bool | None, norm: int | None) -> bool | None:
    if norm not in (None, -1, 2):
        raise UnsupportedError(f"--embd-normalize takes 2 (Euclidean) or -1 (none), not {norm}")
    if norm is not None and switch not in (None, norm == 2):
        raise ArgumentError(f"--embd-normalize {norm} contradicts --{'' if switch else 'no-'}normalize")
    return switch if norm is None else norm == 2


def _token_ids(text: str, index: int) -> list[int]:
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ArgumentError(f"with --ids, text {index} must be integers, not {text[:40]!r}") from None


def _npy(results: _Results) -> bytes:
    if isinstance(results, list):
        if len(results) != 1:
            raise ArgumentError("without pooling, an npy file holds the rows of just one text; use --format jsonl")
        results = results[0]
    buffer = io.BytesIO()
    np.save(buffer, results)
    return buffer.getvalue()


def _formatted(form: str, texts: Sequence[str], results: _Results, *, are_scores: bool) -> Iterator[str]:
    """A text's result at a time. JSON is ASCII, and so safe for a terminal."""
    if form == "raw":
        yield from (" ".join(map(str, row)) + "\n" for result in results for row in np.atleast_2d(result))
        return
    if form == "array":
        entries: Iterator[object] = map(_plain, results)
    else:
        order = sorted(range(len(texts)), key=lambda index: -results[index] if are_scores else 0)
        field = "score" if are_scores else "embedding"
        entries = ({"index": index, "text": texts[index], field: _plain(results[index])} for index in order)
    if form == "jsonl":
        yield from (json.dumps(entry) + "\n" for entry in entries)
        return
    yield "[" if form == "array" else '{"object": "list", "data": ['
    yield from (("," if index else "") + "\n  " + json.dumps(entry) for index, entry in enumerate(entries))
    yield "\n]\n" if form == "array" else "\n]}\n"


def _plain(values: NDArray[np.float32]) -> Any:
    """With the fewest digits that give the same float32 back."""
    return np.asarray(values).astype(str).astype(float).tolist()
