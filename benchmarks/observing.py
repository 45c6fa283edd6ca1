"""Measures what eval callbacks cost while decoding, and reading hidden states against transformers."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

from timing import summary

import pyllm
from pyllm import formats

_PROMPT = list(range(100, 132))

Decode = Callable[[int], float]
"""Takes a number of steps after the prompt, and returns their seconds."""


def ours(model: pyllm.Model, names: str | None = None) -> Decode:
    kept: list[pyllm.Activation] = []
    context = model.context(on_eval=kept.append, eval_names=names) if names else model.context()
    context.decode(_PROMPT)

    def decode(steps: int) -> float:
        context.rewind(0, len(_PROMPT))
        kept.clear()
        started = time.perf_counter()
        for token in range(steps):
            context.decode([token])
        return time.perf_counter() - started

    return decode


def theirs(source: str, dtype: str) -> Decode:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(formats.resolve(source), dtype=dtype)

    def decode(steps: int) -> float:
        kept: list[Any] = []
        with torch.inference_mode():
            cache = model(torch.tensor([_PROMPT])).past_key_values
            started = time.perf_counter()
            for token in range(steps):
                kept += model(torch.tensor([[token]]), past_key_values=cache, output_hidden_states=True).hidden_states
            return time.perf_counter() - started

    return decode


def in_turns(engines: dict[str, Decode], rounds: int, steps: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for number in range(rounds + 1):
        for name in list(engines)[:: 1 if number % 2 else -1]:
            time.sleep(0.02)  # Until the other engine's threads have stopped spinning.
            seconds[name].append(engines[name](steps))
    return {name: own[1:] for name, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub name")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=32)
    options = parser.parse_args()
    engines = {f"transformers {dtype}": theirs(options.model, dtype) for dtype in ("float32", "bfloat16")}
    for kind in ("as stored", "q8_0"):
        model = pyllm.load(options.model, kind if kind == "q8_0" else None)
        engines |= {f"{kind}, no callback": ours(model), f"{kind}, every layer": ours(model, "blk.*.out")}
    seconds = in_turns(engines, options.rounds, options.steps)
    for name, own in seconds.items():
        print(f"{name}: {options.steps / statistics.median(own):.1f} tokens/s")
    peer = list(map(min, seconds["transformers float32"], seconds["transformers bfloat16"]))
    for kind in ("as stored", "q8_0"):
        watched, plain = seconds[f"{kind}, every layer"], seconds[f"{kind}, no callback"]
        print(
            f"{kind}: times as long as with no callback:", summary([a / b for a, b in zip(watched, plain, strict=True)])
        )
        print(f"{kind}: times as fast as transformers:", summary([b / a for a, b in zip(watched, peer, strict=True)]))


if __name__ == "__main__":
    main()
