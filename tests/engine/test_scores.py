"""Log-probabilities and `score`, against the logits of a context."""

import numpy as np
import pytest

import pyllm
from pyllm.engine import program
from pyllm.engine.runner import Runner
from pyllm.errors import ArgumentError, ContextFullError, UnsupportedError
from pyllm.samplers import Dist, TopK
from pyllm.text import encode_continuation
from tests.support.adapters import factors_for, matrices, write_adapter
from tests.support.forward import random_ids
from tests.support.vocabulary import VOCAB_SIZE, sentencepiece_metadata, write_vocabulary_gguf

PROMPT = random_ids(70, 128)


def table(model, ids, **options):
    logits = model.context(**options).decode(ids, logits="all").astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def assert_scored(logprobs, tokens, rows, top):
    assert [entry.token for entry in logprobs] == tokens
    for entry, row in zip(logprobs, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token], abs=1e-5)
        assert list(entry.top) == np.argsort(-row)[:top].tolist()
        assert list(entry.top.values()) == pytest.approx(row[list(entry.top)], abs=1e-5)


def total(model, prompt, candidate, **options):
    return table(model, prompt + candidate, **options)[len(prompt) - 1 + np.arange(len(candidate)), candidate].sum()


@pytest.fixture
def steps(monkeypatch):
    """The tokens and the output rows of each step, with room for the logits of only 8 rows."""
    monkeypatch.setattr(program, "_MOST_LOGITS", 8 * VOCAB_SIZE)
    sizes, run = [], program.Program.run

    def spy(self, batch, results, *others):
        if results is None:
            sizes.append((sum(len(work.tokens) for work in batch), sum(work.wanted for work in batch)))
        return run(self, batch, results, *others)

    monkeypatch.setattr(program.Program, "run", spy)
    return sizes


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2, "logit_bias": {3: 5}},
        {"sampler": [TopK(3), np.nan_to_num, Dist()]},
        {"regex": "abc[a-z]{20}"},
    ],
)
@pytest.mark.parametrize("batch_size", [512, 7])
def test_logprobs_are_the_models_own_whatever_the_samplers(path, steps, options, batch_size):
    model = pyllm.load(path, batch_size=batch_size)
    plain = model.generate(PROMPT, max_tokens=12, seed=1, **options)
    result = model.generate(PROMPT, max_tokens=12, seed=1, logprobs=3, prompt_logprobs=2, **options)
    assert (result.tokens, plain.logprobs, plain.prompt_logprobs) == (plain.tokens, None, None)
    rows = table(model, PROMPT + result.tokens)
    assert result.prompt_logprobs[0] is None
    assert_scored(result.prompt_logprobs[1:], PROMPT[1:], rows[: len(PROMPT) - 1], 2)
    assert_scored(result.logprobs, result.tokens, rows[len(PROMPT) - 1 : -1], 3)
    assert max(outputs for _, outputs in steps) == min(8, batch_size)


def test_a_stream_carries_them(model):
    chunks = list(model.generate(PROMPT, max_tokens=5, ignore_eos=True, logprobs=True, stream=True))
    streamed = [entry for chunk in chunks for entry in chunk.logprobs]
    assert streamed == chunks[-1].completion.logprobs and [entry.top for entry in streamed] == [{}] * 5


@pytest.mark.parametrize("length", [1, 2, 70])
def test_a_prompt_can_be_scored_without_generating(model, length):
    result = model.generate(PROMPT[:length], max_tokens=0, prompt_logprobs=VOCAB_SIZE + 5)
    assert (result.tokens, result.finish_reason, len(result.prompt_logprobs)) == ([], "length", length)
    assert_scored(result.prompt_logprobs[1:], PROMPT[1:length], table(model, PROMPT)[: length - 1], None)


def test_scored_prompts_survive_waiting_for_memory(path, model):
    prompts = [random_ids(100, seed=seed) for seed in range(3)]
    options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "prompt_logprobs": 1, "logprobs": 1}
    with model.context() as context:
        context.decode(random_ids(200))
        tight = pyllm.load(path, cache_bytes=context.used_bytes, batch_size=16)
    for actual, prompt in zip(tight.generate(prompts, **options), prompts, strict=True):
        expected = model.generate(prompt, **options)
        assert (actual.prompt_logprobs, actual.logprobs) == (expected.prompt_logprobs, expected.logprobs)


