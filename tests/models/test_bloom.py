import numpy as np
import pytest
from safetensors.numpy import load_file

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support import checkpoints
from tests.support.checkpoints import IDS, SIZES, edit_folder, edited_gguf, error, save_random, torch_logits
from tests.support.forward import random_ids

KEYS = {"context_length": 64, "embedding_length": 64, "block_count": 3, "feed_forward_length": 256}
KEYS |= {"attention.head_count": 4, "attention.head_count_kv": 4, "attention.layer_norm_epsilon": 0.01}


def regrouped(tensors):
    """From each head's query, key and value to all queries, all keys and all values."""
    result = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    for name in [name for name in result if "query_key_value" in name]:
        parts = np.split(result[name], 12)
        result[name] = np.concatenate(parts[0::3] + parts[1::3] + parts[2::3])
    return result


@pytest.fixture(scope="module")
def tiny(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bloom")
    expected = save_random(transformers, folder, "bloom", **SIZES, layer_norm_epsilon=0.01)
    return folder, checkpoints.converted(folder, "bloom", KEYS, regrouped), expected


def test_both_formats_match_transformers(transformers, tiny, each_backend):
    folder, path, expected = tiny
    assert error(path, expected) < 2e-5
    checkpoints.check_chunks_rewinds_and_quantizing(path, expected)
    ids = random_ids(300, 96)  # More than one of attention's spans.
    assert error(folder, torch_logits(transformers, folder, ids), ids) < 2e-5


@pytest.mark.parametrize("heads", [1, 3, 7, 20])
def test_any_number_of_heads(transformers, tmp_path, heads):
    sizes = SIZES | {"num_attention_heads": heads, "hidden_size": 8 * heads, "num_hidden_layers": 1}
    expected = save_random(transformers, tmp_path, "bloom", **sizes)
    assert error(tmp_path, expected) < 2e-5


def test_given_embeddings_go_through_the_norm_too(tiny):
    folder, _, expected = tiny
    table = load_file(folder / "model.safetensors")["transformer.word_embeddings.weight"]
    assert error(folder, expected, table[IDS]) < 2e-5


def test_the_published_layout(tiny, tmp_path):
    folder, _, expected = tiny
    settings = {"hidden_size": None, "n_embed": 64, "n_head": None, "num_attention_heads": 4}
    edit_folder(
        checkpoints.copy_folder(folder, tmp_path),
        settings | {"architectures": ["BloomModel"], "tie_word_embeddings": None},
        lambda tensors: {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()},
    )
    assert error(tmp_path, expected) < 2e-5
    with pytest.raises(UnsupportedError, match="apply_residual_connection_post_layernorm"):
        pyllm.load(edit_folder(tmp_path, {"apply_residual_connection_post_layernorm": True}))


@pytest.mark.parametrize("heads", [0, 12, 2**30])
def test_impossible_head_counts(tiny, tmp_path, heads):
    with pytest.raises(ModelFileError, match=r"attention\.head_count"):
        pyllm.load(edited_gguf(tiny[1], tmp_path / "model.gguf", {"attention.head_count": heads}))
