"""Measures what surrounds the kernels: starting up, sampling and streaming, unpacked weights, and peak memory."""

import argparse
import resource
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

from timing import summary

import pyllm

_FIRST_TOKEN = "import sys, pyllm; pyllm.load(sys.argv[1], n_ctx=512).generate('Once upon a time', max_tokens=1)"


def first_token(model: str, peer: str, rounds: int) -> None:
    """From the start of a process until it has generated a token and exited."""

    def seconds(command: list[str]) -> float:
        started = time.perf_counter()
        subprocess.run([*command, model], check=True, capture_output=True)
        return time.perf_counter() - started

    commands = [sys.executable, "-c", _FIRST_TOKEN], shlex.split(peer)
    ours, theirs = zip(*[list(map(seconds, commands)) for _ in range(rounds + 1)][1:], strict=True)
    print(f"first token: {statistics.median(ours):.2f} s, and the peer {statistics.median(theirs):.2f} s")
    print("times as fast:", summary([b / a for a, b in zip(ours, theirs, strict=True)]))


def streaming(source: str, rounds: int, steps: int = 32) -> None:
    """`generate`, with the default sampling and as a stream, against bare `decode` calls."""
    model = pyllm.load(source)
    context, ratios = model.context(), []
    for round_number in range(rounds + 1):
        context.rewind(0, 0)
        started = time.perf_counter()
        for token in range(steps):
            context.decode([token])
        middle = time.perf_counter()
        list(model.generate([round_number], max_tokens=steps, ignore_eos=True, stream=True))
        ratios.append((middle - started) / (time.perf_counter() - middle))
    print("share of the raw decode rate:", summary(ratios[1:]))


def in_place(source: str, rounds: int, steps: int = 16) -> None:
    """Decoding with `repack=False` against the same with packed weights, in turn."""

    def seconds(context: pyllm.Context) -> float:
        context.rewind(0, 0)
        started = time.perf_counter()
        for token in range(steps):
            context.decode([token])
        return time.perf_counter() - started

    packed, mapped = (pyllm.load(source, repack=repack).context() for repack in (True, False))
    print("share of the packed rate:", summary([seconds(packed) / seconds(mapped) for _ in range(rounds + 1)][1:]))


def memory(source: str, repack: bool) -> None:
    """This process's peak, after a prompt of 512 tokens and a reply."""
    with pyllm.load(source, repack=repack) as model, model.context() as context:
        context.decode(range(512))
        for token in range(16):
            context.decode([token])
        cache = context.used_bytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = Path(source).stat().st_size
    print(f"peak {peak / 1e6:.0f} MB: the file is {size / 1e6:.0f} MB, and the cache {cache / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["first-token", "streaming", "in-place", "memory"])
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--peer", help="for first-token: a command that does the same for the file given after it")
    parser.add_argument("--no-repack", action="store_true", help="for memory")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.test == "memory":
        memory(options.model, not options.no_repack)
    elif options.test == "streaming":
        streaming(options.model, options.rounds)
    elif options.test == "in-place":
        in_place(options.model, options.rounds)
    elif options.peer:
        first_token(options.model, options.peer, options.rounds)
    else:
        parser.error("first-token needs --peer")


if __name__ == "__main__":
    main()
