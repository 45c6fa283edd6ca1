"""Seeded random use of a context and of `generate`, each step of which is checked against a cold run."""

import collections
import contextlib
import random

import pytest

from pyllm.errors import ContextFullError
from tests.support.interrupts import cancelling
from tests.support.memories import VOCABULARY, assert_same_logits

_SEQUENCES = 5


def bytes_for(model, *counts):
    with model.context(snapshots=0) as context:
        for count in counts:
            context.decode([1] * count)
        return context.used_bytes


class ContextWorkload:
    """Its model of a context is a list of tokens for each sequence."""

    def __init__(self, model, seed, longest, **options):
        self.random, self.longest = random.Random(seed), longest
        self.context = model.context(cache_bytes=2 * bytes_for(model, longest - 1, 1), batch_size=40, **options)
        self.cold = model.context(snapshots=0, **{name: options[name] for name in options.keys() & {"kv_type"}})
        self.tokens, self.saved = collections.defaultdict(list), []
        self.counts = collections.Counter()

    def run(self, steps):
        actions = [self.decode] * 6 + [self.fork, self.rewind] * 2 + [self.remove, self.save, self.restore, self.cancel]
        for _ in range(steps):
            action = self.random.choice(actions)
            try:
                action(self.random.randrange(_SEQUENCES))
                self.counts[action.__name__] += 1
            except ContextFullError:
                self.counts["full"] += 1
            assert [self.context.tokens(seq) for seq in range(_SEQUENCES)] == [
                self.tokens[seq] for seq in range(_SEQUENCES)
            ]
        for seq in range(_SEQUENCES):
            self.context.remove(seq)
        assert self.context.used_bytes == 0
        return self.counts

    def decode(self, seq):
        batch = {each: self._more(each) for each in {seq, self.random.choice([seq, self.random.randrange(_SEQUENCES)])}}
        for each, logits in self.context.decode_batch(batch).items():
            self.tokens[each] = self.tokens[each] + batch[each]
            self.cold.remove(0)
            assert_same_logits(logits, self.cold.decode(self.tokens[each]), self.counts)

    def fork(self, seq):
        self.context.fork(source := self.random.randrange(_SEQUENCES), seq)
        self.tokens[seq] = self.tokens[source]

    def rewind(self, seq):
        length = len(self.tokens[seq])
        length = self.random.choice([self.random.randint(0, length), max(length - 1, 0), length // 64 * 64])
        self.context.rewind(seq, length)
        self.tokens[seq] = self.tokens[seq][:length]

    def remove(self, seq):
        self.context.remove(seq)
        self.tokens[seq] = []

    def save(self, seq):
        self.saved = [*self.saved[-3:], (self.context.save(seq=seq), self.tokens[seq])]

    def restore(self, seq):
        if self.saved:
            data, tokens = self.random.choice(self.saved)
            self.context.restore(data, seq)
            self.tokens[seq] = tokens

    def cancel(self, seq):
        more = self._more(seq)
        with cancelling(self.random.randrange(-(-len(more) // 40))), pytest.raises(KeyboardInterrupt):
            self.context.decode(more, seq)

    def _more(self, seq):
        if len(self.tokens[seq]) >= self.longest:
            self.remove(seq)
        count = min(self.random.choice([1, 1, 2, 9, 64, 90]), self.longest - len(self.tokens[seq]))
        return self.random.choices(range(VOCABULARY), k=count)


def generate_at_random(load, seed, steps, longest):
    """Streams of related prompts start, are read, are left and are interrupted, in a cache that holds two or three."""
    chance, cold = random.Random(seed), load(prefix_cache_bytes=0)
    model = load(cache_bytes=5 * bytes_for(cold, longest - 1, 1) // 2, batch_size=40, parallel=6)
    texts, streams, counts = [chance.choices(range(8), k=longest)], [], collections.Counter()

    def start():
        stem = chance.choice(texts[-6:])[: chance.randint(1, longest - 40)]
        prompt = stem + chance.choices(range(8), k=chance.choice([0, 1, 15]))
        options = {"max_tokens": chance.randint(1, 24), "temperature": chance.choice([0, 1]), "ignore_eos": True}
        options |= {"seed": chance.randrange(9), "n": chance.choice([1, 1, 3])}
        expected = [each.tokens for each in cold.generate(prompt, **options)]
        texts.append(prompt + expected[0])
        streams.append((model.generate(prompt, stream=True, draft=chance.choice([None, "ngram"]), **options), expected))

    def read(count):
        stream, expected = entry = chance.choice(streams)
        for _ in range(count):
            if (chunk := next(stream, None)) is None:
                return streams.remove(entry)
            if chunk.completion:
                assert chunk.completion.tokens == expected[chunk.index]
                counts.update(finished=1, cached=chunk.usage.cached_tokens, accepted=chunk.usage.accepted_tokens)
        return None

    for _ in range(steps):
        action = chance.choice(["start"] * 4 + ["read"] * 5 + ["leave", "interrupt"]) if streams else "start"
        if action == "start":
            start()
        elif action == "read":
            read(chance.choice([1, 3, 99]))
        elif action == "leave":
            streams.pop(chance.randrange(len(streams)))[0].close()
        else:
            with cancelling(chance.randrange(3)), contextlib.suppress(KeyboardInterrupt):
                read(99)
    while streams:
        read(99)
    scheduler = model._generator.loop()._scheduler
    scheduler.step()
    while scheduler._prefixes.free_some():
        pass
    assert scheduler._runner.cache.used_bytes == 0
    return counts
