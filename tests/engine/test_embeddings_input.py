"""Embeddings in place of token ids."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, UnsupportedError
from tests.support.adapters import matrices
from tests.support.forward import random_ids, relative_error

IDS = random_ids(20)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def table(path):
    return matrices(path)["token_embd"]


@pytest.mark.parametrize("batch_size", [1, 7, 512])
@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_a_tokens_own_embedding_gives_its_bits(write, architecture, batch_size):
    path = write(architecture)
    model, rows = pyllm.load(path, threads=1, batch_size=batch_size), matrices(path)["token_embd"][IDS]
    expected = model.context().decode(IDS, logits="all")
    with model.context() as context:
        parts = [context.decode(part, logits="all") for part in (rows[:9], IDS[9:12], rows[12:])]
    np.testing.assert_array_equal(np.concatenate(parts), expected)
    completion = model.generate(rows, **GREEDY)
    assert completion.tokens == model.generate(IDS, **GREEDY).tokens
    assert completion.usage.prompt_tokens == len(IDS)


def test_granite_scales_them_as_transformers_does(transformers, tmp_path):
    import torch

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.GraniteConfig(
        **sizes, num_attention_heads=4, initializer_range=0.15, embedding_multiplier=6.0
    )
    theirs = transformers.GraniteForCausalLM(config).requires_grad_(False)
    theirs.save_pretrained(tmp_path)
    rows = torch.randn(1, 12, 64) * 0.1
    ours = pyllm.load(tmp_path, threads=1).context(kv_type="f32").decode(rows[0].numpy(), logits="all")
    assert relative_error(ours, theirs(inputs_embeds=rows).logits[0].numpy()) < 2e-5


@pytest.mark.parametrize("count", [1, 5])
def test_a_batch_can_mix_both_kinds(model, table, count):
    prompts = {0: IDS, 1: IDS[3 : 3 + count], 2: IDS[::-1]}
    expected = model.context().decode_batch(prompts, "all")
    mixed = prompts | {1: table[prompts[1]]}
    for seq, rows in model.context().decode_batch(mixed, "all").items():
        np.testing.assert_array_equal(rows, expected[seq])
    tokens = [[each.tokens for each in model.generate(list(batch.values()), **GREEDY)] for batch in (prompts, mixed)]
    assert tokens[0] == tokens[1]


def test_no_prefix_is_shared_with_them(model, table):
    zeros = [0] * len(IDS)  # What embeddings count as.
    prompts = [zeros, table[IDS], zeros, table[IDS], table[IDS[::-1]], IDS[::-1]]
    results = [model.generate(prompt, **GREEDY) for prompt in prompts]
    assert [result.usage.cached_tokens for result in results] == [0, 0, len(IDS) - 1, 0, 0, 0]
    assert [result.tokens for result in results[2:5]] == [results[0].tokens, results[1].tokens, results[5].tokens]


def test_a_request_that_has_to_wait_reads_them_again(path, table):
    prompts = [random_ids(60, seed=seed) for seed in range(2)]
    with pyllm.load(path, threads=1) as model, model.context() as context:
        expected = [result.tokens for result in model.generate(prompts, **GREEDY)]
        context.decode([1])
        page = context.used_bytes
    small = pyllm.load(path, threads=1, cache_bytes=2 * page, batch_size=16)
    assert [result.tokens for result in small.generate([table[ids] for ids in prompts], **GREEDY)] == expected


def test_any_float_array_serves_and_is_copied(model, table):
    rows = table[IDS].astype(np.float16)
    expected = model.generate(rows.astype(np.float32), **GREEDY).tokens
    for same in (rows, rows.astype(">f8"), np.asfortranarray(rows), np.repeat(rows, 2, axis=0)[::2]):
        assert model.generate(same, **GREEDY).tokens == expected
    assert [result.tokens for result in model.generate(np.stack([rows, rows]), **GREEDY)] == [expected] * 2
    stream = model.generate(rows, stream=True, **GREEDY)
    rows[:] = 0
    assert [token for chunk in stream for token in chunk.tokens] == expected


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (np.zeros((3, 63)), r"\[tokens, 64\].*\[3, 63\]"),
        (np.zeros((0, 64)), "at least one token"),
        (np.zeros(64), r"\[tokens, 64\].*\[64\]"),
        (np.zeros((1, 1, 3, 64)), r"\[tokens, 64\].*\[1, 1, 3, 64\]"),
        (np.array([[0.0] * 64, [np.nan] * 64]), "index 1 holds a NaN"),
        (np.full((1, 64), 1e300), "index 0 holds a NaN or an infinity"),
        (np.zeros((3, 64), complex), "integers"),
    ],
)
def test_bad_arrays_are_refused(model, rows, cause):
    with model.context() as context:
        for call in (context.decode, model.generate):
            with pytest.raises(ArgumentError, match=cause):
                call(rows)
        assert context.length() == 0


def test_they_count_towards_n_ctx(model, table):
    with pytest.raises(ContextFullError, match="n_ctx=19"):
        model.context(n_ctx=19).decode(table[IDS])


def test_a_rewind_cannot_compute_them_again(write):
    path = write(keys={"attention.sliding_window": 8})
    model, ids = pyllm.load(path, threads=1, batch_size=32), random_ids(400)
    with model.context() as context:
        context.decode(ids[:10])
        context.decode(matrices(path)["token_embd"][ids[10:]])
        with pytest.raises(UnsupportedError, match="token 10 was an embedding"):
            context.rewind(0, 20)
        context.rewind(0, 10)
        np.testing.assert_array_equal(context.decode(ids[10:11]), model.context().decode(ids[:11]))
