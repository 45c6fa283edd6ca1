"""Generation by unmasking, against a plain loop over the logits of whole sequences."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyllm
from pyllm.engine.runner import Runner
from pyllm.errors import ArgumentError, CancelledError, ContextFullError, ModelFileError, StateError
from pyllm.text.replies import ReplyReader
from tests.support.adapters import write_adapter
from tests.support.forward import random_ids
from tests.support.interrupts import interrupt
from tests.support.models import write_gguf
from tests.support.streams import joined
from tests.support.vocabulary import END_OF_TEXT, TOKENS

MASK_KEY, MASK = "tokenizer.ggml.mask_token_id", END_OF_TEXT
PROMPTS = [random_ids(count, seed=count) for count in (21, 1, 16, 70)]
GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 30, "ignore_eos": True}


def write_model(path, architecture, **metadata):
    keys = {"attention.block_length": 8, "attention.qk_norm": False} if architecture == "llada2" else {}
    # Wide logits put some probabilities above the thresholds.
    tensors = {"output_norm.weight": np.full(64, 3, np.float32)}
    return write_gguf(path, architecture, keys=keys, metadata={MASK_KEY: MASK} | metadata, tensors=tensors)


@pytest.fixture(scope="module", params=["llada", "llada2"])
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("unmasking") / "model.gguf", request.param)


def unmasked(model, prompt, count, block, steps=None, threshold=1.0, shift=0, mask=MASK, lora=None):
    """The published algorithms, with no cache. LLaDA2's blocks are whole, and count from the sequence's start."""
    is_llada2, end = model.architecture == "llada2", len(prompt) + count
    tokens = np.array(prompt + [mask] * (count + (-end % block if is_llada2 else 0)))
    context = model.context(lora=lora)
    for start in range(len(prompt) // block * block if is_llada2 else len(prompt), end, block):
        for quota in map(len, np.array_split(range(block), steps or block)):
            masked = np.array(
                [at for at in np.flatnonzero(tokens == mask) if max(start, len(prompt)) <= at < start + block]
            )
            if not len(masked):
                break
            context.rewind()
            shares = np.exp(context.decode(tokens, logits="all").astype(float)[masked - shift])
            shares /= shares.sum(-1, keepdims=True)
            shares[:, mask] = 0
            confidence = shares.max(-1)
            sure = confidence > threshold
            kept = sure if sure.sum() >= quota else np.argsort(-confidence)[:quota]
            tokens[masked[kept]] = shares.argmax(-1)[kept]
    return tokens[len(prompt) : end].tolist()


def by_default(model, prompt, count, **options):
    usual = {"block": 8, "threshold": 0.95} if model.architecture == "llada2" else {"block": 32}
    return unmasked(model, prompt, count, **usual | options)


@pytest.mark.parametrize(
    "options", [{}, {"steps": 3}, {"steps": 1}, {"threshold": 0.6}, {"block": 8, "steps": 5, "threshold": 0.8}], ids=str
)
def test_the_surest_tokens_come_first(model, options):
    own = {f"unmask_{name}": value for name, value in options.items()}
    for prompt, completion in zip(PROMPTS, model.generate(PROMPTS, max_tokens=45, **GREEDY, **own), strict=True):
        assert completion.tokens == by_default(model, prompt, 45, **options)
        assert completion.finish_reason == "length"
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(prompt), 45)


def test_each_option_matters(model):
    choices = [{}, {"unmask_steps": 2}, {"unmask_threshold": 0.6}, {"temperature": 2, "seed": 1}]
    results = [model.generate(PROMPTS, max_tokens=45, **GREEDY | options) for options in choices]
    assert len({tuple(joined(completions)) for completions in results}) == len(choices)


def test_shifted_logits(path):
    model = pyllm.load(path, threads=1, overrides={"diffusion.shift_logits": True})
    for prompt in [*PROMPTS, PROMPTS[3][:64]]:
        assert model.generate(prompt, max_tokens=20, **GREEDY).tokens == by_default(model, prompt, 20, shift=1)


@pytest.mark.parametrize("options", [{"steps": 32}, {"steps": 8, "block": 16}], ids=str)
def test_llada_moe(test_data, options):
    model = pyllm.load(test_data / "fixtures/llada-moe.gguf", threads=1)
    own = {f"unmask_{name}": value for name, value in options.items()}
    tokens = model.generate([3, 1, 4], max_tokens=40, **GREEDY, **own).tokens
    assert tokens == by_default(model, [3, 1, 4], 40, mask=159, **options)


def test_without_max_tokens_it_goes_on_to_the_end_of_the_context(path):
    model = pyllm.load(path, threads=1, n_ctx=171)
    completion = model.generate(PROMPTS[0], unmask_steps=4, **GREEDY)
    assert (completion.usage.total_tokens, completion.finish_reason) == (171, "length")
    assert completion.tokens[:128] == by_default(model, PROMPTS[0], 128, steps=4)
    assert model.generate(PROMPTS[0], max_tokens=0).tokens == []
    with pytest.raises(ContextFullError, match="n_ctx=171"):
        model.generate([1] * 171)


def test_a_seed_gives_the_same_tokens_however_batched(path, model):
    alone = [model.generate(prompt, **SAMPLED).tokens for prompt in PROMPTS]
    assert model.generate(PROMPTS[0], **SAMPLED | {"seed": 6}).tokens != alone[0]
    for other in (model, pyllm.load(path, threads=2, batch_size=5)):
        assert [each.tokens for each in other.generate(PROMPTS, **SAMPLED)] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **SAMPLED).tokens, PROMPTS)) == alone
    greedy = model.generate(PROMPTS[0], max_tokens=30, **GREEDY).tokens
    assert model.generate(PROMPTS[0], top_k=1, **SAMPLED).tokens == greedy


def test_requests_wait_for_room_in_the_cache(tmp_path):
    model = pyllm.load(path := write_model(tmp_path / "model.gguf", "llada2"), threads=1)
    probe = model.context()
    probe.decode(range(128))
    cramped = pyllm.load(path, threads=1, cache_bytes=probe.used_bytes)
    with pytest.raises(ContextFullError):
        cramped.generate([1] * 130, max_tokens=5)
    assert joined(cramped.generate(PROMPTS, **SAMPLED)) == joined(model.generate(PROMPTS, **SAMPLED))


def test_chat_streams_and_stops(model):
    messages = [{"role": "user", "content": "Hello"}]
    whole, chunks = model.chat(messages, **SAMPLED), list(model.chat(messages, stream=True, **SAMPLED))
    assert (joined(chunks), "".join(chunk.text for chunk in chunks)) == (whole.tokens, whole.text)
    assert whole.text == model.tokenizer.decode(whole.tokens)
    stop = next(letter for letter in whole.text[3:] if letter.isascii())
    stopped = model.chat(messages, stop=stop, **SAMPLED)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_the_first_end_token_ends_it(path, model):
    tokens = model.generate(PROMPTS[0], **SAMPLED).tokens
    ending = pyllm.load(path, threads=1, overrides={"tokenizer.ggml.eos_token_id": tokens[12]})
    completion = ending.generate(PROMPTS[0], **SAMPLED | {"ignore_eos": False})
    assert (completion.tokens, completion.finish_reason) == (tokens[: tokens.index(tokens[12])], "stop")


def test_the_mask_is_never_chosen(model):
    evenly = {"temperature": 1000, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 400, "unmask_steps": 1}
    completions = [model.generate([1], **SAMPLED | evenly | {"seed": seed}) for seed in range(8)]
    assert set(range(model.vocab_size)) - set(joined(completions)) == {MASK}


def test_embeddings_as_the_prompt(model):
    embeddings = model.trace(PROMPTS[0], "token_embd")["token_embd"]
    assert model.generate(embeddings, **SAMPLED).tokens == model.generate(PROMPTS[0], **SAMPLED).tokens


def test_each_request_has_its_own_adapters(model, tmp_path):
    left, right = np.random.default_rng(0).normal(0, 0.3, (2, 64, 2)).astype(np.float32)
    factors = {"blk.0.attn_output": (left, right.T)}
    adapter = model.load_lora(write_adapter(tmp_path / "adapter.gguf", factors, model.architecture))
    choices = [None, adapter, None]
    expected = [by_default(model, PROMPTS[3], 20, lora=lora) for lora in choices]
    assert expected[0] != expected[1]
    assert [model.generate(PROMPTS[3], max_tokens=20, lora=lora, **GREEDY).tokens for lora in choices] == expected
    streams = [model.generate(PROMPTS[3], max_tokens=20, lora=lora, stream=True, **GREEDY) for lora in choices]
    assert [joined(chunks) for chunks in zip(*zip(*streams, strict=True), strict=True)] == expected


def test_finished_blocks_are_computed_once(tmp_path, monkeypatch):
    model = pyllm.load(write_model(tmp_path / "model.gguf", "llada2"), threads=1)
    sizes, run = [], Runner.sample
    monkeypatch.setattr(Runner, "sample", lambda self, works: sizes.append(len(works[0].tokens)) or run(self, works))
    options = GREEDY | {"max_tokens": 18, "unmask_steps": 2, "unmask_threshold": 1}
    first = model.generate(PROMPTS[3], **options)
    assert sizes == [72, 16, 8, 16, 8]
    monkeypatch.undo()
    for prompt, cached in [(PROMPTS[3] + first.tokens, 80), (PROMPTS[3][:30] + [1] * 9, 24), (PROMPTS[3][:16], 8)]:
        again = model.generate(prompt, **options)
        assert (again.tokens, again.usage.cached_tokens) == (unmasked(model, prompt, 18, 8, steps=2), cached)


def test_ctrl_c_in_a_step_spares_other_streams(model, monkeypatch):
    expected = model.generate(PROMPTS[0], **SAMPLED).tokens
    other = model.generate(PROMPTS[0], stream=True, **SAMPLED)
    first = next(other)
    interrupt(monkeypatch, Runner, "sample")
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[3], **SAMPLED)
    assert joined([first, *other]) == expected


def test_ctrl_c_never_leaves_a_gap_in_another_stream(model, monkeypatch):
    other = model.generate(PROMPTS[0], stream=True, unmask_block=8, unmask_steps=1, **SAMPLED)
    next(other)
    interrupt(monkeypatch, ReplyReader, "push")
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[3], unmask_threshold=1, **SAMPLED)
    with pytest.raises(CancelledError):
        list(other)


def test_closing_ends_streams(model):
    stream = model.generate(PROMPTS[0], stream=True, **SAMPLED | {"max_tokens": 99})
    next(stream)
    model.close()
    with pytest.raises(StateError, match="closed"):
        list(stream)
    with pytest.raises(StateError, match="closed"):
        model.generate(PROMPTS[0])


@pytest.mark.parametrize("name", ["unmask_block", "unmask_steps", "unmask_threshold", "unmask"])
def test_bad_options_raise_at_once(model, name):
    with pytest.raises(ArgumentError, match=name):
        model.generate([1], stream=True, **{name: -1})


def test_options_that_do_not_fit_the_model(tmp_path):
    with pytest.raises(ArgumentError, match=r"llada2\.attention\.block_length"):
        pyllm.load(write_model(tmp_path / "llada2.gguf", "llada2")).generate([1], unmask_block=4)
    with pytest.raises(ArgumentError, match="unmask_steps"):
        pyllm.load(write_gguf(tmp_path / "llama.gguf")).generate([1], unmask_steps=4)


def test_the_mask_token_is_found_or_asked_for(path, model, tmp_path):
    def load(**metadata):
        return pyllm.load(write_model(tmp_path / f"{len(metadata)}.gguf", model.architecture, **metadata), threads=1)

    spelled = load(**{MASK_KEY: None, "tokenizer.ggml.tokens": [*TOKENS[:MASK], "<|mask|>", *TOKENS[MASK + 1 :]]})
    assert spelled.generate(PROMPTS[0], **SAMPLED).tokens == model.generate(PROMPTS[0], **SAMPLED).tokens
    with pytest.raises(ModelFileError, match=MASK_KEY):
        load(**{MASK_KEY: None}).generate([1])
    with pytest.raises(ArgumentError, match=MASK_KEY):
        pyllm.load(path, overrides={MASK_KEY: 999})
