"""Measures a quantized model's perplexity, and its KL divergence from the unquantized one, as llama-perplexity does.

The text is cut into chunks that each start from an empty context, and the second half of each is scored.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pyllm


def log_probabilities(model: pyllm.Model, chunks: NDArray[np.int64]) -> Iterator[NDArray[np.float32]]:
    half = chunks.shape[1] // 2
    for chunk in chunks:
        with model.context() as context:
            context.decode(chunk[:half], logits="none")
            logits = context.decode(chunk[half:-1], logits="all")
        logits -= logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("base", help="the unquantized model")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()

    with pyllm.load(options.base) as base:
        ids = base.tokenizer.encode(options.text.read_text("utf-8"), add_special=True)
        if len(ids) < options.chunks * options.length:
            parser.error(f"the text has only {len(ids)} tokens")
        chunks = np.reshape(ids[: options.chunks * options.length], (options.chunks, options.length))
        if ids[0] == base.tokenizer.bos_id:
            chunks[:, 0] = ids[0]
        expected = np.concatenate(list(log_probabilities(base, chunks)))

    targets = chunks[:, options.length // 2 + 1 :].ravel()
    for source in options.models:
        with pyllm.load(source) as model:
            actual = np.concatenate(list(log_probabilities(model, chunks)))
        perplexity = np.exp(-actual[np.arange(len(targets)), targets].mean())
        divergence = (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
        print(f"{source}: perplexity {perplexity:.3f}, KL divergence {divergence:.5f}")


if __name__ == "__main__":
    main()
