"""`pyllm bench`: whole-model speed, through the public API."""

import dataclasses
import statistics
import time
from typing import Annotated, Any, cast

import numpy as np
from typer import Option

from pyllm import Context, Model
from pyllm._graph import CPU, Backend, default_threads, gpu_ceilings
from pyllm.cli import machine
from pyllm.cli.bench_kernels import bench_kernels
from pyllm.cli.devices import Devices
from pyllm.cli.options import AsJson, Loading, Memory, Rope, Source
from pyllm.cli.terminal import write, write_facts, write_json, write_table
from pyllm.debug.ceilings import Step, shares_of_ceilings
from pyllm.debug.kernels import Workload
from pyllm.engine.layout import INPUT, Layout
from pyllm.engine.network import Entry
from pyllm.engine.runner import favors_inexact_path
from pyllm.errors import ArgumentError

# One full batch touches every buffer that a longer prompt would.
_WARM_UP_TOKENS = 512
_STEPS = 128


def bench(
    *,
    source: Source,
    prompt: Annotated[int, Option("--n-prompt", "-p", min=0, help="Tokens in the prompt test. 0 skips it.")] = 512,
    decode: Annotated[int, Option("--n-gen", "-n", min=0, help="Steps in the decode test. 0 skips it.")] = _STEPS,
    depth: Annotated[int, Option("--n-depth", "-d", min=0, help="Tokens in each sequence before it decodes.")] = 0,
    sequences: Annotated[int, Option("--parallel", "-np", min=1, help="Sequences that decode together.")] = 1,
    repetitions: Annotated[int, Option("--repetitions", "-r", min=1, help="Times to run each test.")] = 5,
    ceilings: Annotated[bool, Option("--ceilings", help="Add each figure's share of the machine's limits.")] = False,
    kernels: Annotated[bool, Option("--kernels", help="Time single kernels against the machine's ceilings.")] = False,
    as_json: AsJson = False,
    loading: Loading,
) -> None:
    """Measure prompt and decode speed."""
    if kernels:
        plain = Loading(Memory(), Rope(), Devices(), loading.threads)
        if (source, loading, decode, sequences) != (Source(), plain, _STEPS, 1) or not prompt:
            raise ArgumentError("--kernels takes no model, and of the options only -t, -p above 0, -d, -r and --json")
        workload = Workload(prompt=prompt, depth=depth or Workload.depth, runs=repetitions)
        bench_kernels(max(loading.threads, 0), workload, as_json)
        return
    if not decode and (depth or sequences > 1):
        raise ArgumentError("-d and -np apply to the decode test, which -n 0 skips")
    if not prompt and not decode:
        raise ArgumentError("-p 0 and -n 0 leave nothing to measure")
    if loading.memory.context_size is None:
        memory = dataclasses.replace(loading.memory, context_size=max(prompt, depth + decode))
        loading = dataclasses.replace(loading, memory=memory)

    results = []
    with loading.load(source) as model, model.context() as context:
        placement = model.placement()
        if ceilings and len(_working_devices(model._open_network().layout)) > 1:
            raise ArgumentError("--ceilings are those of one device, and the model is split over several")
        timer = Timer(context, model.vocab_size)
        if prompt:
            timer.prompt(min(prompt, max(loading.batch_size or 0, _WARM_UP_TOKENS)))
            results.append(_result("prompt", prompt, 0, 1, [timer.prompt(prompt) for _ in range(repetitions)]))
            if ceilings:
                size = model._settings.batch_size
                steps = [Step(1, at, min(size, prompt - at), at + size >= prompt) for at in range(0, prompt, size)]
                results[-1] |= _shares(model, steps, results[-1])
        if decode:
            timer.decode(min(decode, 2), depth, sequences)
            seconds = [timer.decode(decode, depth, sequences) for _ in range(repetitions)]
            results.append(_result("decode", decode, depth, sequences, seconds))
            if ceilings:
                results[-1] |= _shares(model, [Step(sequences, depth + at, 1, 1) for at in range(decode)], results[-1])

    setup = {
        "model": source.name,
        "version": machine.version(),
        "cpu": machine.processor(),
        "instruction_set": model._backend_name,
        "threads": max(loading.threads, 0) or default_threads(),
        "kv_type": model._settings.kv_type.name.lower(),
    }
    if as_json:
        write_json(setup | {"placement": dataclasses.asdict(placement), "results": results})
    else:
        write_facts(
            {name.replace("_", " "): value for name, value in setup.items()}
            | {"GPU": None if placement.gpus else "not used"}
        )
        write(f"\n{placement}\n\n" if placement.gpus else "\n")
        header = ["test", "tokens", "depth", "sequences", "tokens/s", "range"]
        write_table(list(map(_row, results)), header=header + ["of multiplying", "of reading"] * ceilings)