def test_score_reads_the_prompt_once(model, steps):
    candidates = [random_ids(count, seed=count) for count in (1, 2, 30, *range(3, 40))]
    assert model.score(PROMPT, candidates) == pytest.approx(
        [total(model, PROMPT, each) for each in candidates], abs=1e-4
    )
    assert sum(tokens for tokens, _ in steps) == len(PROMPT) - 1 + sum(map(len, candidates))
    assert max(outputs for _, outputs in steps) == 8


def test_score_takes_texts_one_token_prompts_embeddings_and_adapters(model, path, tmp_path):
    encode = model.tokenizer.encode
    texts = [" the world", "<|im_end|>"]
    assert model.score("a", texts) == pytest.approx(
        [total(model, encode("a"), encode(text)) for text in texts], abs=1e-4
    )
    assert model.score("a", []).shape == (0,)
    rows = matrices(path)["token_embd"][PROMPT]
    assert model.score(rows, [[1, 2, 3]]).tolist() == model.score(PROMPT, [[1, 2, 3]]).tolist()
    adapter = model.load_lora(write_adapter(tmp_path / "adapter.gguf", factors_for(path)))
    assert model.score(PROMPT, [[1, 2]], lora=adapter) == pytest.approx(
        [total(model, PROMPT, [1, 2], lora=adapter)], abs=1e-4
    )


def test_score_takes_fewer_candidates_at_once_if_memory_is_short(path, model):
    with model.context() as context:
        context.decode(random_ids(250))
        tight = pyllm.load(path, cache_bytes=context.used_bytes)
    candidates = [[token, 5] for token in range(20)]
    assert tight.score(PROMPT, candidates).tolist() == model.score(PROMPT, candidates).tolist()
    with pytest.raises(ContextFullError):
        tight.score(PROMPT, [random_ids(300)])
    assert tight.score(PROMPT, candidates[:1]).tolist() == model.score(PROMPT, candidates[:1]).tolist()


@pytest.mark.parametrize("name", ["mamba", "gemma3", "deepseek2-lite", "qwen35"])
def test_score_on_every_kind_of_memory(test_data, name):
    model, candidates = (
        pyllm.load(test_data / "fixtures" / f"{name}.gguf", batch_size=16),
        [[4], random_ids(40, 128, seed=1)],
    )
    assert model.score(PROMPT, candidates) == pytest.approx(
        [total(model, PROMPT, each) for each in candidates], abs=1e-4
    )


def test_with_an_encoder_the_candidates_are_the_decoders(test_data):
    model = pyllm.load(test_data / "fixtures" / "t5.gguf")
    result = model.generate(PROMPT, max_tokens=6, ignore_eos=True, temperature=0, logprobs=0)
    with model.context() as context:
        context.encode(PROMPT)
        logits = context.decode([0, *result.tokens[:-1]], logits="all").astype(float)
    rows = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert_scored(result.logprobs, result.tokens, rows, 0)
    assert model.score(PROMPT, [result.tokens]) == pytest.approx([rows.max(axis=1).sum()], abs=1e-4)
    with pytest.raises(UnsupportedError, match="prompt_logprobs"):
        model.generate(PROMPT, prompt_logprobs=0)


def test_a_continuation_gets_no_space_of_its_own(tmp_path):
    write_vocabulary_gguf(tmp_path / "vocabulary.gguf", sentencepiece_metadata())
    tokenizer = pyllm.Tokenizer.load(tmp_path / "vocabulary.gguf")
    for text in ("world", " world", "  the", "\n", "☃"):
        assert b"".join(map(tokenizer.token_bytes, encode_continuation(tokenizer, text))) == text.encode()


def test_bad_candidates_are_refused_before_any_work(model, monkeypatch):
    monkeypatch.setattr(Runner, "sample", None)
    for candidates, message in [
        ("text", "a list"),
        (["a", ""], "candidate 1 is empty"),
        ([[10**6]], "outside"),
        ([1], "flat list"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            model.score("a", candidates)
    with pytest.raises(ContextFullError, match="candidate 0 need 513"):
        model.score([1] * 500, [[1] * 13])


def test_a_prompt_that_is_only_scored_may_fill_the_context(model):
    assert len(model.generate([1] * model.n_ctx, max_tokens=0, prompt_logprobs=0).prompt_logprobs) == model.n_ctx
    with pytest.raises(ContextFullError):
        model.generate([1] * model.n_ctx, max_tokens=1)
