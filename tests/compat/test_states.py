"""`eval`, `sample`, `generate` and states, mixed with completions."""

import itertools
import pickle
import random

import numpy as np
import pytest

import pyllm
from pyllm.compat import Llama, LlamaGrammar
from pyllm.engine.runner import Runner
from pyllm.errors import ArgumentError, ContextFullError, StateError, StateFileError, UnsupportedError
from tests.support.forward import random_ids
from tests.support.memories import KINDS, VOCABULARY, assert_same_logits
from tests.support.vocabulary import IM_END

A, B = (random_ids(length, VOCABULARY, seed) for seed, length in enumerate([90, 10]))


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each piece of work has given the model."""
    counts, run = [], Runner._run

    def record(self, works, *rest):
        counts.extend(len(work.tokens) for work in works)
        return run(self, works, *rest)

    monkeypatch.setattr(Runner, "_run", record)
    return counts


def logits_of(model, ids):
    with model.context() as context:
        return context.decode(ids, logits="all")


@pytest.mark.parametrize("read", [Llama.eval, lambda llama, ids: llama(ids, max_tokens=1)])
@pytest.mark.parametrize("then", [Llama.eval, lambda llama, ids: llama(A + ids, max_tokens=1)])
def test_a_pickled_state_spares_another_model_the_prompt(llama, path, computed, read, then):
    read(llama, A)
    state = pickle.loads(pickle.dumps(llama.save_state()))
    assert (state.input_ids.tolist(), state.n_tokens, state.llama_state_size) == (A, 90, len(state.llama_state))
    (other := Llama(path, n_threads=1, logits_all=True)).load_state(state)
    for each in (llama, other):
        then(each, B)
    assert sum(computed) == len(A) + 2 * len(B)
    assert_same_logits(other.scores, llama.scores)


def test_a_state_holds_the_seed_and_a_chat(llama):
    empty = llama.save_state()
    result = llama.create_chat_completion([{"role": "user", "content": "Hi"}], logit_bias={IM_END: 1000})
    state, texts = llama.save_state(), []
    assert state.n_tokens == result["usage"]["prompt_tokens"]
    for _ in range(2):
        llama.load_state(state)
        texts.append(llama("Hello", temperature=3)["choices"][0]["text"])
    assert texts[0] == texts[1]
    llama.load_state(empty)
    assert llama.n_tokens == 0 and llama.scores.shape == (0, llama.n_vocab())


def test_a_refused_state_changes_nothing(llama, write):
    (other := Llama(write(seed=1), n_threads=1)).eval(B)
    llama.eval(A)
    with pytest.raises(StateFileError, match="another model"):
        llama.load_state(other.save_state())
    with pytest.raises(ArgumentError, match="what save_state gave"):
        llama.load_state(b"")
    with pytest.raises(ContextFullError, match=r"\(540\) exceed"):
        llama.eval(A * 5)
    assert list(llama.eval_tokens) == A


@pytest.mark.parametrize("kind", ["full", "window", "recurrent"])
@pytest.mark.parametrize("logits_all", [False, True])
def test_any_order_of_calls_gives_the_logits_of_a_cold_run(with_vocabulary, kind, logits_all):
    path, choose = with_vocabulary(KINDS[kind]), random.Random(0)
    llama, model = Llama(path, n_threads=1, n_ctx=0, logits_all=logits_all), pyllm.load(path, threads=1)
    states, tokens = [(llama.save_state(), [])], []
    for _ in range(60):
        match choose.choice(["eval", "eval", "complete", "back", "save", "load"]):
            case "eval":
                llama.eval(added := B[: choose.randint(1, 6)])
                tokens = tokens + added
            case "complete":
                llama(tokens := tokens[: choose.randint(0, 40)] + A[: choose.randint(1, 9)], max_tokens=1)
            case "back":
                llama.n_tokens = len(tokens := tokens[: choose.randint(0, len(tokens))])
            case "save":
                states.append((llama.save_state(), tokens))
            case "load":
                state, tokens = choose.choice(states)
                llama.load_state(state)
        assert llama.input_ids.tolist() == tokens
        if tokens and choose.random() < 0.4:
            found = llama.scores if choose.random() < 0.3 else np.array(llama.eval_logits, np.float32)
            assert_same_logits(found, logits_of(model, tokens)[-len(found) :])


def test_generate_gives_the_tokens_of_a_completion(llama, model, computed):
    options = {"repeat_penalty": 1.3, "top_k": 5}
    llama.set_seed(4)
    tokens = list(itertools.islice(llama.generate(A, temp=1.5, **options), 12))
    assert sum(computed) == len(A) + 11
    llama.set_seed(4)
    llama(A, max_tokens=13, temperature=1.5, **options)
    assert llama.input_ids.tolist() == A + tokens


def test_generate_takes_tokens_hooks_and_grammars(llama, model):
    llama.eval(A)
    stream = llama.generate(B, temp=0, reset=False)
    first, second = next(stream), stream.send([7, 8])
    expected = logits_of(model, [*A, *B, first, 7, 8]).argmax(axis=1)
    assert [first, second] == [expected[-4], expected[-1]]
    hooks = {"stopping_criteria": [lambda ids, _: len(ids) == 14], "logits_processor": [lambda _, row: -row]}
    assert bytes(llama.generate(B, grammar=LlamaGrammar.from_string('root ::= "QRSTU"'), **hooks)) == b"QRST"


def test_sample(llama, model):
    with pytest.raises(StateError, match="call eval first"):
        llama.sample()
    llama.eval(np.array(B))
    expected = logits_of(model, B)
    assert [llama.sample(temp=0), llama.sample(temp=0, idx=3)] == expected[[-1, 3]].argmax(axis=1).tolist()
    assert llama.sample(temp=0, logits_processor=[lambda _, row: -row]) == expected[-1].argmin()
    assert len({llama.sample(temp=5) for _ in range(20)}) > 3
    with pytest.raises(UnsupportedError, match="penalize_nl"):
        llama.sample(penalize_nl=False)
