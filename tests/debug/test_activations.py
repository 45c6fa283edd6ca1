"""What callbacks see, under which names, and what they can change."""

import asyncio
import re
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyllm
from pyllm.engine.observer import EVERY_OP
from pyllm.errors import ArgumentError, StateError
from tests.support.checkpoints import torch_model
from tests.support.forward import random_ids
from tests.support.memories import CAUSAL, VOCABULARY, assert_same_logits, load_fixture
from tests.support.models import write_gguf

IDS = random_ids(90, VOCABULARY)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.mark.parametrize("name", [*CAUSAL, "bert", "gemma-embedding", "llada-moe", "t5"])
def test_every_family_has_the_usual_names(test_data, name):
    model, stack = load_fixture(test_data, name), "enc." * (name == "t5")
    tensors, states = model.trace(IDS[:9]), model.hidden_states(IDS[:9])
    assert len(states) == model._config.layers + 1
    assert_array_equal(states[0], tensors[f"{stack}blk.0.in"])
    for layer, state in enumerate(states[1:]):
        block = f"{stack}blk.{layer}"
        assert_array_equal(state, tensors[f"{block}.out"])
        assert tensors[f"{block}.attn_out"].shape == state.shape == (9, model._config.width)
        assert name.startswith("mamba") or tensors[f"{block}.ffn_out"].shape == state.shape
        assert (f"{block}.attn_heads" in tensors) == (f"{block}.attn_queries" in tensors)
        assert (f"{block}.ffn_gate_inp" in tensors) == (f"{block}.ffn_choices" in tensors)
    assert name.startswith(("mamba", "rwkv")) or any(each.endswith("attn_heads") for each in tensors)


@pytest.mark.parametrize("name", CAUSAL)
def test_observing_every_op_changes_no_bit(test_data, name):
    model, seen = load_fixture(test_data, name), set()
    weights = [] if name.startswith(("mamba", "rwkv")) else ["*weights"]

    def put_back(activation):
        assert set(activation.inputs) <= seen | set(model._network.weights.claims) | {"constant", "input", "positions"}
        seen.add(activation.name)
        return None if activation.name.endswith("weights") else activation.values

    context = model.context(batch_size=16, on_eval=put_back, eval_names=[*EVERY_OP, *weights])
    assert_same_logits(context.decode(IDS[:20], logits="all"), model.context().decode(IDS[:20], logits="all"))


def test_a_star_leaves_out_unnamed_ops_and_attention_weights(model):
    assert not [name for name in model.trace("Hello") if "/" in name or name.endswith("weights")]
    tensors = model.trace("Hello", ["blk.0.ffn_down/*", "blk.0.ffn_gate", "blk.0.ffn_up"])
    gate = tensors["blk.0.ffn_gate"]
    assert_allclose(tensors["blk.0.ffn_down/silu"], gate / (1 + np.exp(-gate)), atol=1e-6)
    assert_array_equal(tensors["blk.0.ffn_down/multiply"], tensors["blk.0.ffn_down/silu"] * tensors["blk.0.ffn_up"])


def test_an_activation_says_where_it_came_from_and_is_safe_to_keep(model):
    seen = []
    context = model.context(on_eval=seen.append, eval_names="blk.0.attn_out")
    context.decode(IDS[:3], seq=2**62)
    first = seen[0].values.copy()
    context.decode(IDS[3:6], seq=2**62)
    context.close()
    assert_array_equal(seen[0].values, first)
    assert (seen[0].sequences.tolist(), seen[0].positions.tolist()) == ([2**62] * 3, [0, 1, 2])
    assert (seen[0].op, seen[0].device) == ("matmul", "cpu")
    assert seen[0].inputs == ("blk.0.attn_output.weight", "blk.0.attn_heads")


def test_router_choices_can_be_read_and_changed(tmp_path):
    model = pyllm.load(write_gguf(tmp_path / "model.gguf", experts=4), threads=1, batch_size=32)
    tensors = model.trace(IDS, "blk.0.ffn_*")
    logits, choices = tensors["blk.0.ffn_gate_inp"], tensors["blk.0.ffn_choices"]
    assert_array_equal(choices, np.argsort(-logits)[:, :2])
    shares = np.exp(np.take_along_axis(logits, choices, 1))
    assert (choices.dtype, tensors["blk.0.ffn_shares"].shape) == (np.int32, (90, 2))
    assert_allclose(tensors["blk.0.ffn_shares"], shares / shares.sum(1, keepdims=True), atol=1e-6)

    def run(change, names):
        return model.context(on_eval=lambda seen: change(seen.values), eval_names=names).decode(IDS)

    both = run(lambda values: values[:, ::-1], ["*_choices", "*_shares"])
    assert_allclose(both, model.context().decode(IDS), atol=1e-3)
    assert np.abs(run(lambda values: values[:, ::-1], "*_choices") - both).max() > 0.01
    with pytest.raises(ArgumentError, match="int32 can hold"):
        run(lambda values: values + np.int64(2**32), "*_choices")
    with pytest.raises(ArgumentError, match="index is outside"):
        run(lambda values: values + 4, "*_choices")
    with pytest.raises(ArgumentError, match="int32 can hold"):
        run(lambda values: values + 0.5, "*_choices")


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3", "gpt-oss", "deepseek2-v3", "bert", "t5"])
def test_attention_weights_match_transformers(test_data, transformers, name):
    import torch

    folder = test_data / "fixtures" / f"{name}.hf"
    theirs = torch_model(transformers, folder, "AutoModel")
    start = {"decoder_input_ids": torch.tensor([[0]])} if name == "t5" else {}
    ids = IDS[:64] if name == "bert" else IDS  # That is all of its positions.
    result = theirs(torch.tensor([ids]), output_attentions=True, **start)
    expected = result.attentions if not start else result.encoder_attentions + result.cross_attentions
    names = "*.attn_weights" if not start else ["enc.*.attn_weights", "dec.*.cross_attn_weights"]
    ours = pyllm.load(folder, threads=1, kv_type="f32", batch_size=37).trace(ids, names)
    assert len(ours) == len(expected)
    for found, weights in zip(ours.values(), expected, strict=True):
        assert_allclose(found, weights[0].transpose(0, 1).numpy(), atol=1e-4)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_attention_weights_of_several_sequences_and_forks(path, kv_type):
    model, seen = pyllm.load(path, threads=1, kv_type=kv_type), []
    tensors = model.trace(IDS, ["blk.1.attn_weights", "blk.1.attn_v", "blk.1.attn_heads"])
    whole, values = tensors["blk.1.attn_weights"], tensors["blk.1.attn_v"].reshape(90, 2, 16).repeat(2, axis=1)
    assert_allclose(np.einsum("qhk,khd->qhd", whole, values), tensors["blk.1.attn_heads"], atol=0.02)
    context = model.context(on_eval=seen.append, eval_names="blk.1.attn_weights")
    context.decode(IDS[:70])
    context.fork(0, 1)
    context.decode_batch({1: IDS[70:72], 2: IDS[:3]})
    assert_array_equal(seen[-1].values, whole[[70, 71, 0, 1, 2], :, :72])
    with pytest.raises(ArgumentError, match="only to be seen"):
        model.context(on_eval=lambda seen: seen.values, eval_names="*weights").decode([1])


