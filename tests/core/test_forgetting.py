"""Caches that forget: windows that let go of pages, recurrent states, and graphs that see ahead."""

import functools
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from pyllm import _graph as ops
from pyllm._graph import WHOLE_SEQUENCE
from pyllm._runtime import Plan, Sequence
from pyllm.errors import ArgumentError, ContextFullError
from tests.core.harness import Program, assert_same_bits, each_backend, get_backend, normal

PAGE = 64
X = normal(np.random.default_rng(1), 700, 1, 4)


def attention(window=0, block=1):
    return lambda x: ops.attend(x, ops.remember(x, x, window=window, block=block), scale=0.5)


def shift(x):
    return ops.neighbours(x, 2).sum(1)


def ssm(x):
    row = x[:, 0]
    return ops.ssm_scan(row, ops.sigmoid(row), np.full((4, 4), -0.01), row / 8, row)[:, None]


def delta(x):
    unit = ops.rms_norm(x, 1e-6) / 2
    return ops.linear_attention(unit, unit, x, ops.sigmoid(x + 5), rate=ops.sigmoid(x[:, :, 0] - 3))


WINDOWS = attention(), attention(70), attention(1), attention(9), attention(70)
HYBRID = shift, *WINDOWS, ssm, delta
each_stack = pytest.mark.parametrize("layers", [WINDOWS, HYBRID], ids=["windows", "hybrid"])


def make_program(*layers, name="portable", **options):
    def function(x):
        for layer in layers:
            x = ops.tanh(x + layer(x))
        return x.named("out")

    return Program(name, function, X, **options)


def filled(program, *stops):
    sequence = program.new_sequence()
    for stop in stops:
        program.append(sequence, len(sequence), stop)
    return sequence


def reachable(sequence):
    return [length for length in range(-1, len(sequence) + 2) if sequence.can_rewind(length)]


@functools.cache
def page_bytes():
    return make_program(attention()).cache.bytes_for(1)


def cancel(index, values, _):
    raise KeyboardInterrupt


@each_backend
def test_marks_keep_the_state_after_any_tokens_of_a_step(name):
    program = make_program(*HYBRID, name=name)
    expected, first, second = program.run_on(X[:100]), filled(program, 60), program.new_sequence()
    found = program.step([first, second], [30, 9], [np.concatenate([X[60:90], X[:9]])], marks=[0, 3, 4, 29, 30, 35])
    assert_same_bits(found, np.concatenate([expected[60:90], expected[:9]]))
    assert (reachable(first), reachable(second)) == ([0, 60, 61, 64, 65, 90], [0, 1, 6, 9])
    for sequence in (first, second):
        for length in reachable(sequence):
            fork = Sequence(program.cache, sequence, length)
            assert_same_bits(program.append(fork, length, length + 3), expected[length : length + 3])
    for marks in ([1, 1], [2], [-1]):
        with pytest.raises(ArgumentError, match="marks"):
            program.append(second, 9, 11, marks=marks)


@pytest.mark.parametrize(
    ("layer", "forgets", "block"),
    [
        (attention(), False, 1),
        (attention(block=0), False, 1),
        (attention(1000), True, 1),
        (attention(block=8), False, 8),
        (lambda x: attention(block=8)(attention(5, block=8)(x)), True, 8),
        (lambda x: attention(block=8)(attention(block=3)(x)), False, WHOLE_SEQUENCE),
        (attention(block=WHOLE_SEQUENCE), True, WHOLE_SEQUENCE),
        (lambda x: ops.neighbours(x, 0)[:, 0], False, 1),
        (lambda x: ops.neighbours(x, 1, 1)[:, 0], False, WHOLE_SEQUENCE),
        (shift, True, 1),
        (ssm, True, 1),
        (delta, True, 1),
    ],
)
def test_what_a_graph_says_of_itself(layer, forgets, block):
    program = make_program(layer)
    assert (program.cache.forgets, program.graph.block) == (forgets, block)


