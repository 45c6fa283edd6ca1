"""Every family's converted file against its folder, and in llama.cpp."""

import functools
import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

import pyllm
from pyllm.errors import UnsupportedError
from tests.conversion.engines import PROMPT, llama_embedding, llama_outputs, outputs, run
from tests.support.checkpoints import ROTARY, SIZES, edit_folder, fixture_error, save_random
from tests.support.folders import NAMES, write_folder, write_letters
from tests.support.forward import relative_error
from tests.support.variants import edit_config

# llama.cpp looks GELU up in a 16-bit table.
WITH_GELU = ("gemma", "grok", "bert", "t5", "gpt2", "bloom")
EMBEDDERS = ("bert", "gemma-embedding", "t5encoder")


@pytest.fixture(scope="module")
def converted(test_data, tmp_path_factory):
    """A function from a name to its folder and its file."""

    @functools.cache
    def convert(name):
        folder = write_folder(name, test_data, tmp_path_factory.mktemp(name))
        return folder, pyllm.convert(folder, folder.with_suffix(".gguf")).paths[0]

    return convert


def llama_error(llama_tool, name, path, *options):
    if name in EMBEDDERS:
        return relative_error(llama_embedding(llama_tool, path, "--pooling", "mean"), outputs(path)[0])
    return relative_error(llama_outputs(llama_tool, path, *options), outputs(path)[-1])


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_the_bits_of_its_folder(converted, name):
    folder, path = converted(name)
    np.testing.assert_array_equal(outputs(path), outputs(folder))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "t5"])
def test_llama_cpp_computes_the_same(converted, llama_tool, name):
    assert llama_error(llama_tool, name, converted(name)[1]) < (5e-3 if name.startswith(WITH_GELU) else 1e-4)


def test_llama_cpp_decodes_t5_alike(test_data, tmp_path, llama_tool):
    folder = write_folder("t5", test_data, tmp_path / "model")
    write_letters(folder, json.loads((folder / "config.json").read_text())["vocab_size"])
    (path,) = pyllm.convert(folder, tmp_path / "model.gguf").paths
    model = pyllm.load(path, threads=1)
    ours = model.tokenizer.decode(model.generate(PROMPT, temperature=0, max_tokens=8).tokens, show_special=True)
    assert len(ours) >= 8 and PROMPT + ours in run(llama_tool("llama-simple"), "-m", path, "-n", 16, PROMPT)


@pytest.mark.parametrize("name", ["bert", "gpt2", "mamba", "mamba2", "rwkv6", "rwkv6qwen2", "qwen35moe", "gemma4-moe"])
def test_llama_cpp_runs_a_checkpoint_of_16_bits(test_data, tmp_path, llama_tool, name):
    """It has only F32 kernels for convolutions, blends and the like."""
    folder = write_folder(name, test_data, tmp_path / "model")
    edit_folder(folder, {}, lambda tensors: {key: data.astype(np.float16) for key, data in tensors.items()})
    written = pyllm.convert(folder, tmp_path / "model.gguf")
    assert next(each.type for each in written.tensors if each.name == "token_embd.weight") == "F16"
    assert llama_error(llama_tool, name, written.paths[0]) < 1e-2
    # Halving RWKV6's matrices rounds those of their values that are too small for F16.
    assert relative_error(outputs(written.paths[0]), outputs(folder)) <= (1e-4 if name == "rwkv6" else 0)


