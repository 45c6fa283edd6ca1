"""Measures sampling: chains against llama.cpp's, decoding under a schema, and the memory of log-probabilities."""

import argparse
import re
from pathlib import Path

import numpy as np
from llama_samplers import LlamaChain
from numpy.typing import NDArray
from timing import summary, timed

import pyllm
from pyllm.samplers import Dist, MinP, Sampler, Temperature, TopK, TopP

_VOCABULARY = 150_000
_TEXT = "The river rises in the hills north of the town, and by the time that it reaches the old mill it has become"
_CHAINS: dict[str, tuple[list[Sampler], dict[str, tuple[float, ...]]]] = {
    "default": (
        [TopK(40), TopP(0.95), MinP(0.05), Temperature(0.8), Dist(1)],
        {"top_k": (40,), "top_p": (0.95, 0), "min_p": (0.05, 0), "temp_ext": (0.8, 0, 1), "dist": (1,)},
    ),
    "top-p alone": ([TopP(0.95), Dist(1)], {"top_p": (0.95, 0), "dist": (1,)}),
    "no filter": ([Dist(1)], {"dist": (1,)}),
}
_STRING = {"type": "string", "maxLength": 200}
_BOOK = {"title": _STRING, "year": {"type": "integer"}, "summary": _STRING, "tags": {"type": "array", "items": _STRING}}
_SCHEMAS = {
    "records": {"type": "array", "minItems": 20, "items": {"properties": _BOOK, "required": list(_BOOK)}},
    "one long string": {"type": "string", "minLength": 1000},
}


def widened_logits(model: pyllm.Model) -> NDArray[np.float32]:
    """Real rows, filled up with more of their own unlikelier half."""
    rows, random = model.context().decode(model.tokenizer.encode(_TEXT), logits="all"), np.random.default_rng(0)
    extra = max(_VOCABULARY - model.vocab_size, 0)
    return np.array([np.append(row, random.choice(row[row < np.median(row)], extra)) for row in rows])


def chains(model: pyllm.Model, library: str, rounds: int) -> None:
    """Ours is timed through Python. Theirs is not charged for copying the logits to its array of candidates."""
    rows = widened_logits(model)
    for name, (samplers, described) in _CHAINS.items():
        chain, peer = pyllm.SamplerChain(samplers), LlamaChain(library, described)
        ours, theirs = np.zeros((2, rounds + 1))
        for round_number in range(rounds + 1):
            for row in rows:
                peer.load(row)
                theirs[round_number] += timed(peer.run) / len(rows)
                ours[round_number] += timed(chain.sample, row.copy()) / len(rows)
        times = f"{1e6 * np.median(ours[1:]):.0f} µs against {1e6 * np.median(theirs[1:]):.0f} µs"
        print(f"{name}: {times}, a share of {summary(list(ours[1:] / theirs[1:]))}")


def schemas(model: pyllm.Model, rounds: int, tokens: int = 96) -> None:
    messages = [{"role": "user", "content": "Describe twenty books at length, in JSON."}]

    def rate(result: pyllm.Completion) -> float:
        return (len(result.tokens) - 1) / result.usage.completion_seconds

    for name, schema in _SCHEMAS.items():
        ratios = [
            rate(model.chat(messages, max_tokens=tokens, seed=seed, json_schema=schema))
            / rate(model.chat(messages, max_tokens=tokens, seed=seed, ignore_eos=True))
            for seed in range(rounds + 1)
        ]
        print(f"{name}: {summary(ratios[1:])} of the free rate")


def memory(model: pyllm.Model, length: int = 4096) -> None:
    """The growth of the peak resident memory, from reading a prompt to scoring it as well. Linux only."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    prompt = np.random.default_rng(0).integers(0, model.vocab_size, length)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    model.generate(prompt, max_tokens=1)
    before = peak()
    model.generate(prompt, max_tokens=1, prompt_logprobs=5)
    print(f"{length} tokens, a vocabulary of {model.vocab_size}: {(peak() - before) / 1e6:.0f} MB more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["chains", "schemas", "memory"])
    parser.add_argument("model")
    parser.add_argument("--library", help="for chains: the path of libllama")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.test == "chains" and not options.library:
        parser.error("chains needs --library")
    model = pyllm.load(options.model)
    if options.test == "chains":
        chains(model, options.library, options.rounds)
    elif options.test == "schemas":
        schemas(model, options.rounds)
    else:
        memory(model)


if __name__ == "__main__":
    main()
