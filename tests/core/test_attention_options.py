"""Softcaps, sinks, biases, blocks, latent keys and sources, against NumPy and across pages and spans."""

import dataclasses
import functools
import gc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm._graph import WHOLE_SEQUENCE
from pyllm._runtime import Sequence
from pyllm.errors import ArgumentError
from tests.core.definitions import Memory, define
from tests.core.harness import (
    EPSILON,
    TUNED,
    Program,
    assert_same_bits,
    assert_within,
    each_backend,
    each_tuned_backend,
    evaluate,
    normal,
)
from tests.core.matrices import each_of

each_cache_type = each_of([Type.F16, Type.F32])


@dataclasses.dataclass(frozen=True)
class Layer:
    tokens: int = 300
    heads: int = 2
    key_heads: int = 1
    key_size: int = 5
    value_size: int = 3
    latent: bool = False
    window: int = 0
    block: int = 1
    softcap: float = 0
    sinks: bool = False
    reach: int = 0

    def __str__(self):
        changes = {key: value for key, value in vars(self).items() if value != getattr(Layer, key)}
        return ",".join(f"{key}={value}" for key, value in changes.items())

    def arrays(self, seed=1):
        """Queries, keys and values that halves hold exactly, so that both types of cache mean the same."""
        random = np.random.default_rng(seed)
        shapes = (self.heads, self.key_size), (self.key_heads, self.key_size), (self.key_heads, self.value_size)
        return [normal(random, self.tokens, *shape).astype(np.float16).astype(np.float32) for shape in shapes]

    def remember(self, ops, keys, values):
        contents = {"value_size": self.value_size} if self.latent else {"values": values}
        return ops.remember(keys, **contents, window=self.window, block=self.block)

    def attend(self, ops, queries, memory):
        random = np.random.default_rng(2)
        sinks, bias = normal(random, self.heads) + 2, normal(random, self.heads, 2 * max(self.reach, 1) + 1)
        bias[:, [0, -1]] = bias[:, [1, -2]] + normal(random, self.heads, 2) / 256  # so that far keys still count
        options = {
            "softcap": self.softcap,
            "sinks": sinks if self.sinks else None,
            "bias": bias if self.reach else None,
        }
        return ops.attend(queries, memory, scale=self.key_size**-0.5, **options)

    def __call__(self, ops, queries, keys, values):
        return self.attend(ops, queries, self.remember(ops, keys, values))

    def program(self, name, arrays=None, **options):
        return Program(name, functools.partial(self, ops), *arrays or self.arrays(), **options)

    def chunks(self, *sizes):
        return [min(size * self.block, self.tokens) for size in sizes]


def assert_close(actual, expected, label=""):
    """A result is a mean of values below 4. Scores of a few units, and long sums, cost it a few roundings of that."""
    assert np.isfinite(expected).all()
    assert_within(actual, expected, 16 * EPSILON, label)


