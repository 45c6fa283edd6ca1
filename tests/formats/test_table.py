import numpy as np
import pytest

from pyllm import formats
from pyllm.errors import Error, ModelFileError
from pyllm.formats import DECODER, F32, HuggingFaceTable, open_folder

TABLE = DECODER.extend("test", {"llama": {}})
VECTOR = np.ones(16, np.float32)
SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def keys_of(folder, table):
    metadata = open_folder(folder, table).metadata.scoped("test.")
    return {key: np.asarray(value).tolist() for key, value in metadata.items()}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    ("outer", "inner"), [("gemma3", "gemma3_text"), ("mistral3", "mistral"), ("qwen3_5", "qwen3_5_text")]
)
def test_a_multimodal_checkpoint_gives_its_text_model(transformers, tmp_path, outer, inner, original_format):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "image_size": 32, "patch_size": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(outer, text_config=SIZES | {"model_type": inner}, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    checkpoint = open_folder(tmp_path, DECODER.extend("test", {outer: {}}, groups={"rope": None}))
    assert checkpoint.metadata["test.embedding_length"] == 16
    text = model.model.language_model
    assert np.array_equal(checkpoint.tensors["token_embd.weight"].to_float32(), text.embed_tokens.weight.detach())
    assert ("output.weight" in checkpoint.tensors) != config.tie_word_embeddings
    assert len(checkpoint.tensors.keys() - {"output.weight"}) == len(text.state_dict())


def test_a_text_model_has_its_own_defaults(write_folder):
    types = {"outer": {"vocab_size": 1, "tie_word_embeddings": True}, "inner": {"vocab_size": 2}}
    table = DECODER.extend("test", types)

    def opened(text_type, tied=None):
        text = {"model_type": text_type}
        return keys_of(write_folder(model_type="outer", text_config=text, tie_word_embeddings=tied), table)

    assert (opened("inner")["vocab_size"], opened("unlisted")["vocab_size"]) == (2, 1)
    assert opened("inner")["embedding_length"] == 4096
    with pytest.raises(ModelFileError, match="lm_head"):
        opened("inner", tied=False)


def test_known_tensors_are_dropped_whatever_their_type(write_folder):
    names = [
        "mtp.fc.weight",
        "model.embeddings.position_ids",
        "model.layers.0.attn.bias",
        "model.layers.2.eh_proj.bias",
    ]
    tensors = dict.fromkeys(names, np.ones(4, bool)) | {
        f"model.layers.{n}.input_layernorm.weight": VECTOR for n in (1, 3)
    }
    folder = write_folder(tensors, num_hidden_layers=2, num_nextn_predict_layers=1)
    table = TABLE.extend("test", {"llama": {}}, ignored=["*.position_ids"], blocks={"attn.bias": None})
    assert set(open_folder(folder, table).tensors) == {
        f"{name}.weight" for name in ("token_embd", "blk.1.attn_norm", "blk.3.attn_norm")
    }


def test_old_names_of_norms_and_stacks_of_biases(write_folder):
    tensors = {"bert.norm.gamma": VECTOR, "norm.beta": VECTOR, "experts_bias": np.ones((2, 4), np.float16)}
    targets = {"embed_tokens": None, "norm": "output_norm", "experts_bias": "experts.bias"}
    table = HuggingFaceTable(architecture="test", model_types={"llama": {}}, root=["bert.", "model."], tensors=targets)
    types = {name: tensor.type for name, tensor in open_folder(write_folder(tensors), table).tensors.items()}
    assert types == {"output_norm.weight": F32, "output_norm.bias": F32, "experts.bias": F32}


def test_only_a_base_model_may_lack_its_untied_head(write_folder):
    for name in ("Qwen3Model", "Qwen3ForSequenceClassification"):
        assert keys_of(write_folder(architectures=[name], tie_word_embeddings=False), TABLE)["has_output"] is False
    assert "has_output" not in keys_of(write_folder(architectures=["Qwen3Model"]), TABLE)
    for name in ("Qwen3ForCausalLM", "GPT2LMHeadModel"):
        with pytest.raises(ModelFileError, match="lm_head"):
            open_folder(write_folder(architectures=[name], tie_word_embeddings=False), TABLE)


def test_an_embedding_model_may_keep_the_class_of_its_language_model(write_folder):
    settings = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False}
    assert keys_of(write_folder({"layers.0.input_layernorm.weight": VECTOR}, **settings), TABLE)["has_output"] is False
    folder = write_folder({"model.layers.0.input_layernorm.weight": VECTOR}, **settings)
    with pytest.raises(ModelFileError, match="lm_head"):
        open_folder(folder, TABLE)
    (folder / "modules.json").write_text("[]")
    assert keys_of(folder, TABLE)["has_output"] is False