@pytest.mark.parametrize("name", ["grok2", "rwkv6", "rwkv6qwen2", "llada-moe", "bailingmoe2", "gemma-embedding", "t5"])
def test_files_hold_what_llama_cpp_s_converter_writes(converted, test_data, name):
    ours, theirs = (gguf.GGUFReader(path) for path in (converted(name)[1], test_data / f"fixtures/{name}.gguf"))
    prefix = theirs.fields["general.architecture"].contents() + "."
    unread = {"bailingmoe2.nextn_predict_layers", "t5.attention.layer_norm_epsilon"}
    for key, field in theirs.fields.items():
        if key.startswith((prefix, "general.architecture")) and key not in unread:
            assert (ours.fields[key].contents(), ours.fields[key].types) == (field.contents(), field.types), key
    ours, theirs = ({tensor.name: tensor.data.squeeze() for tensor in each.tensors} for each in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for key, data in theirs.items():
        np.testing.assert_array_equal(ours[key], data, key)


def test_a_folder_without_a_tokenizer_gives_a_file_for_ids(test_data, tmp_path):
    pyllm.convert(test_data / "fixtures/llama.hf", tmp_path / "model.gguf")
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.model"].contents() == "none"
    assert fixture_error(test_data, "llama", tmp_path / "model.gguf") < 2e-5


def test_llada2_converts_though_llama_cpp_lacks_it(test_data, tmp_path):
    folder = write_folder("bailingmoe2", test_data, tmp_path / "model")
    edit_config(folder, model_type="llada2_moe", architectures=["LLaDA2MoeModelLM"], block_length=8, mask_token_id=90)
    pyllm.convert(folder, tmp_path / "model.gguf")
    np.testing.assert_array_equal(outputs(tmp_path / "model.gguf"), outputs(folder))


def test_embedding_gemma_without_its_projections(converted, llama_tool, tmp_path):
    folder, whole = converted("gemma-embedding")
    written = pyllm.convert(folder, tmp_path / "bare.gguf", dense=False)
    assert not any("dense" in each.name for each in written.tensors)
    bare = outputs(written.paths[0])
    assert relative_error(llama_embedding(llama_tool, written.paths[0]), bare[0]) < 5e-3
    first, second = (
        safetensors.numpy.load_file(path)["linear.weight"] for path in sorted(folder.glob("*Dense/*.safetensors"))
    )
    assert relative_error(bare @ first.T @ second.T, outputs(whole)) < 2e-5


def test_projections_that_gguf_lacks_are_refused_or_left_out(test_data, tmp_path):
    folder = write_folder("gemma-embedding", test_data, tmp_path / "model")
    edit_config(min(folder.glob("*Dense")), activation_function="torch.nn.modules.activation.Tanh")
    with pytest.raises(UnsupportedError, match=r"'Dense'.*dense=False"):
        pyllm.convert(folder, tmp_path / "model.gguf")
    edit_config(folder, use_bidirectional_attention=False)
    with pytest.raises(UnsupportedError, match=r"no projections after pooling.*dense=False"):
        pyllm.convert(folder, tmp_path / "model.gguf")
    assert pyllm.convert(folder, tmp_path / "model.gguf", dense=False).paths[0].exists()


SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
UNHELD = [
    ("gemma2", {"query_pre_attn_scalar": 50}),
    ("gemma2", {"layer_types": [FULL, SLIDING, SLIDING]}),
    ("gemma2", {"attn_logit_softcapping": 0}),
    ("gemma3", {"query_pre_attn_scalar": 50}),
    ("gemma3", {"layer_types": [SLIDING, FULL, FULL, SLIDING, SLIDING, FULL]}),
    ("deepseek2-v3", {"rope_interleave": False}),
    ("deepseek2-v3", {"topk_method": "group_limited_greedy"}),
    ("deepseek2-v3", {"mscale": None, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None}),
    ("qwen2", {"partial_rotary_factor": 0.5}),
    ("qwen2", {"rope_scaling": YARN | {"rope_type": "llama3"}}),
    ("qwen3moe", {"norm_topk_prob": False}),
    ("qwen3moe", {"use_sliding_window": True, "sliding_window": 8}),
    ("qwen2moe-tied", {"norm_topk_prob": True}),
    ("gpt-oss", {"swiglu_limit": 5.0}),
    ("gpt-oss", {"swiglu_alpha": 1.0}),
    ("gpt-oss", {"layer_types": [FULL, SLIDING, FULL]}),
    ("gpt2", {"activation_function": "relu"}),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("t5", {"relative_attention_max_distance": 64}),
    ("t5", {"feed_forward_proj": "gated-silu", "dense_act_fn": "silu"}),
    ("mamba-falcon", {"mixer_rms_eps": 0.5}),
    ("mamba2", {"time_step_limit": [0.0, 0.5]}),
    ("smallthinker", {"rope_layout": [1] * 5}),
    ("smallthinker", {"sliding_window_layout": [1, 0, 0, 1, 1]}),
    ("grok1", {"attn_logit_softcapping": 0}),
]


@pytest.mark.parametrize(("name", "settings"), UNHELD, ids=[f"{name}-{next(iter(each))}" for name, each in UNHELD])
def test_a_setting_that_gguf_cannot_hold_is_named(test_data, tmp_path, name, settings):
    folder = write_folder(name, test_data, tmp_path / "model")
    edit_config(folder, **settings)
    outputs(folder)
    for write in (pyllm.convert, pyllm.quantize):
        with pytest.raises(UnsupportedError, match=f"GGUF cannot hold .*'{next(iter(settings))}'"):
            write(folder, tmp_path / "model.gguf", "F16")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"attention_bias": True}),
        ("qwen2", {"head_dim": 32}),
        ("gemma2", {"tie_word_embeddings": False, "head_dim": 16, "query_pre_attn_scalar": 16}),
        ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": True, "num_experts": 8, "moe_intermediate_size": 32}),
        ("mamba", {"use_bias": True}),
        ("mamba", {"use_conv_bias": False}),
        ("mamba", {"expand": 3, "intermediate_size": 192}),
    ],
)
def test_tensors_that_llama_cpp_would_refuse_are_traced_to_their_setting(transformers, tmp_path, model_type, settings):
    save_random(transformers, tmp_path, model_type, **(SIZES if model_type == "mamba" else ROTARY) | settings)
    with pytest.raises(UnsupportedError, match=f"GGUF cannot hold .*'{next(iter(settings))}'"):
        pyllm.convert(tmp_path, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek2-v3", {"rms_norm_eps": 1e-5}),  # Kimi K2 Thinking
        ("mamba-falcon", {"layer_norm_epsilon": 1e-5, "mixer_rms_eps": 1e-6}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 28, "layer_types": None}),
        ("phi3", {"sliding_window": 8}),
        ("llama", {"model_type": "mistral", "sliding_window": 8}),
    ],
)
def test_settings_of_published_models_convert(test_data, tmp_path, name, settings):
    folder = write_folder(name, test_data, tmp_path / "model")
    edit_config(folder, **settings)
    np.testing.assert_array_equal(outputs(pyllm.convert(folder, tmp_path / "model.gguf").paths[0]), outputs(folder))


