"""Compares `pyllm quantize` with llama-quantize in size, KL divergence and time, and plots size against divergence."""

import argparse
import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pyllm

_MIXES, _LENGTH = ["Q3_K_M", "IQ4_XS", "Q4_K_M"], 512
_COLORS = {"llama-quantize": "#d97706", "pyllm": "#2563eb", "pyllm --size": "#059669"}


class Result(NamedTuple):
    maker: str
    mix: str
    has_imatrix: bool
    nbytes: int
    seconds: float
    divergence: float


class Judge:
    """Measures as `pyllm perplexity --base` does, but runs the base only once."""

    def __init__(self, base: Path, text: Path, count: int) -> None:
        ids = pyllm.Tokenizer.load(base).encode(text.read_text("utf-8"), add_special=True)
        self._chunks = np.reshape(ids[: count * _LENGTH], (count, _LENGTH))
        self._expected = list(self._log_probabilities(base))

    def divergence(self, path: Path) -> float:
        pairs = zip(self._expected, self._log_probabilities(path), strict=True)
        return float(np.mean([np.einsum("tv,tv->t", np.exp(base), base - own) for base, own in pairs]))

    def _log_probabilities(self, path: Path) -> Iterator[NDArray[np.float32]]:
        with pyllm.load(path) as model:
            for chunk in self._chunks:
                with model.context() as context:
                    context.decode(chunk[: _LENGTH // 2], logits="none")
                    logits = context.decode(chunk[_LENGTH // 2 : -1], logits="all")
                logits -= logits.max(axis=1, keepdims=True)
                yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(options: argparse.Namespace) -> Iterator[Result]:
    judge = Judge(options.model, options.text, options.chunks)

    def made(maker: str, mix: str, flags: list[str], *last: str) -> Result:
        path = options.folder / f"{maker.replace(' ', '')}-{mix}{'-imatrix' * bool(flags)}.gguf"
        program = [options.peer] if maker == "llama-quantize" else [sys.executable, "-m", "pyllm", "quantize"]
        started = time.perf_counter()
        subprocess.run([*program, *flags, options.model, path, *last], check=True, capture_output=True)
        seconds = time.perf_counter() - started
        result = Result(maker, mix, bool(flags), path.stat().st_size, seconds, judge.divergence(path))
        print(json.dumps(result._asdict()), flush=True)
        return result

    for flags in [], ["--imatrix", str(options.imatrix)]:
        for mix in _MIXES:
            yield (peer := made("llama-quantize", mix, flags, mix, str(options.threads)))
            yield made("pyllm", mix, flags, mix, "-t", str(options.threads))
            yield made("pyllm --size", mix, flags, "--size", str(peer.nbytes), "-t", str(options.threads))


def plot(results: list[Result], width: int = 640, height: int = 380, margin: int = 56) -> str:
    """The divergence is on a logarithmic scale."""
    sizes, logs = [each.nbytes / 1e6 for each in results], [math.log2(each.divergence) for each in results]
    left, right = math.floor(min(sizes) / 50) * 50, math.ceil(max(sizes) / 50) * 50
    low, high = math.floor(min(logs) - math.log2(0.01)), math.ceil(max(logs) - math.log2(0.01))

    def x(size: float) -> float:
        return round(margin + (size - left) / (right - left) * (width - 2 * margin), 1)

    def y(divergence: float) -> float:
        return round(height - margin - (math.log2(divergence / 0.01) - low) / (high - low) * (height - 2 * margin), 1)

    def text(at: tuple[float, float], content: str, anchor: str = "middle", color: str = "black") -> str:
        return f'<text x="{at[0]}" y="{at[1]}" text-anchor="{anchor}" fill="{color}">{escape(content)}</text>'

    shapes = [text((margin, 22), "KL divergence against size in MB. Dashed: without an importance matrix", "start")]
    for size in range(left, right + 1, 50):
        shapes += [
            f'<path d="M{x(size)} {margin}V{height - margin}" stroke="#eee"/>',
            text((x(size), height - margin + 18), str(size)),
        ]
    for level in (0.01 * 2**power for power in range(low, high + 1)):
        shapes += [
            f'<path d="M{margin} {y(level)}H{width - margin}" stroke="#eee"/>',
            text((margin - 6, y(level) + 4), f"{level:g}", "end"),
        ]
    for index, (maker, color) in enumerate(_COLORS.items()):
        shapes.append(text((margin + 130 * index, 42), f"● {maker}", "start", color))
        for has_imatrix in False, True:
            own = [each for each in results if (each.maker, each.has_imatrix) == (maker, has_imatrix)]
            points = [(x(each.nbytes / 1e6), y(each.divergence)) for each in own]
            line, dashes = " ".join(f"{a},{b}" for a, b in points), "none" if has_imatrix else "4"
            shapes.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-dasharray="{dashes}"/>')
            shapes += [f'<circle cx="{a}" cy="{b}" r="3.5" fill="{color}"/>' for a, b in points]
    peers = [each for each in results if each.maker == "llama-quantize" and not each.has_imatrix]
    shapes += [text((x(each.nbytes / 1e6), y(each.divergence) - 10), each.mix) for each in peers]
    style = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {style}>\n<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an unquantized GGUF file")
    parser.add_argument("--peer", required=True, help="the path of llama-quantize")
    parser.add_argument("--imatrix", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="to measure on, and not the one of the imatrix")
    parser.add_argument("--folder", type=Path, required=True, help="where the quantized files go")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="an .svg file to write")
    options = parser.parse_args()
    results = list(compare(options))
    if options.plot:
        options.plot.write_text(plot(results), "utf-8")


if __name__ == "__main__":
    main()
