"""Measures a random model with the shape of Llama 3 8B in Q4_K_M on the first GPU, against that card's own ceilings.

It needs the `gguf` package, and 5 GB each of memory, of the card's memory and of the temporary folder.
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from shapes import RandomModel, llama

import pyllm
from pyllm._graph import describe_gpu, gpu_ceilings
from pyllm.cli.bench import Timer

_FIRST_GPU = 1
_DECODE_TARGET, _PROMPT_TARGET = 0.5, 0.25


class Workload(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    prompt: int
    steps: int


_FULL = Workload(layers=32, width=4096, vocabulary=128256, prompt=512, steps=128)
_TINY = Workload(layers=2, width=512, vocabulary=512, prompt=32, steps=4)


def write_model(path: Path, workload: Workload) -> None:
    model = RandomModel(path, "llama", "q4_k_m")
    model.keys({"block_count": workload.layers})
    llama(model, workload.layers, workload.width, workload.vocabulary)
    model.save()


def least_work(path: Path, workload: Workload) -> tuple[int, int]:
    """The bytes that a token reads and the operations of a prompt, in the matrices alone, so that no share flatters."""
    size = operations = 0
    for tensor in gguf.GGUFReader(path).tensors:
        if len(tensor.shape) == 2 and tensor.name != "token_embd.weight":
            # Only a prompt's last token needs what follows the last layer's keys and values.
            is_last = tensor.name.startswith(("output.", f"blk.{workload.layers - 1}."))
            once = is_last and not tensor.name.endswith(("attn_k.weight", "attn_v.weight"))
            size += int(tensor.n_bytes)
            operations += 2 * int(tensor.n_elements) * (1 if once else workload.prompt)
    return size, operations


def rates(path: Path, workload: Workload, repetitions: int) -> tuple[list[float], list[float]]:
    """Tokens per second in each run of decode, and of the prompt. A first run of each is not counted."""
    with pyllm.load(path, device="cuda:0", n_ctx=workload.prompt) as model, model.context() as context:
        if not np.isfinite(context.decode(range(workload.prompt))).all():
            sys.exit("the logits are not finite, so the speed would mean nothing")
        timer = Timer(context, model.vocab_size)
        prompt = [workload.prompt / timer.prompt(workload.prompt) for _ in range(repetitions + 1)]
        decode = [workload.steps / timer.decode(workload.steps, 0, 1) for _ in range(repetitions + 1)]
    return decode[1:], prompt[1:]


def cublas_rate(card: str, size: int = 8192, products: int = 10) -> float | None:
    """Operations per second in F16, if torch is installed and uses the same card. Zeros would run faster."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    if not torch.cuda.is_available() or torch.cuda.get_device_name(0) != card:
        return None
    a, b = torch.randn(2, size, size, dtype=torch.float16, device="cuda:0")

    def seconds() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(products):
            torch.mm(a, b.T)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    return 2 * size**3 * products / min(seconds() for _ in range(4))


def measure(workload: Workload, repetitions: int) -> dict[str, Any]:
    card = describe_gpu(_FIRST_GPU)["name"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "random.gguf")
        write_model(path, workload)
        size, operations = least_work(path, workload)
        decode, prompt = rates(path, workload, repetitions)
    bandwidth, own_rate = gpu_ceilings(_FIRST_GPU)
    cublas = cublas_rate(card)

    def result(samples: list[float], work: float, ceiling: float, source: str, target: float) -> dict[str, Any]:
        speed = statistics.median(samples)
        figures = {"tokens_per_second": speed, "samples": samples, "work_per_token": work}
        return figures | {"ceiling": ceiling, "measured_by": source, "share": speed * work / ceiling, "target": target}

    rate, source = (cublas, "torch's cuBLAS") if cublas else (own_rate, "pyllm's gpu_ceilings")
    return {
        "gpu": card,
        "workload": workload._asdict(),
        "decode": result(decode, size, bandwidth, "pyllm's gpu_ceilings", _DECODE_TARGET),
        "prompt": result(prompt, operations / workload.prompt, rate, source, _PROMPT_TARGET),
    }


def print_report(report: dict[str, Any]) -> None:
    print(f"{report['gpu']}:", ", ".join(f"{name} {value}" for name, value in report["workload"].items()))
    ceilings = {"decode": ("copy bandwidth", "GB/s", 1e9), "prompt": ("F16 matmul rate", "TFLOP/s", 1e12)}
    for test, (name, unit, scale) in ceilings.items():
        result = report[test]
        samples, share, target = result["samples"], result["share"], result["target"]
        print(f"{test}: {result['tokens_per_second']:.1f} tokens/s ({min(samples):.1f}-{max(samples):.1f})")
        print(f"  {share:.1%} of the {name}, {result['ceiling'] / scale:.4g} {unit} by {result['measured_by']}")
        print(f"  the target of {target:.0%} is {'met' if share >= target else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shape that only shows that this program works")
    parser.add_argument("--repetitions", "-r", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.repetitions < 1:
        parser.error("--repetitions must be at least 1")
    try:
        report = measure(_TINY if options.tiny else _FULL, options.repetitions)
    except pyllm.Error as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    if not options.tiny and any(report[test]["share"] < report[test]["target"] for test in ("decode", "prompt")):
        sys.exit("a target was missed")


if __name__ == "__main__":
    main()
