"""Ctrl-C at every place where the interpreter can deliver it."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

# An interrupt while a generator is being finalised is only reported.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interruptions(run):
    """Yields after each run, which is interrupted one call later than the last."""
    for place in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, place=place, events=events):
            if event in ("call", "c_return") and next(events) == place:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            run()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= place:
            assert place > 20
            return
        yield


def test_the_model_stays_usable_for_every_thread(model):
    def run():
        return model.generate([1, 2, 3], max_tokens=2, temperature=0).tokens

    expected = run()
    with ThreadPoolExecutor(1) as pool:
        try:
            for _ in interruptions(run):
                assert run() == pool.submit(run).result(timeout=30) == expected
        finally:
            model.close()


def test_a_context_stays_usable(model):
    context = model.context()
    expected = context.decode([1, 2], 1).tolist()
    for _ in interruptions(lambda: context.decode([1, 2])):
        context.rewind()
        assert context.decode([1, 2]).tolist() == expected
        context.rewind()