@pytest.mark.parametrize("window", [1, 2, 64, 65, 66, 200])
@pytest.mark.parametrize("chunk", [1, 37, 64, 300])
def test_a_window_holds_the_pages_that_its_latest_step_saw(window, chunk):
    program = make_program(attention(window))
    sequence = program.new_sequence()
    for start in range(0, 400, chunk):
        program.append(sequence, start, stop := start + chunk)
        seen = {position // PAGE for position in range(max(0, start - window + 1), stop)}
        assert program.cache.used_bytes == len(seen) * page_bytes() * (window > 1)
    needed = {position // PAGE for position in range(stop - window + 1, stop)}
    fork = Sequence(program.cache, sequence)
    del sequence
    assert program.cache.used_bytes == program.cache.bytes_for(len(fork)) == len(needed) * page_bytes()


def test_a_window_decodes_for_ever_in_a_cache_of_two_pages():
    actual = make_program(attention(65), cache_bytes=2 * page_bytes()).run_in_chunks([1])
    assert_same_bits(actual, make_program(attention(65)).run())


def test_each_window_has_a_pool_and_a_state_does_not_grow():
    state = make_program(shift, ssm, delta).cache.bytes_for(1)
    assert state >= (2 * 4 + 4 * 4 + 4 * 4) * 4
    program = make_program(*HYBRID)
    sequence = filled(program, 640, 641)
    assert program.cache.bytes_for(641) == (11 + 2 * 3 + 0 + 2) * page_bytes() + state
    assert program.cache.used_bytes == program.cache.bytes_for(641) + state, "the one before the step is kept too"
    sequence.rewind(640)
    assert program.cache.used_bytes == program.cache.bytes_for(640) == (10 + 2 * 2 + 0 + 1) * page_bytes() + state


def test_what_one_pool_has_freed_is_not_held_on_top_of_the_limit():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def function(x):
        wide = x[..., :1].broadcast_to(ops.TOKENS, 1, 2**14)
        for window in 0, 2, 2, 2:
            ops.remember(wide, value_size=1, window=window)
        return attention(2)(x)

    # Pages are 4 MiB without the window and 12 MiB with it. Short sequences fill one pool, and a long one the other.
    program = Program("portable", function, np.tile(X, (3, 1, 1)), max_tokens=PAGE, cache_bytes=129 << 20)
    expected, before = program.append(program.new_sequence(), 0, PAGE), resident_bytes() - (16 << 20)
    for _ in range(2):
        assert_same_bits(
            [program.append(each, 0, PAGE) for each in [*map(Sequence, [program.cache] * 8)]], [expected] * 8
        )
        filled(program, *range(PAGE, 27 * PAGE, PAGE))
        assert resident_bytes() - before < 160 << 20


def test_a_window_rewinds_as_far_as_its_pages_reach():
    program = make_program(attention(), attention(70))
    expected = program.run()
    assert reachable(filled(program, 300)) == list(range(301))
    # The step from 300 saw back to 231, in the page that starts at 192.
    assert reachable(filled(program, 300, 310)) == [0, *range(192 + 69, 311)]
    for length in 0, 261, 299, 309:
        sequence = filled(program, 300, 310)
        sequence.rewind(length)
        assert_same_bits(program.append(sequence, length, 400), expected[length:400])


@pytest.mark.parametrize("layer", [shift, ssm, delta])
def test_a_state_rewinds_by_one_step(layer):
    program = make_program(layer)
    sequence = filled(program, 5, 9, 20)
    assert reachable(sequence) == [0, 9, 20]
    assert reachable(Sequence(program.cache, sequence)) == [0, 20], "a fork has made no step"
    with pytest.raises(ArgumentError, match="20 tokens to 5 without computing it again"):
        sequence.rewind(5)
    sequence.rewind(20)
    sequence.rewind(9)
    assert reachable(sequence) == [0, 9]
    assert_same_bits(program.append(sequence, 9, 30), program.run()[9:30])


def test_a_sequence_stops_and_goes_on_only_between_blocks():
    program = make_program(attention(block=8), attention(20, block=8))
    sequence = filled(program, 16, 27)
    assert reachable(sequence) == [0, 8, 16, 24, 27]
    with pytest.raises(ArgumentError, match="block of 8, so a sequence of 27 tokens cannot be continued"):
        program.append(sequence, 27, 32)
    sequence.rewind(24)
    assert_same_bits(program.append(sequence, 24, 40), program.run()[24:40])


@pytest.mark.parametrize("layer", [attention(block=WHOLE_SEQUENCE), lambda x: ops.group_norm(x, 1.0)])
def test_a_whole_sequence_keeps_nothing_and_cannot_be_continued(layer):
    program = make_program(layer)
    sequence = filled(program, 100)
    assert (reachable(sequence), program.cache.used_bytes) == ([0, 100], 0)
    with pytest.raises(ArgumentError, match="all of its sequence, so a sequence cannot be continued"):
        program.append(sequence, 100, 101)
    sequence.rewind(0)
    assert_same_bits(program.append(sequence, 0, 70), program.run_on(X[:70]))


def test_a_plan_updates_states_that_its_outputs_do_not_need():
    def function(x):
        return x + 1, shift(x) + ssm(x) + delta(x) + attention(9)(x)

    program = Program("portable", function, X)
    sequence = program.new_sequence()
    Plan(program.graph, get_backend("portable"), program.outputs[:1], 9).run([sequence], [9], [X[:9]])
    assert_same_bits(program.append(sequence, 9, 20)[1], program.run()[1][9:20])


@each_stack
def test_forks_cost_nothing_and_go_their_own_ways(layers):
    program = make_program(*layers)
    source = filled(program, 200, 210)
    used = program.cache.used_bytes
    fork = Sequence(program.cache, source)
    assert program.cache.used_bytes == used
    both = program.step([fork, source], [150, 5], [np.concatenate([-X[:150], X[210:215]])])
    assert_same_bits(both[:150], program.run_on(np.concatenate([X[:210], -X[:150]]))[210:])
    assert_same_bits(both[150:], program.run()[210:215])
    fork.swap(source)
    assert (len(source), len(fork)) == (360, 215)
    source.rewind(210)
    assert_same_bits(program.append(source, 210, 220), program.run()[210:220])


def test_a_sequence_in_a_step_cannot_be_forked_swapped_or_attached():
    program = make_program(*HYBRID, observed=["out"])
    sequence, other = program.new_sequence(), filled(program, 3)
    for message, action in [
        ("cannot fork a sequence during", lambda: Sequence(program.cache, sequence)),
        ("cannot swap a sequence during", lambda: sequence.swap(other)),
        ("cannot swap a sequence during", lambda: other.swap(sequence)),
        ("only an empty sequence", lambda: sequence.attach(other)),
        ("cannot swap sequences of different caches", lambda: other.swap(make_program(*HYBRID).new_sequence())),
    ]:
        with pytest.raises(ArgumentError, match=message):
            program.append(sequence, 0, 5, on_eval=lambda index, values, _, action=action: action())
    assert (len(sequence), len(other)) == (0, 3)


@each_stack
def test_a_cache_that_fills_at_any_point_of_a_step_loses_nothing(layers):
    """The step copies shared pages, takes new ones in each pool and takes states, for three sequences."""

    def prepare(cache_bytes):
        program = make_program(*layers, cache_bytes=cache_bytes)
        source = filled(program, 60)
        return program, [source, Sequence(program.cache, source), program.new_sequence()]

    program, sequences = prepare(1 << 30)
    used, expected, causes = program.cache.used_bytes, program.run_on(X[:70]), set()
    batch = [10, 10, 70], [np.concatenate([X[60:70], X[60:70], X[:70]])]
    # Enough for a step within a page: the window of 1 needs that page, and a state needs its successor.
    room = used + page_bytes() + make_program(shift, ssm, delta).cache.bytes_for(1) * (layers is HYBRID)
    while True:
        program, sequences = prepare(room)
        try:
            actual = program.step(sequences, *batch)
            break
        except ContextFullError as error:
            in_use, cause, wanted = re.search(r"(\d+) are in use, and a (\w+) takes (\d+)", str(error)).groups()
        causes.add(cause)
        assert (*map(len, sequences), program.cache.used_bytes) == (60, 60, 0, used)
        del sequences[0]
        assert_same_bits(program.append(sequences[0], 60, 64), expected[60:64])
        del sequences
        assert program.cache.used_bytes == 0
        room = int(in_use) + int(wanted)
    assert causes == ({"page", "state"} if layers is HYBRID else {"page"})
    assert_same_bits(actual, np.concatenate([expected[60:], expected[60:], expected]))


@each_backend
@each_stack
def test_a_cancelled_step_loses_only_the_way_back_from_the_step_before(name, layers):
    program = make_program(*layers, name=name, observed=["out"])
    sequence = filled(program, 100, 250)
    fork = Sequence(program.cache, sequence)
    with pytest.raises(KeyboardInterrupt):
        program.step([sequence], [200], [np.full_like(X[:200], np.nan)], on_eval=cancel)
    assert (len(sequence), program.cache.used_bytes) == (250, program.cache.bytes_for(250))
    assert reachable(sequence) == reachable(fork)
    expected = program.run_on(X[:330])[250:]
    for each in sequence, fork:
        assert_same_bits(program.append(each, 250, 330), expected)


@each_backend
@each_stack
def test_a_random_workload_matches_fresh_sequences_and_leaks_nothing(name, layers):
    random, fresh = np.random.default_rng(2), make_program(*layers, name=name)
    program = make_program(*layers, name=name, observed=["out"], threads=2, cache_bytes=40 * page_bytes())
    # A text is known by where it turns from X to -X, so that few fresh sequences have to be computed.
    turns = [40, 128, 200, 400]
    texts = {turn: np.concatenate([X[:turn], -X[turn:400]]) for turn in turns}
    expected = {turn: fresh.run_on(text) for turn, text in texts.items()}
    sequences, turn_of, seen = [program.new_sequence()], {}, set()
    for _ in range(600):
        random.shuffle(sequences)
        first, last = sequences[0], sequences[-1]
        action = random.choice(["fork", "swap", "rewind", "cancel", "take back", "step", "step", "step"])
        if action == "fork":
            sequences = [Sequence(program.cache, first), *sequences[:3]]
            turn_of = {each: turn_of.get(first if each is sequences[0] else each, 400) for each in sequences}
        elif action == "swap":
            first.swap(last)
            turn_of[first], turn_of[last] = turn_of.get(last, 400), turn_of.get(first, 400)
        elif action == "rewind":
            first.rewind(random.choice(reachable(first)))
        else:
            batch = [each for each in sequences[: random.integers(1, 4)] if len(each) < 400]
            for each in batch:
                if len(each) <= turn_of.setdefault(each, 400):
                    turn_of[each] = random.choice([turn for turn in turns if turn >= len(each)])
            starts = list(map(len, batch))
            counts = [min(400 - start, random.choice([1, 1, 3, PAGE - start % PAGE, 90])) for start in starts]
            spans = [(turn_of[each], slice(len(each), len(each) + n)) for each, n in zip(batch, counts, strict=True)]
            rows = np.concatenate([X[:0], *(texts[turn][span] for turn, span in spans)])
            try:
                if action == "cancel":
                    program.step(batch, counts, [rows * np.nan], on_eval=cancel)
                actual = program.step(batch, counts, [rows])
            except (KeyboardInterrupt, ContextFullError) as error:
                assert list(map(len, batch)) == starts
                action = "full" if isinstance(error, ContextFullError) else action
            else:
                assert_same_bits(actual, np.concatenate([X[:0], *(expected[turn][span] for turn, span in spans)]))
                for each, start in zip(batch, starts, strict=True):
                    assert each.can_rewind(start)
                    each.rewind(start if action == "take back" else len(each))
        seen.add(action)
    assert len(seen) == 7, "the cache must be full at times"
    for each in sequences:
        each.rewind(0)
    assert program.cache.used_bytes == 0