EVERYTHING = {"softcap": 3, "sinks": True, "reach": 9}
LAYERS = [
    Layer(softcap=0.5),
    Layer(70, softcap=50),
    Layer(sinks=True, heads=6, key_heads=2),
    Layer(70, sinks=True, window=1),
    *(Layer(reach=reach) for reach in (1, 2, 17, 257, 400)),
    *(Layer(reach=reach, block=WHOLE_SEQUENCE) for reach in (1, 17, 257, 400)),
    *(Layer(block=block) for block in (2, 7, 64, 100, 257, 1000, WHOLE_SEQUENCE)),
    *(Layer(window=window, block=WHOLE_SEQUENCE) for window in (1, 2, 17, 65, 257)),
    Layer(1, block=WHOLE_SEQUENCE),
    Layer(window=5, block=24),
    Layer(window=70, block=24),
    Layer(530, heads=1, **EVERYTHING),
    Layer(530, heads=3, window=100, block=6, **EVERYTHING),
    Layer(20, heads=128, key_heads=2, **EVERYTHING),
    *(Layer(70, heads, latent=True) for heads in (1, 2, 3, 7, 16, 17)),
    *(Layer(19, heads, latent=True, **EVERYTHING) for heads in (47, 48, 49, 64, 71, 96, 127, 128)),
    *(
        Layer(67, key_size=key_size, value_size=value_size, latent=True)
        for key_size, value_size in [(1, 1), (16, 16), (17, 1), (17, 17), (33, 16), (81, 65), (576, 512)]
    ),
    Layer(70, heads=9, key_heads=3, latent=True),
    Layer(530, latent=True),
    Layer(530, heads=5, latent=True, window=70, **EVERYTHING),
    Layer(latent=True, window=70, block=WHOLE_SEQUENCE, **EVERYTHING),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_layers_follow_numpy_whatever_the_chunks_and_threads(layer):
    (expected,) = define(layer, *layer.arrays())
    for kind in Type.F16, Type.F32:
        assert_close(layer.program("reference", cache_type=kind).run_in_chunks(layer.chunks(1, 70)), expected, kind)
        for name in TUNED:
            actual = layer.program(name, cache_type=kind).run()
            assert_close(actual, expected, (name, kind))
            program = layer.program(name, cache_type=kind, threads=3, fuse=False)
            program.run_on(*(np.full_like(array, np.nan) for array in program.inputs))  # these pages are reused
            assert_same_bits(program.run_in_chunks(layer.chunks(1, 1, 5, 37)), actual, (name, kind))


@each_tuned_backend
@each_cache_type
@pytest.mark.parametrize("heads", [1, 17, 128])
def test_threads_share_out_the_spans_of_one_latent_token(name, kind, heads):
    layer = Layer(260, heads, latent=True, window=20, **EVERYTHING)
    expected = layer.program(name, cache_type=kind).run()
    assert_same_bits(layer.program(name, cache_type=kind, threads=7).run_in_chunks([256, 1, 1, 2]), expected)


@each_backend
@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("block", [1, 4, WHOLE_SEQUENCE])
def test_other_sequences_are_not_seen(name, latent, block):
    layer, counts = Layer(400, latent=latent, window=40, block=block, **EVERYTHING), [1, 65, 257, 3, 74]
    program, ends = layer.program(name, threads=2), np.cumsum(counts)
    apart = [program.append(program.new_sequence(), end - count, end) for end, count in zip(ends, counts, strict=True)]
    assert_same_bits(program.run(counts), np.concatenate(apart))


@each_backend
@each_cache_type
@pytest.mark.parametrize(
    "layer",
    [
        Layer(latent=True, window=10),
        Layer(window=10, block=4, **EVERYTHING),
        Layer(window=10, block=WHOLE_SEQUENCE),
        Layer(heads=5, latent=True, window=10, block=WHOLE_SEQUENCE, **EVERYTHING),
    ],
    ids=str,
)
def test_what_is_not_finite_reaches_only_the_tokens_that_see_it(name, kind, layer):
    program, places = layer.program(name, cache_type=kind), [0, 63, 130, 256, 299]
    expected, queries = program.run(), np.arange(layer.tokens)[:, None]
    sees = (
        (np.abs(queries - places) < layer.window) & (np.array(places) // layer.block <= queries // layer.block)
    ).any(1)
    for poisoned in (1,) if layer.latent else (1, 2):
        for poison in np.nan, np.inf:
            arrays = layer.arrays()
            arrays[poisoned][places, :, 1] = poison
            actual = program.run_on(*arrays)
            assert_same_bits(actual[~sees], expected[~sees], (poisoned, poison))
            assert poison == np.inf or np.isnan(actual[sees, :, 1]).all()


@each_backend
def test_sinks_from_none_to_all(name):
    arrays, sinks = Layer(heads=4).arrays(), np.float32([-np.inf, -1e30, 60, 1e30])

    def function(ops, queries, keys, values):
        return ops.attend(queries, ops.remember(keys, values), scale=0.5, sinks=sinks)

    (expected,) = define(function, *arrays)
    actual = evaluate(name, functools.partial(function, ops), *arrays)
    assert_within(actual, expected, 32 * EPSILON * np.abs(expected).max((0, 2), keepdims=True))


@each_backend
@pytest.mark.parametrize("block", [1, WHOLE_SEQUENCE])
def test_a_reach_of_one_is_alibi(name, block):
    slopes, values = np.float32([4, 2**-1, 2**-8]), Layer().arrays()[2]
    distances = np.subtract.outer(np.arange(300), np.arange(300))
    weights = np.exp(-slopes[:, None, None] * np.abs(distances), dtype=float) * ((distances >= 0) | (block > 1))
    expected = (weights @ values[:, 0] / weights.sum(-1, keepdims=True)).swapaxes(0, 1)

    def function(zeros, values):
        memory = ops.remember(zeros[:, :1], values, block=block)
        return ops.attend(zeros, memory, scale=1, bias=np.outer(slopes, [-1, 0, -1]))

    assert_close(evaluate(name, function, np.zeros((300, 3, 1), np.float32), values), expected)


@each_backend
@pytest.mark.parametrize("latent", [False, True])
def test_several_layers_share_one_memory(name, latent):
    first = Layer(latent=latent, window=70)
    second, (queries, keys, values) = dataclasses.replace(first, **EVERYTHING), first.arrays()

    def function(queries, keys, values):
        memory = first.remember(ops, keys, values)
        return ops.concat(first.attend(ops, queries, memory), second.attend(ops, -queries, memory), 1)

    program, alone = Program(name, function, queries, keys, values, threads=2), first.program(name)
    expected = np.concatenate([alone.run(), second.program(name, [-queries, keys, values]).run()], 1)
    assert_same_bits(program.run_in_chunks([1, 99]), expected)
    assert program.cache.bytes_for(1) == alone.cache.bytes_for(1)


class Translator:
    """An encoder that remembers two layers, and a decoder that attends to the second and to its own tokens."""

    def __init__(self, name, layer, **options):
        def encode(queries, keys, values):
            mixed = ops.attend(keys, ops.remember(keys, keys, block=WHOLE_SEQUENCE), scale=1)
            self.memory = layer.remember(ops, keys, values)
            return mixed

        def decode(queries):
            return ops.concat(layer.attend(ops, queries, self.memory), ops.attention(*[queries] * 3, scale=1), 2)

        self.encoder = Program(name, encode, *layer.arrays(), **options)
        self.decoder = Program(name, decode, layer.arrays(3)[0][:70], **options)

    def encode(self, length):
        source = self.encoder.new_sequence()
        self.encoder.append(source, 0, length)
        return source

    def start(self, length):
        sequence = self.decoder.new_sequence()
        sequence.attach(self.encode(length))
        return sequence


@each_backend
@each_cache_type
@pytest.mark.parametrize("layer", [Layer(), Layer(heads=6, key_heads=2, latent=True, **EVERYTHING)], ids=str)
def test_every_query_sees_all_of_its_own_source(name, kind, layer):
    translator, lengths = Translator(name, layer, cache_type=kind, threads=3), [1, 300, 64, 257]
    decoder, (_, keys, values) = translator.decoder, layer.arrays()
    values = keys[..., : layer.value_size] if layer.latent else values
    sequences, wholes = [translator.start(length) for length in lengths], []
    for length in lengths:
        memory = Memory(keys[:length], values[:length])
        (expected,) = define(lambda ops, x, memory=memory: layer.attend(ops, x, memory), *decoder.inputs)
        wholes.append(decoder.append(translator.start(length), 0, 70))
        assert_close(wholes[-1][..., : layer.value_size], expected, length)
    for start, stop in (0, 1), (1, 17), (17, 18):
        together = decoder.step(sequences, [stop - start] * 4, [np.tile(decoder.inputs[0][start:stop], (4, 1, 1))])
        assert_same_bits(together, np.concatenate([whole[start:stop] for whole in wholes]))


def test_a_source_lives_as_long_as_a_sequence_has_it():
    translator = Translator("portable", Layer())
    decoder, cache = translator.decoder, translator.encoder.cache
    expected = {length: decoder.append(translator.start(length), 0, 9) for length in (10, 100)}
    assert cache.used_bytes == 0

    source, first, second = translator.encode(100), decoder.new_sequence(), translator.start(200)
    first.attach(source)
    source.rewind(0)
    second.attach(translator.encode(10))
    assert cache.used_bytes == cache.bytes_for(100) + cache.bytes_for(10)
    decoder.append(first, 0, 4)
    fork = Sequence(decoder.cache, first)
    fork.swap(second)
    del first, source, translator, cache
    gc.collect()
    assert_same_bits(decoder.append(second, 4, 9), expected[100][4:])
    assert_same_bits(decoder.append(fork, 0, 9), expected[10])
    second.rewind(0)
    assert_same_bits(decoder.append(second, 0, 9), expected[100])


def test_bad_sources_are_refused():
    translator, other = Translator("reference", Layer()), Translator("reference", Layer(key_size=6))
    halves, decoder = Translator("reference", Layer(), cache_type=Type.F16), translator.decoder
    sequence, started = decoder.new_sequence(), translator.start(5)
    decoder.append(started, 0, 1)
    for message, target, source in [
        ("only an empty sequence", started, translator.encode(5)),
        ("a source must have tokens", sequence, translator.encoder.new_sequence()),
        ("no source of its own", sequence, started),
        ("cache must be of the same type", sequence, halves.encode(5)),
    ]:
        with pytest.raises(ArgumentError, match=message):
            target.attach(source)
    for _ in "none", "another graph's":
        with pytest.raises(ArgumentError, match="lacks the source"):
            decoder.append(sequence, 0, 1)
        sequence.attach(other.encode(5))
