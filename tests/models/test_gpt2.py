import numpy as np
import pytest
from safetensors.numpy import load_file

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, ModelFileError, UnsupportedError
from tests.support import checkpoints
from tests.support.checkpoints import IDS, SIZES, edit_folder, edited_gguf, error, save_random, torch_logits
from tests.support.forward import relative_error

SETTINGS = SIZES | {"n_positions": 48, "layer_norm_epsilon": 0.01}
KEYS = {"context_length": 48, "embedding_length": 64, "block_count": 3, "feed_forward_length": 256}
KEYS |= {"attention.head_count": 4, "attention.layer_norm_epsilon": 0.01}


def as_gguf(folder):
    return checkpoints.converted(
        folder,
        "gpt2",
        KEYS,
        lambda tensors: {name: each.T if ".c_" in name else each for name, each in tensors.items()},
    )


@pytest.fixture(scope="module")
def tiny(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    expected = save_random(transformers, folder, "gpt2", **SETTINGS, n_inner=96)
    return folder, as_gguf(folder), expected


def test_both_formats_match_transformers(tiny, each_backend):
    folder, path, expected = tiny
    assert error(folder, expected) < 2e-5
    assert error(path, expected) < 2e-5
    checkpoints.check_chunks_rewinds_and_quantizing(path, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        {"activation_function": "relu", "scale_attn_weights": False, "tie_word_embeddings": False},
    ],
)
def test_variants_match_transformers(transformers, tmp_path, settings):
    expected = save_random(transformers, tmp_path, "gpt2", **SETTINGS, **settings)
    assert error(tmp_path, expected) < 2e-5


def test_given_embeddings_get_positions_too(tiny):
    folder, _, expected = tiny
    assert error(folder, expected, load_file(folder / "model.safetensors")["transformer.wte.weight"][IDS]) < 2e-5


def test_there_are_no_positions_beyond_the_table(tiny, tmp_path):
    _, path, _ = tiny
    with pytest.raises(ArgumentError, match=r"n_ctx=49 .* 48 positions"):
        pyllm.load(path, n_ctx=49)
    model = pyllm.load(path)
    with pytest.raises(ArgumentError, match=r"n_ctx=49 .* 48 positions"):
        model.context(n_ctx=49)
    with pytest.raises(ContextFullError):
        model.context().decode([1] * 49)
    with pytest.raises(ModelFileError, match=r"context_length.*position_embd"):
        pyllm.load(edited_gguf(path, tmp_path / "model.gguf", {"context_length": 49}))


@pytest.mark.parametrize(("key", "value"), [("activation_function", "tanh"), ("add_cross_attention", True)])
def test_other_networks_are_refused(tiny, tmp_path, key, value):
    with pytest.raises(UnsupportedError, match=key):
        pyllm.load(edit_folder(checkpoints.copy_folder(tiny[0], tmp_path), {key: value}))


def test_the_real_model(transformers, hub_model):
    folder = hub_model("openai-community/gpt2")
    text = "The capital of France is Paris, and the capital of Japan is Tokyo.\n\ndef add(a, b):  # 加法"
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    expected = torch_logits(transformers, folder, ids)
    with pyllm.load(folder, kv_type="f32") as model:
        assert model.tokenizer.encode(text) == ids
        logits = model.context().decode(ids, logits="all")
    assert relative_error(logits, expected) < 2e-5
    np.testing.assert_array_equal(logits.argmax(axis=1), expected.argmax(axis=1))
