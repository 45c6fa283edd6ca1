"""BERT and its relatives against llama.cpp's fixtures, transformers, and published models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.encoders import WIDTH, WORDS, normal, write_bert
from tests.support.forward import relative_error

IDS = [2, *range(5, 45), 3]
QUERY, DOCUMENTS = "how many people live in berlin", ["berlin has four million people", "museums", "a b c " * 12]
SENTENCES = ["The cat sat on the mat.", "Ünïcode, 日本語 and emoji 🙂!", "", "A text that goes on and on. " * 50]


def save_random(transformers, folder, model_type, task="", **settings):
    """Save a tiny model with a WordPiece vocabulary, and return it."""
    import torch

    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 66, "layer_norm_eps": 0.02}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    model = getattr(transformers, f"AutoModel{task}").from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(float(name.endswith("LayerNorm.weight")), 0.3)
    model.save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return model


def hidden_states(model, ids):
    import torch

    return model.base_model(torch.tensor([list(ids)])).last_hidden_state[0].detach().numpy()


def our_states(source, ids):
    return pyllm.load(source, threads=1, kv_type="f32").embed([ids], normalize=False, pooling="none")[0]


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["bert", "gemma-embedding"])
def test_fixtures_match_llama_cpp(test_data, name, suffix):
    expected, path = np.load(test_data / "fixtures" / f"{name}.npz"), test_data / "fixtures" / f"{name}.{suffix}"
    embedding = pyllm.load(path, threads=1).embed([expected["tokens"]], normalize=False)[0]
    assert relative_error(embedding, expected["embedding"].ravel()) < 5e-3
    assert relative_error(our_states(path, expected["tokens"]), expected["token_embeddings"]) < 5e-3


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
def test_the_fixture_matches_transformers(test_data, transformers, suffix):
    expected = hidden_states(transformers.AutoModel.from_pretrained(test_data / "fixtures" / "bert.hf"), IDS)
    assert relative_error(our_states(test_data / "fixtures" / f"bert.{suffix}", IDS), expected) < 2e-5


@pytest.mark.parametrize(
    ("model_type", "task", "settings"),
    [
        ("bert", "ForPreTraining", {}),
        ("bert", "ForTokenClassification", {}),
        ("bert", "ForMultipleChoice", {}),
        ("bert", "", {"is_decoder": True}),
        ("roberta", "ForMaskedLM", {"type_vocab_size": 1}),
        ("xlm-roberta", "", {"type_vocab_size": 1}),
        ("camembert", "ForQuestionAnswering", {"pad_token_id": 4}),
    ],
)
def test_checkpoints_for_other_tasks_embed_and_do_not_score(transformers, tmp_path, model_type, task, settings):
    expected = hidden_states(save_random(transformers, tmp_path, model_type, task, **settings), IDS)
    assert relative_error(our_states(tmp_path, IDS), expected) < 2e-5
    with pytest.raises(UnsupportedError, match="no scoring head"):
        pyllm.load(tmp_path, threads=1).rerank(QUERY, DOCUMENTS)


def test_early_names(transformers, tmp_path):
    expected = hidden_states(save_random(transformers, tmp_path, "bert", "ForMaskedLM"), IDS)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values.copy()
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": np.arange(66)[None]}, tmp_path / "model.safetensors")
    assert relative_error(our_states(tmp_path, IDS), expected) < 2e-5


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize(("model_type", "segments"), [("bert", 2), ("xlm-roberta", 1)])
def test_classifiers_score_as_in_transformers(transformers, tmp_path, model_type, segments, labels):
    settings = {"num_labels": labels, "type_vocab_size": segments}
    model = save_random(transformers, tmp_path, model_type, "ForSequenceClassification", **settings)
    if model_type != "bert":  # Older checkpoints have a pooler beside the classifier.
        tensors = {name: values.copy() for name, values in load_file(tmp_path / "model.safetensors").items()}
        save_file(tensors | {"roberta.pooler.dense.weight": normal(32, 32)}, tmp_path / "model.safetensors")
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    options = {"return_tensors": "pt", "return_token_type_ids": segments > 1, "truncation": True, "max_length": 64}
    logits = [model(**tokenizer(QUERY, document, **options)).logits[0] for document in DOCUMENTS]
    expected = [float(row[0] if labels == 1 else row.softmax(0)[1]) for row in logits]
    ours = pyllm.load(tmp_path, threads=1, n_ctx=64).rerank(QUERY, DOCUMENTS, truncate=True)
    assert ours == pytest.approx(expected, abs=1e-5)


def test_settings_that_change_the_result_are_refused(transformers, tmp_path):
    save_random(transformers, tmp_path, "bert")
    config = json.loads((tmp_path / "config.json").read_text())
    for key, value in {"hidden_act": "relu", "position_embedding_type": "relative_key"}.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(UnsupportedError, match=key):
            pyllm.load(tmp_path)


def test_token_types_may_be_one_row_a_vector_or_absent(tmp_path):
    def states(name, rows):
        return our_states(write_bert(tmp_path / name, tensors={"token_types.weight": rows}), IDS)

    rows = normal(2, WIDTH)
    assert np.array_equal(states("row", rows[:1]), states("two", rows))
    assert np.array_equal(states("vector", rows[0]), states("two", rows))
    assert np.array_equal(states("absent", None), states("zeros", 0 * rows))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("attention.head_count", 5, "head_count"),
        ("feed_forward_length", 0, "feed_forward_length"),
        ("attention.layer_norm_epsilon", None, "layer_norm_epsilon"),
        ("pooling_type", 9, "pooling_type"),
        ("context_length", 512, "position_embd"),
    ],
)
def test_inconsistent_metadata_is_refused(tmp_path, key, value, cause):
    with pytest.raises(ModelFileError, match=cause):
        pyllm.load(write_bert(tmp_path / "model.gguf", keys={key: value}))


def test_all_minilm_agrees_with_transformers(transformers, hub_model):
    folder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    model, tokenizer = (kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
    texts = tokenizer(SENTENCES, truncation=True, max_length=256).input_ids
    means = np.array([hidden_states(model, ids).mean(axis=0) for ids in texts])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert relative_error(pyllm.load(folder, threads=1).embed(SENTENCES, truncate=True), expected) < 2e-5
    rounded = pyllm.load(folder, "q8_0", threads=1).embed(SENTENCES, truncate=True)
    assert (rounded * expected).sum(axis=1).min() > 0.999


def test_ms_marco_agrees_with_transformers(transformers, hub_model):
    folder = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    pairs = transformers.AutoTokenizer.from_pretrained(folder)(
        [QUERY] * 3, DOCUMENTS, padding=True, return_tensors="pt"
    )
    expected = model(**pairs).logits.numpy().ravel()
    assert relative_error(pyllm.load(folder, threads=1).rerank(QUERY, DOCUMENTS), expected) < 2e-5
