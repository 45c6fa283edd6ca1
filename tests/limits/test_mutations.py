"""The targets of fuzz/, on seeded random changes to their valid inputs. Only our own errors may come out."""

import importlib
import os
import random
import re

import pytest

import pyllm
from fuzz import TARGETS

REPEATS = int(os.environ.get("PYLLM_TEST_REPEATS", "1"))
EDGES = [0, 1, 2, 3, 8, 9, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1, 0x7FC00000, 0x7F800000]
WORDS = [
    b"null",
    b"true",
    b"-1",
    b"0",
    b"1e999",
    b"0.5",
    b"NaN",
    b"[]",
    b"{}",
    b'""',
    b'"\\ud800"',
    b"9" * 30,
    b"[[0]]",
]


def mutated(data, seeds, generator):
    start = generator.randrange(len(data) + 1)
    match generator.randrange(8):
        case 0 | 1:
            new = generator.randbytes(1)
            end = start + 1
        case 2 | 3:
            new = generator.choice(EDGES).to_bytes(8, "little")[: generator.choice([1, 4, 8])]
            end = start + len(new)
        case 4 | 5:
            values = list(re.finditer(rb'\d+|"[^"]*"|\[[^][]*]|{[^{}]*}', data))
            start, end = generator.choice(values).span() if values else (start, start)
            new = generator.choice(WORDS)
        case 6:
            other = generator.choice(seeds)
            new = other[generator.randrange(len(other)) :][: generator.randrange(40)]
            end = start + generator.choice([0, len(new)])
        case _:
            new, end = b"", start + generator.choice([1, 8, len(data)])
    return data[:start] + new + data[end:]


@pytest.mark.filterwarnings("ignore::pyllm.errors.ModelWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_raises_only_our_errors(name):
    target, generator = importlib.import_module(f"fuzz.{name}"), random.Random(name)
    seeds, accepted = list(target.seeds()), 0
    for seed in seeds:
        target.run(seed)
    for _ in range(400 * REPEATS):
        data = generator.choice(seeds)
        for _ in range(generator.choice([1, 1, 2, 4])):
            data = mutated(data, seeds, generator)
        try:
            target.run(data)
            accepted += 1
        except pyllm.Error as error:
            assert str(error)
        except BaseException as error:
            error.add_note(f"The input was {data!r}")
            raise
    assert accepted >= 5, "the changes never get past the first checks"