def test_extending_can_remove(write_folder):
    removals = {"groups": {"rope": None}, "keys": {"vocab_size": None}, "requires": {"hidden_act": None}}
    keys = keys_of(write_folder(hidden_act="gelu"), TABLE.extend("test", {"llama": {}}, **removals))
    assert keys_of(write_folder(), TABLE).keys() - keys.keys() == {
        "rope.freq_base",
        "rope.dimension_count",
        "vocab_size",
    }


@pytest.mark.parametrize(
    ("setting", "config", "expected"),
    [
        (formats.flag("a", "b"), {"b": False}, False),
        (formats.array("a"), {"a": [1, 2]}, [1, 2]),
        (formats.constant(3), {}, 3),
        (formats.choice("a", {"softmax": 1, "sigmoid": 2}), {"a": "sigmoid"}, 2),
        (formats.when("a", formats.constant(3)), {"a": False}, None),
        (formats.layers_of("linear_attention"), {"layer_types": ["linear_attention", "full_attention"]}, [True, False]),
        (formats.sliding_layers, {"sliding_window": 4, "sliding_window_pattern": 6}, 6),
        (formats.of_full_layers("a", "b"), {"a": 1}, 1),
        (formats.of_full_layers("a", "b"), {"a": 1, "b": 2}, 2),
        (formats.of_full_layers("a", "b"), {"a": 1, "b": 2, "per_layer_config": {}}, 1),
        (formats.of_full_layers("a", "b"), {"a": 1, "b": 2, "per_layer_config": {"05": {"a": 3}}}, 3),
    ],
)
def test_settings(write_folder, setting, config, expected):
    table = TABLE.extend("test", {"llama": {}}, keys={"key": setting})
    assert keys_of(write_folder(**config), table).get("key") == expected


@pytest.mark.parametrize(
    ("setting", "config", "cause"),
    [
        (formats.choice("a", {"softmax": 1}), {"a": "tanh"}, "'a' to 'tanh'"),
        (formats.layers_of("linear_attention"), {"layer_types": ["chunked_attention"]}, "'layer_types'"),
        (formats.of_full_layers("a", "b"), {"per_layer_config": {"0": {"a": 1}, "1": {"a": 2}}}, "values of 'a'"),
    ],
)
def test_refused_settings(write_folder, setting, config, cause):
    with pytest.raises(Error, match=cause):
        open_folder(write_folder(**config), TABLE.extend("test", {"llama": {}}, keys={"key": setting}))


@pytest.mark.parametrize("is_on", [True, False])
def test_switched_windows_agree_with_transformers(transformers, write_folder, is_on):
    config = {"use_sliding_window": is_on, "sliding_window": 8, "max_window_layers": 1, "num_hidden_layers": 3}
    table = TABLE.extend("test", {"llama": {}}, groups={"windows": formats.switched_windows})
    keys, expected = keys_of(write_folder(**config), table), transformers.Qwen2Config(**config)
    assert keys.get("attention.sliding_window") == expected.sliding_window
    slides = keys.get("attention.sliding_window_pattern", [False] * 3)
    assert slides == [kind == "sliding_attention" for kind in expected.layer_types]
