"""`pyllm.perplexity`."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyllm.conversion.chunks import Text, cut, read, using
from pyllm.conversion.progress import Progress, advancing
from pyllm.engine.context import Context
from pyllm.engine.model import Model
from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllm.formats.files import StrPath

_ROWS_AT_ONCE = 256  # of logits, which take up to a megabyte each


@dataclass(frozen=True)
class Perplexity:
    """How well a model predicts a text. Each `_error` is a standard error. The last five need a base model."""

    perplexity: float
    perplexity_error: float
    tokens: int
    """How many were scored."""
    chunks: int
    base_perplexity: float | None = None
    divergence: float | None = None
    """The mean Kullback-Leibler divergence from the base model's distribution, in nats."""
    divergence_error: float | None = None
    agreement: float | None = None
    """The share of tokens for which both models think the same one likeliest."""
    agreement_error: float | None = None


def perplexity(
    model: Model | StrPath,
    text: Text,
    *,
    base: Model | StrPath | None = None,
    n_ctx: int = 512,
    chunks: int | None = None,
    progress: Progress = None,
) -> Perplexity:
    """Measure as llama.cpp does: each chunk of a text starts from nothing, and its second half is scored.

    Args:
        model: A loaded model, or what `load` takes.
        text: The text itself, the `Path` of a file, or token ids.
        base: A model to compare with, usually the unquantized one.
        n_ctx: The tokens in a chunk.
        chunks: The most chunks to use. By default, all.
        progress: False for no bar, or a function of the chunks done and the total, which can return False to cancel.
    """
    content, scores = read(text), defaultdict(list)
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(using(each)) for each in (model, *([] if base is None else [base]))]
        ids = cut(models[0], content, n_ctx, chunks)
        for each in models:
            _check(each)
        if base is not None and (
            models[0].vocab_size != models[1].vocab_size
            or not np.array_equal(ids, cut(models[1], content, n_ctx, chunks))
        ):
            raise ArgumentError("the base model has another vocabulary, or splits the text differently")
        contexts = [stack.enter_context(each.context(n_ctx=n_ctx)) for each in models]
        with advancing(progress, "Scoring", len(ids)) as advance:
            for chunk in ids:
                for name, values in _scores(contexts, chunk):
                    scores[name].append(values)
                advance(1)

    (loss, loss_error), tokens = _mean_and_error(scores["loss"]), sum(map(len, scores["loss"]))
    own = _exp(loss), _exp(loss) * loss_error, tokens, len(ids)
    if base is None:
        return Perplexity(*own)
    base_loss, _ = _mean_and_error(scores["base loss"])
    return Perplexity(
        *own, _exp(base_loss), *_mean_and_error(scores["divergence"]), *_mean_and_error(scores["agreement"])
    )


def _check(model: Model) -> None:
    if not model._generates or model._has_encoder or model._open_network().architecture.unmasks:
        raise UnsupportedError(
            f"this {model.architecture} model does not predict a text's next token, so it has no perplexity"
        )


def _scores(contexts: list[Context], chunk: NDArray[np.int32]) -> Iterator[tuple[str, NDArray[np.generic]]]:
    """Each kind of score, for some of the chunk's tokens at a time."""
    half = len(chunk) // 2
    for context in contexts:
        context.remove(0)
        context.decode(chunk[:half], logits="none")
    for start in range(half, len(chunk) - 1, _ROWS_AT_ONCE):
        part = chunk[start : start + _ROWS_AT_ONCE + 1]
        own, *others = (_log_softmax(context.decode(part[:-1], logits="all")) for context in contexts)
        targets = np.arange(len(part) - 1), part[1:]
        yield "loss", -own[targets]
        for base in others:
            yield "base loss", -base[targets]
            yield "agreement", own.argmax(axis=1) == base.argmax(axis=1)
            own -= base
            own *= np.exp(base, out=base)
            yield "divergence", -own.sum(axis=1)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(peaks := logits.max(axis=1, keepdims=True)).all():
        raise ModelFileError("the model gives logits that are not finite; `pyllm trace --check-nan` finds the cause")
    logits -= peaks
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def _mean_and_error(parts: list[NDArray[np.generic]]) -> tuple[float, float]:
    values = np.concatenate(parts).astype(np.float64)
    return float(values.mean()), math.sqrt(values.var() / max(len(values) - 1, 1))


def _exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