class Timer:
    """Times random tokens. Each run rewinds first, so that it reuses nothing that it is meant to compute."""

    def __init__(self, context: Context, vocabulary_size: int) -> None:
        self._context = context
        self._vocabulary_size = vocabulary_size
        self._random = np.random.default_rng(0)

    def prompt(self, length: int) -> float:
        """The seconds from an empty context to the logits of the last token."""
        self._context.rewind(0, 0)
        tokens = self._tokens(length)
        started = time.perf_counter()
        self._context.decode(tokens)
        return time.perf_counter() - started

    def decode(self, steps: int, depth: int, sequences: int) -> float:
        """The seconds for steps that each add a token to every sequence, and get its logits."""
        for seq in range(sequences):
            # Forks would share their pages, and so read less memory than unrelated sequences do.
            if (missing := depth - self._context.length(seq)) > 0:
                self._context.decode(self._tokens(missing), seq, logits="none")
            self._context.rewind(seq, depth)
        batches = [{seq: self._tokens(1) for seq in range(sequences)} for _ in range(steps)]
        started = time.perf_counter()
        for batch in batches:
            self._context.decode_batch(batch)
        return time.perf_counter() - started

    def _tokens(self, count: int) -> list[int]:
        return [int(token) for token in self._random.integers(self._vocabulary_size, size=count)]


def _result(test: str, tokens: int, depth: int, sequences: int, seconds: list[float]) -> dict[str, Any]:
    rates = [tokens * sequences / each for each in seconds]
    shape = {"test": test, "tokens": tokens, "depth": depth, "sequences": sequences}
    return shape | {"tokens_per_second": statistics.median(rates), "samples": rates}


def _shares(model: Model, steps: list[Step], result: dict[str, Any]) -> dict[str, float]:
    """The ceilings are measured straight after the test, because a shared machine's speed drifts."""
    network, settings = model._network, model._settings
    assert network is not None
    seconds = result["tokens"] * result["sequences"] / result["tokens_per_second"]
    graphs = [network.trace(settings, Entry(inexact=inexact)).batch.graph for inexact in (False, True)]
    chosen = [network.uses_inexact_path and favors_inexact_path([(step.length, step.tokens)]) for step in steps]
    work = [(graphs[is_inexact], step) for is_inexact, step in zip(chosen, steps, strict=True)]
    [device] = _working_devices(network.layout)
    limits = cast(Backend, _GpuCeilings(device)) if device != CPU else Backend(model._backend_name, settings.threads)
    return shares_of_ceilings(work, settings.kv_type, seconds, limits)


def _working_devices(layout: Layout) -> set[int]:
    """Looking up the input is no work to speak of."""
    return {device for layer, own in layout.layers.items() if layer != INPUT for device in own.values()}


class _GpuCeilings:
    """Answers as a `Backend` does, with a GPU's rate in F16 for every type, and the bandwidth of a copy."""

    def __init__(self, device: int) -> None:
        self._bytes_per_second, self._operations_per_second = gpu_ceilings(device)

    def multiply_ceiling(self, _: int) -> float:
        return self._operations_per_second

    def read_ceiling(self, _: int) -> float:
        return self._bytes_per_second


def _row(result: dict[str, Any]) -> list[str]:
    shape = [str(result[name]) for name in ("test", "tokens", "depth", "sequences")]
    speed = [f"{result['tokens_per_second']:.1f}", f"{min(result['samples']):.1f}-{max(result['samples']):.1f}"]
    return shape + speed + [f"{result[name]:.0%}" for name in ("multiply_share", "read_share") if name in result]
