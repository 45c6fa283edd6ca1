"""Times each stage of a model's steps."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyllm import Model, _runtime
from pyllm.debug.comparison import layers_of
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.devices import device_name
from pyllm.engine.program import Timing
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work
from pyllm.errors import ArgumentError


class Op(NamedTuple):
    kind: str
    name: str | None
    first_type: str
    operations: float
    bytes: float

    @property
    def label(self) -> str:
        return f"{self.kind} {self.first_type}" if self.kind.endswith("matmul") else self.kind


class Stage(NamedTuple):
    """Ops that run together, and so have one time."""

    device: str
    layer: str
    is_chain: bool
    start: float
    end: float
    ops: list[Op]

    @property
    def label(self) -> str:
        labels = list(dict.fromkeys(op.label for op in self.ops))
        return " > ".join(labels) if self.is_chain else " | ".join(sorted(labels))


class Total(NamedTuple):
    stages: int
    seconds: float
    operations: float
    bytes: float


Steps = list[list[Stage]]


def profile(model: Model, prompt: int, steps: int, *, fuse: bool = True, adapters: AdapterMix = ()) -> dict[str, Steps]:
    """The steps of a prompt of random tokens, and of decoding after it. A first run, which is not kept, warms up."""
    network, settings, taken = model._open_network(), model._settings, Steps()
    if prompt + steps > settings.n_ctx:
        raise ArgumentError(f"a prompt of {prompt} tokens and {steps} steps do not fit in n_ctx={settings.n_ctx}")

    def note(plan: _runtime.Plan, batch: list[Work]) -> None:
        (work,) = batch
        count = len(work.tokens)
        taken.append(_stages(plan.stages(1, len(work.sequence) - count, count, work.wanted, settings.kv_type.codes)))

    runner = Runner.of(network, model._backend_name, settings, logits=network.has_logits, timing=Timing(fuse, note))
    random = np.random.default_rng(0)

    def work(sequence: _runtime.Sequence, count: int, wanted: int = 1) -> Work:
        return Work(sequence, random.integers(model.vocab_size, size=count, dtype=np.int32), wanted, adapters=adapters)

    for count in (min(prompt, settings.batch_size), prompt):
        taken.clear()
        if runner.encoder:
            sequence = runner.after_encoding(work(_runtime.Sequence(runner.encoder.cache), count, 0))
        else:
            runner.run([work(sequence := _runtime.Sequence(runner.cache), count, 1 if network.generates else count)])
    prompt_steps = len(taken)
    for _ in range(steps if runner.block == 1 else 0):
        runner.run([work(sequence, 1)])
    phases = {"prompt": taken[:prompt_steps], "decode": taken[prompt_steps:]}
    return {name: own for name, own in phases.items() if own}


def totals(steps: Steps, key: Callable[[Stage], str]) -> dict[str, Total]:
    groups: defaultdict[str, list[Stage]] = defaultdict(list)
    for stage in (stage for step in steps for stage in step):
        groups[key(stage)].append(stage)
    return {name: _total(stages) for name, stages in groups.items()}


def describe_plan(stages: Sequence[Stage]) -> Iterator[str]:
    """A line for each split, and under it one for each stage."""
    device, splits = None, 0
    for number, stage in enumerate(stages):
        if stage.device != device:
            device, splits = stage.device, splits + 1
            yield f"split {splits}, on {device}"
        ops = (f"{op.label} [{op.name}]" if op.name and "/" not in op.name else op.label for op in stage.ops)
        yield f"{number:6}  {stage.layer:8} {(' > ' if stage.is_chain else ' | ').join(ops)}"


def timeline(phases: dict[str, Steps]) -> dict[str, Any]:
    """In the Trace Event Format, which Perfetto opens: a track for the steps, and one for each device."""
    steps = [(phase, step) for phase, own in phases.items() for step in own]
    origin, tracks = steps[0][1][0].start, {"steps": 1}

    def event(track: str, name: str, start: float, end: float, **details: Any) -> dict[str, Any]:
        times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
        thread = tracks.setdefault(track, len(tracks) + 1)
        return {"ph": "X", "pid": 1, "tid": thread, "name": name, **times, "args": details}

    events = [event("steps", phase, step[0].start, step[-1].end) for phase, step in steps]
    for stage in (stage for _, step in steps for stage in step):
        _, _, operations, size = _total([stage])
        tensors = ", ".join(op.name for op in stage.ops if op.name)
        details = {"layer": stage.layer, "tensors": tensors, "operations": operations, "bytes": size}
        events.append(event(stage.device, stage.label, stage.start, stage.end, **details))
    names = [
        {"ph": "M", "pid": 1, "tid": tracks[name], "name": "thread_name", "args": {"name": name}} for name in tracks
    ]
    return {"traceEvents": names + events, "displayTimeUnit": "ms"}


def _stages(described: Iterable[tuple[int, bool, float, float, list[Any]]]) -> list[Stage]:
    """A stage belongs to the layer of its last named op, or else to that of the stage before it."""
    stages = [
        Stage(device_name(device), "", is_chain, start, end, [Op(*op) for op in ops])
        for device, is_chain, start, end, ops in described
    ]
    layers = iter(layers_of(op.name for stage in stages for op in stage.ops if op.name))
    layer = "input"
    for number, stage in enumerate(stages):
        layer = [layer, *(next(layers) for op in stage.ops if op.name)][-1]
        stages[number] = stage._replace(layer=layer)
    return stages


def _total(stages: Sequence[Stage]) -> Total:
    ops = [op for stage in stages for op in stage.ops]
    seconds = sum(stage.end - stage.start for stage in stages)
    return Total(len(stages), seconds, sum(op.operations for op in ops), sum(op.bytes for op in ops))
