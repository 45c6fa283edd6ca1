"""Sequences and their pages: forks, rewinds, a full cache and leaks."""

import functools
import itertools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm._runtime import Cache, Sequence
from pyllm.errors import ArgumentError, ContextFullError
from tests.core.harness import Program, assert_same_bits, each_backend, normal

X = normal(np.random.default_rng(1), 600, 1, 4)


def make_program(name="portable", **options):
    return Program(name, lambda x: ops.attention(x, x, x, scale=0.5), X, **options)


@functools.cache
def page():
    """Its tokens and its bytes."""
    cache = make_program().cache
    return next(n for n in itertools.count(1) if cache.bytes_for(n + 1) > cache.bytes_for(1)), cache.bytes_for(1)


def filled(program, length):
    sequence = program.new_sequence()
    program.append(sequence, 0, length)
    return sequence


def test_memory_is_taken_as_pages_fill_and_given_back():
    program, (tokens, size) = make_program(), page()
    assert program.cache.used_bytes == program.cache.bytes_for(0) == 0
    for length, pages in (1, 1), (tokens, 1), (tokens + 1, 2), (3 * tokens, 3):
        sequence = filled(program, length)
        assert program.cache.used_bytes == program.cache.bytes_for(length) == pages * size
        del sequence
        assert program.cache.used_bytes == 0
    assert 2 * Cache(program.graph, Type.F16, 0).bytes_for(1) == size


@each_backend
@pytest.mark.parametrize("extra", [0, 5])
def test_a_fork_copies_only_the_page_that_it_writes_to(name, extra):
    program, (tokens, _) = make_program(name), page()
    length, size = 2 * tokens + extra, program.cache.bytes_for(1)
    source = filled(program, length)
    used = program.cache.used_bytes
    fork = Sequence(program.cache, source)
    assert (len(fork), program.cache.used_bytes) == (length, used)
    forked = program.step([fork], [3], [-X[:3]])
    assert (len(source), program.cache.used_bytes) == (length, used + size)
    assert_same_bits(program.append(source, length, length + 3), program.run_on(X[: length + 3])[length:])
    del source
    forked = np.concatenate([forked, program.step([fork], [3], [-X[3:6]])])
    assert_same_bits(forked, program.run_on(np.concatenate([X[:length], -X[:6]]))[length:])


@pytest.mark.parametrize("length", [-1, 11])
def test_a_rewind_stays_within_the_sequence(length):
    sequence = filled(make_program(), 10)
    with pytest.raises(ArgumentError, match="cannot rewind"):
        sequence.rewind(length)
    assert len(sequence) == 10


def test_a_full_cache_leaves_everything_as_it_was():
    tokens, size = page()
    program = make_program(cache_bytes=4 * size - 1)
    first, second = filled(program, 10), program.new_sequence()
    with pytest.raises(ContextFullError, match="cache_bytes"):
        program.step([first, second], [tokens, tokens + 1], [-X[: 2 * tokens + 1]])
    assert (len(first), len(second), program.cache.used_bytes) == (10, 0, size)
    assert_same_bits(program.append(first, 10, 3 * tokens), make_program().run()[10 : 3 * tokens])


def test_a_full_cache_leaves_a_fork_sharing_its_page():
    tokens, size = page()
    program = make_program(cache_bytes=2 * size)
    source = filled(program, 10)
    fork = Sequence(program.cache, source)
    with pytest.raises(ContextFullError):
        program.append(fork, 10, tokens + 1)
    assert (len(fork), program.cache.used_bytes) == (10, size)


@each_backend
def test_random_forks_rewinds_and_appends_match_fresh_sequences_and_leak_nothing(name):
    random, program, fresh = np.random.default_rng(2), make_program(name), make_program(name)
    live = [(program.new_sequence(), X[:0])]
    for _ in range(150):
        random.shuffle(live)
        action, history = random.integers(4), live[0][1]
        if action == 0:
            live = [(Sequence(program.cache, live[0][0]), history), *live[:4]]
        elif action == 1:
            length = random.integers(len(history) + 1)
            live[0][0].rewind(length)
            live[0] = live[0][0], history[:length]
        else:
            added = [normal(random, random.integers(1, 40), 1, 4) for _ in live[:2]]
            actual = program.step([pair[0] for pair in live[:2]], list(map(len, added)), [np.concatenate(added)])
            expected = []
            for index, rows in enumerate(added):
                live[index] = live[index][0], np.concatenate([live[index][1], rows])
                expected.append(fresh.run_on(live[index][1])[-len(rows) :])
            assert_same_bits(actual, np.concatenate(expected))
        assert all(len(sequence) == len(rows) for sequence, rows in live)
    del live[1:]
    assert program.cache.used_bytes == program.cache.bytes_for(len(live[0][0]))
    live[0][0].rewind(0)
    assert program.cache.used_bytes == 0
