"""Measures batching, prefix reuse, speculation, quantized caches and long queues, each against the plain way."""

import argparse
import statistics
import sys
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
from timing import summary, timed

import pyllm

_CODE = """\
def load_records(path, limit=None):
    records = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file):
            if limit is not None and number >= limit:
                break
            fields = line.rstrip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} has {len(fields)} fields")
            records.append({"name": fields[0], "age": int(fields[1]), "city": fields[2]})
    return records


def average_age(records, city):
    ages = [record["age"] for record in records if record["city"] == city]
    if not ages:
        return None
    return sum(ages) / len(ages)
"""
_LETTER = (
    "Dear neighbours, the libary on Mill Street will close for repairs on the first of March, and will reopen in the "
    "middle of April. During that time you can return books at the town hall, where a box stands beside the main door. "
    "No fines will be charged for books that fall due while we are closed. The childrens reading hour moves to the "
    "school, at the usual time on Saturday mornings. We are sorry for the trouble, and we hope that you will enjoy the "
    "new roof, the warmer rooms and the larger selection of maps when you come back."
)
_TASKS = {
    "editing code": f"Rename `records` to `rows` in this code. Reply with the whole code.\n\n```python\n{_CODE}```",
    "editing prose": f"Correct the spelling in this text. Reply with the whole corrected text.\n\n{_LETTER}",
    "a story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "an explanation": "Explain why the seasons change, for a curious child.",
}


def random_ids(model: pyllm.Model, seed: int, *shape: int) -> Any:
    return np.random.default_rng(seed).integers(model.vocab_size, size=shape).tolist()


def batch(options: argparse.Namespace, sequences: int = 8, steps: int = 32) -> None:
    """`generate`, with the default sampling, against bare `decode_batch` calls."""
    model, ratios = pyllm.load(options.model), []
    context = model.context()
    for round_number in range(options.rounds + 1):
        for seq in range(sequences):
            context.remove(seq)
        tokens = random_ids(model, round_number, steps, sequences, 1)
        raw = sum(timed(context.decode_batch, dict(enumerate(step))) for step in tokens)
        ratios.append(raw / timed(model.generate, tokens[0], max_tokens=steps, ignore_eos=True))
    print(f"{sequences * steps / raw:.1f} tokens/s raw; share of that rate:", summary(ratios[1:]))


def prefix(options: argparse.Namespace, length: int = 2000, question: int = 16) -> None:
    """The time to the first token after a prefix and a new question, when the prefix is new and when it is repeated."""
    model, ratios = pyllm.load(options.model), []
    model.generate([1], max_tokens=1)
    for round_number in range(options.rounds):
        shared, questions = random_ids(model, round_number, length), random_ids(model, 99 + round_number, 2, question)
        cold, warm = (timed(model.generate, shared + each, max_tokens=1) for each in questions)
        ratios.append(cold / warm)
    print(f"{cold:.2f} s cold and {warm:.3f} s repeated; times sooner:", summary(ratios))


def speculation(options: argparse.Namespace) -> None:
    model = pyllm.load(options.model)
    draft: Any = pyllm.load(options.draft, quantize=options.draft_quantize) if options.draft else "ngram"
    for name, task in _TASKS.items():
        ratios, messages = [], [{"role": "user", "content": task}]
        for round_number in range(options.rounds):
            settings: dict[str, Any] = {"max_tokens": 200, "seed": round_number, "temperature": options.temperature}
            order = [None, draft] if round_number % 2 else [draft, None]
            results = {each: model.chat(messages, draft=each, **settings) for each in order}
            plain, drafted = results[None], results[draft]
            if plain.tokens != drafted.tokens:
                sys.exit(f"the tokens differ in {name}")
            ratios.append(plain.usage.completion_seconds / drafted.usage.completion_seconds)
        usage = drafted.usage
        counts = f"{usage.completion_tokens} tokens, {usage.accepted_tokens} of {usage.drafted_tokens} guesses right"
        print(f"{name} ({counts}); times as fast:", summary(ratios))


def cache(options: argparse.Namespace, depth: int = 4096, steps: int = 16) -> None:
    """Memory and decoding at a depth, against F16."""
    model = pyllm.load(options.model)
    contexts = {name: model.context(kv_type=name) for name in ("f16", "q8_0", "q4_0")}
    seconds: dict[str, list[float]] = {name: [] for name in contexts}
    prompts = {name: timed(each.decode, random_ids(model, 0, depth)) for name, each in contexts.items()}
    sizes = {name: each.used_bytes for name, each in contexts.items()}
    for _ in range(options.rounds):
        for name, context in contexts.items():
            seconds[name].append(sum(timed(context.decode, [token]) for token in range(steps)))
            context.rewind(0, depth)
    for name, own in seconds.items():
        print(
            f"{name}: {sizes[name] / sizes['f16']:.1%} of the memory, prompt {depth / prompts[name]:.1f} tokens/s,",
            f"decode {steps / statistics.median(own):.1f} tokens/s; times as fast:",
            summary([theirs / ours for ours, theirs in zip(own, seconds["f16"], strict=True)]),
        )


def cache_quality(options: argparse.Namespace, chunks: int = 32) -> None:
    for name in ("f16", "q8_0", "q4_0"):
        with pyllm.load(options.model, kv_type=name) as model:
            print(
                f"{name}: perplexity {pyllm.perplexity(model, options.text, chunks=chunks).perplexity:.4f}", flush=True
            )


def queue(options: argparse.Namespace) -> None:
    """A tiny model shows the queue's own cost best. Memory is Python's peak, since `cache_bytes` bounds the core's."""
    model = pyllm.load(options.model, cache_bytes=64 << 20)

    def run(prompts: list[list[int]]) -> None:
        model.generate(prompts, max_tokens=8, ignore_eos=True, progress=False)

    run(random_ids(model, 0, 2000, 24))  # The cache of prefixes is full from here on.
    seconds: dict[int, list[float]] = {1000: [], 3000: [], 10000: []}
    for round_number in range(options.rounds):
        for count, own in seconds.items():
            own.append(timed(run, random_ids(model, count + round_number, count, 24)) / count)
    for count, own in seconds.items():
        prompts = random_ids(model, count - 1, count, 24)
        tracemalloc.start()
        run(prompts)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"{count} requests: {statistics.median(own) * 1e6:.0f} µs and {peak // count} bytes each")


def main() -> None:
    tests = {
        test.__name__.replace("_", "-"): test for test in (batch, prefix, speculation, cache, cache_quality, queue)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=tests)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--draft", help="for speculation: a draft model, in place of n-grams")
    parser.add_argument("--draft-quantize", help="for that: q8_0 or q4_0")
    parser.add_argument("--temperature", type=float, default=0, help="for speculation")
    parser.add_argument("--text", type=Path, help="for cache-quality")
    options = parser.parse_args()
    if options.test == "cache-quality" and not options.text:
        parser.error("cache-quality needs --text")
    tests[options.test](options)


if __name__ == "__main__":
    main()
