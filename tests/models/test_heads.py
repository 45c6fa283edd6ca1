"""Causal families as embedding and scoring models."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import UnsupportedError
from tests.support.checkpoints import IDS, ROTARY, edit_folder
from tests.support.encoders import normal, write_modules
from tests.support.forward import relative_error
from tests.support.models import write_gguf
from tests.support.vocabulary import END_OF_TEXT, VOCAB_SIZE, write_bpe_files


def saved(transformers, folder, kind, model_type, **settings):
    import torch

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **ROTARY | settings)
    model = getattr(transformers, kind).from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return lambda ids: model(torch.tensor([ids]))


@pytest.mark.parametrize("has_modules", [False, True])
def test_a_base_model_under_the_name_of_its_language_model_embeds(transformers, tmp_path, has_modules):
    expected = saved(transformers, tmp_path, "AutoModel", "qwen3")(IDS).last_hidden_state[0, -1].numpy()
    edit_folder(tmp_path, {"architectures": ["Qwen3ForCausalLM"]})
    if has_modules:
        write_modules(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True}))
    model = pyllm.load(tmp_path, kv_type="f32")
    assert relative_error(model.embed(IDS, False), expected) < 2e-5
    with pytest.raises(UnsupportedError, match="call embed"):
        model.generate(IDS)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"num_labels": 1}),
        ("llama", {"num_labels": 1, "is_causal": False}),
        ("gemma2", {}),
        ("gpt2", {"num_labels": 1}),
        ("bloom", {}),
    ],
)
def test_a_sequence_classifier_reranks(transformers, tmp_path, model_type, settings):
    settings = settings | {"vocab_size": VOCAB_SIZE, "pad_token_id": END_OF_TEXT}
    original = saved(transformers, tmp_path, "AutoModelForSequenceClassification", model_type, **settings)
    model, documents = pyllm.load(write_bpe_files(tmp_path), kv_type="f32"), ["in the world", "or not"]
    encode = model.tokenizer.encode
    logits = [original(encode("Hello") + encode(document)).logits[0] for document in documents]
    expected = [float(row[0] if len(row) == 1 else row.softmax(0)[1]) for row in logits]
    np.testing.assert_allclose(model.rerank("Hello", documents), expected, atol=2e-5)
    with pytest.raises(UnsupportedError, match="rerank"):
        model.generate("Hello")


def test_a_head_for_tokens_scores_no_text(transformers, tmp_path):
    saved(transformers, tmp_path, "AutoModelForTokenClassification", "qwen3")
    with pytest.raises(UnsupportedError, match="no scoring head"):
        pyllm.load(tmp_path).rerank("a", ["b"])


@pytest.mark.parametrize("changes", [{"keys": {"pooling_type": 3}}, {"tensors": {"cls.output.weight": normal(2, 64)}}])
def test_a_model_that_pools_or_scores_does_not_generate(tmp_path, changes):
    model = pyllm.load(write_gguf(tmp_path / "model.gguf", tied=True, **changes))
    with pytest.raises(UnsupportedError, match="cannot generate: call embed, or rerank"):
        model.generate("a")
    with pytest.raises(UnsupportedError, match="cannot chat: call embed, or rerank"):
        model.chat([{"role": "user", "content": "a"}])
    assert model.context().decode([1]).shape == (1, VOCAB_SIZE)


def test_a_pooling_of_none_leaves_a_language_model(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", keys={"pooling_type": 3})
    model = pyllm.load(path, overrides={"llama.pooling_type": 0})
    assert len(model.generate("a", max_tokens=2, ignore_eos=True).tokens) == 2
