"""A forked child has the model, but none of the threads that were using it."""

import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import pyllm
from pyllm.engine.runner import Runner
from pyllm.errors import StateError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

OPTIONS = {"max_tokens": 8, "seed": 1, "ignore_eos": True}
CALLS = {
    "generate": lambda model: model.generate([1, 2], **OPTIONS).tokens,
    "grammar": lambda model: model.generate([1, 2], regex="[a-z]{9}", seed=1).tokens,
    "score": lambda model: model.score([1, 2], [[3], [4, 5]]).tolist(),
    "embed": lambda model: model.embed([[1, 2], [3]]).tolist(),
    "context": lambda model: model.context().decode([1, 2]).tolist(),
    "save_prefix": lambda model: model.save_prefix([1, 2]),
}


def results_of(model):
    return {name: call(model) for name, call in CALLS.items()}


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            os._exit(not check())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def expected(path):
    with pyllm.load(path, threads=1) as model:
        return results_of(model)


@pytest.fixture
def model(path):
    with pyllm.load(path, threads=2) as model:
        yield model


@pytest.fixture
def start_and_stop(monkeypatch):
    """Starts a call in another thread, and stops it in a method of Runner. Returns what lets it finish."""
    inside, leave = threading.Event(), threading.Event()

    def start(call, method):
        original = getattr(Runner, method)

        def stop(*arguments, **options):
            if not inside.is_set():
                inside.set()
                leave.wait(60)
            return original(*arguments, **options)

        monkeypatch.setattr(Runner, method, stop)
        future = pool.submit(call)
        assert inside.wait(60)
        return lambda: leave.set() or future.result()

    with ThreadPoolExecutor(1) as pool:
        yield start
        leave.set()


def test_a_child_goes_on_with_what_was_at_rest(model, expected):
    assert results_of(model) == expected
    context, stream = model.context(), model.generate([1, 2], stream=True, regex="[a-z]{9}", seed=1)
    first = next(stream)
    context.decode([1])

    def check():
        assert [token for chunk in (first, *stream) for token in chunk.tokens] == expected["grammar"]
        assert context.decode([2]).tolist() == expected["context"]
        return results_of(model) == expected and model.close() is None

    assert holds_in_a_child(check) and check()


@pytest.mark.parametrize("method", ["__init__", "_take_snapshots"], ids=["planning", "a step"])
@pytest.mark.parametrize("name", CALLS)
def test_a_child_waits_for_no_call_of_its_parent(model, expected, start_and_stop, name, method):
    finish = start_and_stop(lambda: CALLS[name](model), method)
    assert holds_in_a_child(lambda: results_of(model) == expected and model.close() is None)
    assert finish() == expected[name]


@pytest.mark.parametrize("name", ["context", "stream"])
def test_a_child_is_refused_what_was_half_done(model, start_and_stop, name):
    context, stream = model.context(), model.generate([1, 2], stream=True, **OPTIONS)
    next(stream)
    call = context.decode if name == "context" else model.generate
    finish = start_and_stop(lambda: call([1]), "_take_snapshots")

    def check():
        with pytest.raises(StateError, match="forked"):
            context.length() if name == "context" else list(stream)
        return model.close() is None

    assert holds_in_a_child(check)
    finish()