def test_hidden_states_of_a_real_model_match_transformers_at_every_layer(transformers, hub_model):
    import torch

    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = pyllm.load(folder, kv_type="f32")
    ids = model.tokenizer.encode("In 1905, Albert Einstein published four papers that changed physics for good.")
    expected = torch_model(transformers, folder)(torch.tensor([ids]), output_hidden_states=True).hidden_states
    states = model.hidden_states(ids)
    states[-1] = model.trace(ids, "output_norm")["output_norm"]  # As transformers has the last.
    assert len(states) == len(expected) == 31
    for ours, theirs in zip(states, expected, strict=True):
        assert (np.linalg.norm(ours - theirs[0].numpy(), axis=1) < 1e-4 * np.linalg.norm(ours, axis=1)).all()


def test_generate_shows_every_token_of_each_request(model):
    seen, prompts = [], [IDS[:40], IDS[:40], IDS[:5]]
    plain = model.generate(prompts, **GREEDY)
    results = model.generate(prompts, on_eval=seen.append, eval_names="blk.0.out", **GREEDY)
    assert [each.tokens for each in results] == [each.tokens for each in plain]
    for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        rows = np.concatenate([each.values[each.sequences == index] for each in seen])
        assert_array_equal(rows, model.hidden_states(prompt + result.tokens[:-1])[1])


def test_what_a_callback_changed_is_offered_to_nobody(path):
    model, silence = pyllm.load(path, threads=1), {"on_eval": lambda seen: seen.values * 0, "eval_names": "*.attn_out"}
    changed = asyncio.run(model.agenerate(IDS, **silence, **GREEDY))
    assert changed.tokens[0] == model.context(**silence).decode(IDS).argmax()
    plain = model.generate(IDS, **GREEDY)
    assert plain.usage.cached_tokens == 0 and plain.tokens != changed.tokens
    stream = model.generate(IDS, stream=True, **silence, **GREEDY)
    assert next(stream).tokens == changed.tokens[:1]
    model.close()
    with pytest.raises(StateError, match="closed"):
        list(stream)


@pytest.mark.parametrize("name", ["t5", "llada-moe", "mamba2"])
def test_a_callback_leaves_other_kinds_of_generation_as_they_are(test_data, name):
    model, seen = load_fixture(test_data, name), set()
    results = model.generate([IDS[:5], IDS[:9]], on_eval=lambda each: seen.update(each.sequences), **GREEDY)
    assert [each.tokens for each in results] == [model.generate(IDS[:end], **GREEDY).tokens for end in (5, 9)]
    assert seen == {0, 1}


def test_an_exception_reaches_the_caller_with_its_traceback(model):
    def mine(_):
        raise KeyError("mine")

    for call in (model.context(on_eval=mine).decode, lambda ids: model.generate(ids, on_eval=mine)):
        with pytest.raises(KeyError, match="mine") as caught:
            call([1, 2])
        assert traceback.extract_tb(caught.tb)[-1].name == "mine"


def test_a_callback_cannot_resize_what_it_was_given(model):
    def grow(seen):
        seen.values.shape = (seen.values.size,)
        return seen.values

    with pytest.raises(ArgumentError, match=re.escape("array of (2, 64)")):
        model.context(on_eval=grow, eval_names="blk.0.out").decode([1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_names": "logits"}, "no effect without on_eval"),
        ({"on_eval": print, "eval_names": []}, "pattern or a list"),
        ({"on_eval": print, "eval_names": "blk.0.attn_wieghts"}, "nearest are blk.0.attn_weights"),
        ({"on_eval": print, "eval_names": "blk.0.ffn_down/sliu"}, "nearest are blk.0.ffn_down/silu"),
        ({"on_eval": 140737488355328}, "on_eval"),
    ],
)
def test_bad_options(model, options, message):
    for call in (model.context, lambda **options: model.generate([1], **options)):
        with pytest.raises(ArgumentError, match=message):
            call(**options)


def test_a_callback_takes_no_draft(model):
    with pytest.raises(ArgumentError, match="draft"):
        model.generate([1], on_eval=print, draft="ngram")
