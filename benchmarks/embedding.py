"""Embeds the same sentences with pyllm and with sentence-transformers, in turn and on the same number of threads."""

import argparse
import importlib
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyllm
from pyllm._graph import default_threads

_PEER = "sentence-transformers"


def mixed_sentences(path: Path, count: int) -> list[str]:
    """A seeded sample of a text's sentences, which repeats them only if there are too few."""
    paragraphs = (" ".join(part.split()) for part in re.split(r"\n\s*\n", path.read_text("utf-8-sig")))
    found = [sentence for part in paragraphs for sentence in re.split(r"(?<=[.!?]) ", part) if sentence]
    if not found:
        raise SystemExit(f"{path} has no text")
    return random.Random(0).sample(found * -(-count // len(found)), count)


def engines(source: str, threads: int, peer_batch: int) -> dict[str, Callable[[list[str]], Any]]:
    """Each tokenizes, truncates to the model's limit, pools and normalizes."""
    importlib.import_module("torch").set_num_threads(threads)
    peer = importlib.import_module("sentence_transformers").SentenceTransformer(source, device="cpu")
    return {
        _PEER: partial(peer.encode, batch_size=peer_batch, normalize_embeddings=True),
        "pyllm": partial(pyllm.load(source, threads=threads).embed, truncate=True),
        "pyllm q8_0": partial(pyllm.load(source, "q8_0", threads=threads).embed, truncate=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=1000, help="of sentences")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-batch", type=int, default=32, help="the peer's batch_size")
    options = parser.parse_args()
    if options.rounds < 5 or options.count < 1:
        parser.error("there must be at least 5 rounds and one sentence")

    sentences = mixed_sentences(options.text, options.count)
    embedders = engines(options.model, options.threads, options.peer_batch)
    results = {name: embed(sentences) for name, embed in embedders.items()}  # This warms each up, too.
    seconds: dict[str, list[float]] = {name: [] for name in embedders}
    order = list(embedders)
    for _ in range(options.rounds):
        for name in order:
            started = time.perf_counter()
            embedders[name](sentences)
            seconds[name].append(time.perf_counter() - started)
        order.append(order.pop(0))

    words = [len(sentence.split()) for sentence in sentences]
    print(f"{len(sentences)} sentences of {min(words)} to {max(words)} words, on {options.threads} threads")
    for name, times in seconds.items():
        line = f"{name}: {len(sentences) / statistics.median(times):.0f} sentences/s"
        if name != _PEER:
            ratios = [theirs / ours for ours, theirs in zip(times, seconds[_PEER], strict=True)]
            line += f", {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) times as fast"
            line += f", lowest cosine {(results[name] * results[_PEER]).sum(axis=1).min():.6f}"
        print(line)


if __name__ == "__main__":
    main()