@pytest.mark.parametrize("name", ["deepseek2-v2groups", "gpt-oss-untruncated", "phi3-window", "t5-tied"])
def test_what_llama_cpp_ignores_stays_in_the_file(test_data, tmp_path, name):
    folder = write_folder(f"quirks/{name}", test_data, tmp_path / "model")
    np.testing.assert_array_equal(outputs(pyllm.convert(folder, tmp_path / "model.gguf").paths[0]), outputs(folder))


def test_a_classifier_converts_where_gguf_has_a_place_for_it(transformers, llama_tool, tmp_path):
    for model_type in ("qwen3", "llama"):
        config = transformers.AutoConfig.for_model(model_type, **ROTARY, initializer_range=0.2)
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / model_type)
    with pytest.raises(UnsupportedError, match=r"'architectures'.*cls\.output"):
        pyllm.convert(tmp_path / "llama", tmp_path / "model.gguf")
    (path,) = pyllm.convert(write_letters(tmp_path / "qwen3"), tmp_path / "model.gguf").paths
    ours, expected = (pyllm.load(each).rerank("the fox", ["a dog", "brown"]) for each in (path, tmp_path / "qwen3"))
    np.testing.assert_array_equal(ours, expected)
    assert llama_embedding(llama_tool, path)[:2].sum() == pytest.approx(1)


def test_gpt_oss_keeps_its_mxfp4_experts(transformers, llama_tool, tmp_path):
    sizes = ROTARY | {"intermediate_size": 64, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    save_random(
        transformers, tmp_path, "gpt_oss", **sizes, rope_parameters={"rope_type": "default", "rope_theta": 500.0}
    )
    random = np.random.default_rng(0)

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, rows = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = random.integers(256, size=(experts, rows, inputs // 32, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = random.integers(120, 123, size=(experts, rows, inputs // 32), dtype=np.uint8)
        return tensors

    edit_folder(write_letters(tmp_path), {"quantization_config": {"quant_method": "mxfp4"}}, packed)
    written = pyllm.convert(tmp_path, tmp_path / "model.gguf")
    assert {each.type for each in written.tensors if each.name.endswith("_exps.weight")} == {"MXFP4"}
    np.testing.assert_array_equal(outputs(written.paths[0]), outputs(tmp_path))
    assert llama_error(llama_tool, "gpt-oss", written.paths[0]) < 0.02  # Each rounds its activations to 8 bits.


def test_gemma2_s_saved_copy_of_its_embedding_is_left_out(test_data, tmp_path, converted):
    folder = write_folder("gemma2", test_data, tmp_path / "model")
    edit_folder(folder, {}, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    written = pyllm.convert(folder, tmp_path / "model.gguf")
    assert "output.weight" not in [each.name for each in written.tensors]
    np.testing.assert_array_equal(outputs(written.paths[0]), outputs(converted("gemma2")[0]))


def test_grok2_with_its_own_vocabulary_and_a_template(test_data, tmp_path, llama_tool):
    folder = write_folder("grok2", test_data, tmp_path / "model")
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (folder / name).unlink()
    controls = [b"<|pad|>", b"<|separator|>", b"<|eos|>"]
    regular = [*(bytes([byte]) for byte in range(128)), b"th", b"he", b"the", b" the", b"um", b"an", b"Hum", b"12"]
    entries = [{"bytes": list(data), "token": index} for index, data in enumerate(controls + regular)]
    content = {"word_split": "V1", "special_tokens": entries[:3], "regular_tokens": entries[3:]}
    (folder / "tokenizer.tok.json").write_text(json.dumps(content))
    template = "{% for message in messages %}Human: {{ message.content }}<|separator|>\n\n{% endfor %}Assistant:"
    (folder / "chat_template.jinja").write_text(template)

    path = pyllm.convert(folder, tmp_path / "model.gguf").paths[0]
    fields = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.chat_template"]) == ("grok-2", template)
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (2, 1)
    text = "Human: the 12 then<|separator|>\n\n"
    theirs = json.loads(run(llama_tool("llama-tokenize"), "-m", path, "-p", text, "--ids"))
    assert theirs == pyllm.Tokenizer.load(folder).encode(text, parse_special=True)
    messages = [{"role": "user", "content": "the"}]
    ours, expected = (pyllm.load(each).chat(messages, temperature=0, max_tokens=8) for each in (path, folder))
    assert (ours.tokens, ours.usage.prompt_tokens) == (expected.tokens, expected.usage.prompt_tokens)
