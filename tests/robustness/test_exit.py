"""A program may end at any moment. Deadlines here only end a test that has already failed."""

import pytest

START = """
import asyncio, atexit, sys, threading, time
import numpy as np
import pyllm
from pyllm._graph import Backend

model = pyllm.load(sys.argv[1], threads=2, n_ctx=64)
ENDLESS = {"shift": True, "ignore_eos": True}

def repeat_aside(work):
    has_worked = threading.Event()

    def repeat():
        while True:
            work()
            has_worked.set()

    threading.Thread(target=repeat, daemon=True).start()
    has_worked.wait()

class Lingering:
    '''Keeps the process alive after the interpreter has begun to refuse its other threads.'''

    def __del__(self, sleep=time.sleep):
        sleep(0.05)

sys.modules["lingering"] = Lingering()
"""

UNDER_WAY = {
    "objects that are left open": """
stream, context = model.generate([1], stream=True, **ENDLESS), model.context()
next(stream), context.decode([1, 2])
""",
    "steps": """
stream, context = model.generate([1], stream=True, **ENDLESS), model.context(on_eval=lambda activation: None)
repeat_aside(lambda: next(stream))
repeat_aside(lambda: (context.decode([1] * 60), context.restore(context.save()), context.rewind()))
""",
    "a grammar": """
repeat_aside(lambda: model.generate([1], regex="[a-z]{40}"))
""",
    "an event loop": """
has_begun = threading.Event()
sampler = [lambda logits: has_begun.set(), pyllm.samplers.Greedy()]
threading.Thread(target=asyncio.run, args=[model.agenerate([1], sampler=sampler, **ENDLESS)], daemon=True).start()
has_begun.wait()
""",
    "loading": """
backend, halves = Backend(None, 1), np.zeros(1 << 22, np.uint8)
repeat_aside(lambda: pyllm.load(sys.argv[1], quantize="q8_0"))
repeat_aside(lambda: backend.convert(halves, 1, 0, 1024))
""",
}


@pytest.mark.parametrize("work", UNDER_WAY)
def test_a_program_ends_with_work_under_way(python, path, work):
    python("-c", START + UNDER_WAY[work], path, seconds=20)


def test_work_can_go_on_after_the_main_thread_and_at_exit(python, path):
    code = """
OPTIONS = {"max_tokens": 40, "seed": 1, "regex": "[a-z]{40}"}
expected, has_begun = model.generate([1], **OPTIONS).tokens, threading.Event()

def load_and_generate():
    print(pyllm.load(sys.argv[1]).generate([1], **OPTIONS).tokens == expected)

async def read():
    tokens = []
    async for chunk in model.agenerate([1], stream=True, max_tokens=100, **ENDLESS):
        has_begun.set()
        threading.main_thread().join()
        tokens += chunk.tokens
    print(len(tokens))

threading.Thread(target=lambda: (asyncio.run(read()), load_and_generate())).start()
atexit.register(load_and_generate)
has_begun.wait()
"""
    assert python("-c", START + code, path, seconds=20).split() == ["100", "True", "True"]
