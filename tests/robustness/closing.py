"""Closes a model as a signal's handler would, at each line in turn of the code that holds its locks."""

import itertools
import sys
from contextlib import suppress

import numpy as np

import pyllm
from pyllm.errors import StateError

FILES = tuple(f"engine/{name}.py" for name in ("model", "generator", "embedder", "scorer", "loop"))
CALLS = {
    "generate": lambda model: model.generate([1], max_tokens=1),
    "observed": lambda model: model.generate([1], max_tokens=1, on_eval=lambda activation: None, eval_names="logits"),
    "embed": lambda model: model.embed([[1]]),
    "score": lambda model: model.score([1], [[2]]),
    "context": lambda model: model.context(),
    "adapter": lambda model: model.load_control_vector({0: np.ones(32)}),
}


def closes_at(path, call, place):
    """Whether the call got as far as that."""
    model, lines = pyllm.load(path, threads=1), itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == place:
            model.close()
        return trace if frame.f_code.co_filename.endswith(FILES) else None

    result = None
    with suppress(StateError):
        sys.settrace(trace)
        try:
            result = call(model)
        finally:
            sys.settrace(None)
    if next(lines) <= place:
        return False
    later = [lambda: call(model), *([lambda: result.decode([1])] if isinstance(result, pyllm.Context) else [])]
    for each in later:
        with suppress(StateError):
            each()
            raise AssertionError(f"something still works after closing at line {place}")
    assert not (model._generator._runner or model._embedder._pooler or model._scorer._runner), place
    return True


if __name__ == "__main__":
    for call in CALLS.values():
        print(next(place for place in itertools.count() if not closes_at(sys.argv[1], call, place)))
