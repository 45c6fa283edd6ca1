"""Calls whose allocations fail in turn. Its arguments are a model's file and the names of some of these functions."""

import contextlib
import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

import pyllm
from pyllm._graph import Backend
from pyllm.samplers import Dist, TopK
from tests.robustness.allocator import fail_in_turn

IDS = [1 + 7 * index % 150 for index in range(150)]
SAMPLING = {"max_tokens": 4, "seed": 1, "ignore_eos": True}


def _load(**options):
    return pyllm.load(sys.argv[1], **{"threads": 1, "batch_size": 48} | options)


_model = functools.cache(_load)


def _new_model(action, warm_up=lambda model: None, **checks):
    @contextlib.contextmanager
    def make():
        with _load(n_ctx=80) as model:
            warm_up(model)
            yield model

    return fail_in_turn(make, action, **checks)


@contextlib.contextmanager
def _used_context():
    """Sequences 0 and 1 share their pages, and 2 is empty."""
    with _model().context() as context:
        if _model().architecture == "t5":
            context.encode(IDS[:9])
        context.decode(IDS[:50])
        context.decode(IDS[50:70])
        context.fork(0, 1)
        yield context


def _contents(context):
    return [context.save(seq=seq) for seq in range(3)]


def _in_context(action):
    return fail_in_turn(_used_context, action, _contents)


def load(**options):
    def action(_):
        with _load(**options) as model:
            return model.vocab_size

    return fail_in_turn(contextlib.nullcontext, action)


def load_quantized():
    return load(quantize="q8_0", check_tensors=True, threads=3)


def quantize():
    backend, values = Backend(None, 2), np.linspace(-1, 1, 512, dtype=np.float32)

    def action(_):
        return backend.quantize(values.view(np.uint8), Type.F32, Type.Q4_K, 256, np.ones(256, np.float32)).tobytes()

    return fail_in_turn(contextlib.nullcontext, action)


def plan():
    def action(model):
        with model.context(threads=3) as context:
            return context.encode(IDS[:2]) if model.architecture == "t5" else context.decode(IDS[:2]).tobytes()

    return fail_in_turn(lambda: contextlib.nullcontext(_model()), action)


def trace():
    names = ["blk.0.attn_out", "blk.0.attn_weights"]
    return fail_in_turn(
        lambda: contextlib.nullcontext(_model()),
        lambda model: {name: values.tobytes() for name, values in model.trace(IDS[:3], names).items()},
    )


def decode():
    batch = {0: IDS[70:], 1: IDS[:3]} | ({} if _model().architecture == "t5" else {2: IDS[:3]})
    return _in_context(lambda context: [rows.tobytes() for rows in context.decode_batch(batch).values()])


def encode():
    return _in_context(lambda context: context.encode(IDS[:20], 1))


def sample():
    def action(context):
        return context.sample([3], pyllm.SamplerChain([TopK(20), lambda logits: logits * 2, Dist(seed=1)]))

    return _in_context(action)


def fork():
    return _in_context(lambda context: context.fork(0, 2)) + _in_context(lambda context: context.fork(2, 1))


def rewind():
    return _in_context(lambda context: context.rewind(0, 30))


def shift():
    return _in_context(lambda context: context.shift(0, 3, 10))


def save():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "saved")

        @contextlib.contextmanager
        def make():
            path.write_bytes(b"older")
            with _used_context() as context:
                yield context

        def observe(context):
            return _contents(context), [each.read_bytes() for each in path.parent.iterdir()]

        return fail_in_turn(make, lambda context: context.save(path), observe)


def restore():
    with _used_context() as context:
        context.decode(IDS[:9])
        state = context.save()
    return _in_context(lambda context: context.restore(state, 1))


def _generated(model, prompts, **options):
    return [result.tokens for result in model.generate(prompts, **SAMPLING | options)]


def _warm_up(model):
    _generated(model, [IDS[:5]])


def first_generation():
    return _new_model(lambda model: _generated(model, [IDS[:5]]))


def _among_others(action):
    def check_error(error):
        if "checking a shift" not in str(error):  # That comes before any request is made.
            assert error.completions, f"{error!r} went to whoever ran the step, and not to a request"

    return _new_model(action, _warm_up, check_error=check_error)


def generate():
    return _among_others(lambda model: _generated(model, [IDS[:50], [*IDS[:40], 9]]))


def generate_with_shifts():
    return _among_others(lambda model: _generated(model, [IDS[:78], [9]], shift=True))


def generate_with_a_draft():
    def warm_up(model):
        _generated(model, [IDS[:5]], draft=model, max_tokens=8)

    return _new_model(lambda model: _generated(model, [IDS[:9]], draft=model, max_tokens=6), warm_up)


def prefixes():
    state = _model(n_ctx=80).save_prefix(IDS[9:30])
    return _new_model(lambda model: (model.save_prefix(IDS[:20]), model.restore_prefix(state)), _warm_up)


def score():
    def action(model):
        return model.score(IDS[:5], [[1, 2], [3]]).tobytes()

    return _new_model(action, action)


def embed():
    def action(model):
        return model.embed([IDS[:5], IDS[:9]]).tobytes()

    return _new_model(action, action)


def adapt():
    def action(model):
        with model.load_control_vector({1: np.ones(64, np.float32)}) as adapter:
            return _generated(model, [IDS[:5]], lora=adapter)

    return _new_model(action, _warm_up)


if __name__ == "__main__":
    print(json.dumps({name: globals()[name]() for name in sys.argv[2:]}))
