"""T5 against llama.cpp's outputs and transformers."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import copy_folder, edit_folder
from tests.support.forward import relative_error
from tests.support.t5 import GREEDY, SOURCE, TARGET, logits_of, rewritten


@pytest.fixture(scope="module")
def model(test_data):
    return pyllm.load(test_data / "fixtures/t5.gguf")


def original_logits(original, source, target):
    import torch

    with torch.no_grad():
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([target])}
        return original(**inputs).logits[0].numpy()


def save_random(transformers, folder, name="T5ForConditionalGeneration", **settings):
    import torch

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    original = kind(kind.config_class(**sizes | settings)).eval()
    for key, parameter in original.named_parameters():
        if "layer_norm" in key or "relative_attention_bias" in key:
            parameter.data.uniform_(0.5, 2)
    original.save_pretrained(folder)
    return original


@pytest.mark.parametrize("ending", ["gguf", "hf"])
@pytest.mark.parametrize(("name", "scale", "limit"), [("t5", 1, 5e-3), ("quirks/t5-tied", 64**-0.5, 2e-5)])
def test_fixtures_match_llama_cpp_but_for_the_tied_scale(test_data, name, scale, limit, ending, each_backend):
    expected, model = np.load(test_data / f"fixtures/{name}.npz"), pyllm.load(test_data / f"fixtures/{name}.{ending}")
    logits = logits_of(model, expected["tokens"], expected["decoder_tokens"], kv_type="f32")
    assert relative_error(logits, expected["logits"] * scale) < limit


@pytest.mark.parametrize("name", ["t5", "quirks/t5-tied"])
def test_fixtures_match_transformers(transformers, test_data, name):
    original = transformers.T5ForConditionalGeneration.from_pretrained(test_data / f"fixtures/{name}.hf")
    expected = original_logits(original, SOURCE, TARGET)
    for ending in ("gguf", "hf"):
        model = pyllm.load(test_data / f"fixtures/{name}.{ending}", kv_type="f32")
        assert relative_error(logits_of(model, SOURCE, TARGET), expected) < 2e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "MT5ForConditionalGeneration"},
        {"name": "UMT5ForConditionalGeneration"},
        {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 50, "num_decoder_layers": 3},
        {"feed_forward_proj": "gated-silu", "tie_word_embeddings": False},
        {"feed_forward_proj": "gelu"},
    ],
    ids=str,
)
def test_variants_match_transformers(transformers, tmp_path, settings):
    expected = original_logits(save_random(transformers, tmp_path, **settings), SOURCE, TARGET)
    assert relative_error(logits_of(pyllm.load(tmp_path, kv_type="f32"), SOURCE, TARGET), expected) < 2e-5


@pytest.mark.parametrize(
    "names", [["encoder.embed_tokens"], ["decoder.embed_tokens"], ["shared", "encoder.embed_tokens"]]
)
def test_the_embedding_may_be_saved_under_any_of_its_names(test_data, tmp_path, names):
    def renamed(tensors):
        others = {name: values for name, values in tensors.items() if "shared" not in name and "embed_" not in name}
        return others | {f"{name}.weight": tensors["shared.weight"] for name in names}

    original = test_data / "fixtures/t5.hf"
    folder = edit_folder(copy_folder(original, tmp_path), tensors=renamed)
    found, expected = (logits_of(pyllm.load(source), SOURCE[:9], TARGET[:9]) for source in (folder, original))
    assert np.array_equal(found, expected)


def test_an_encoders_folder_matches_transformers(transformers, tmp_path):
    import torch

    expected = save_random(transformers, tmp_path, "T5EncoderModel")(torch.tensor([SOURCE])).last_hidden_state[0]
    model = pyllm.load(tmp_path, kv_type="f32")
    assert relative_error(model.trace(SOURCE, "enc.output_norm")["enc.output_norm"], expected.detach().numpy()) < 2e-5
    pooled = model.embed([SOURCE], normalize=False, pooling="mean")[0]
    assert relative_error(pooled, expected.detach().numpy().mean(0)) < 2e-5
    with pytest.raises(UnsupportedError, match="embed"):
        model.generate(SOURCE)


def test_an_encoders_file_is_the_whole_models_encoder(test_data, model, tmp_path):
    encoder = pyllm.load(rewritten(test_data, tmp_path / "encoder.gguf", "t5encoder", keep=("enc.", "token_embd")))
    np.testing.assert_equal(encoder.trace(SOURCE, "enc.*"), model.trace(SOURCE, "enc.*"))


def test_flan_t5_matches_transformers(transformers, hub_model):
    folder = hub_model("google/flan-t5-small")
    original = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), pyllm.load(folder)
    prompts = ["Translate to German: The house is wonderful, and so is its garden.", "What is the capital of Italy?"]
    for prompt, completion in zip(prompts, model.generate(prompts, temperature=0, max_tokens=20), strict=True):
        source = tokenizer(prompt, return_tensors="pt").input_ids
        target = original.generate(source, max_new_tokens=20, do_sample=False)[0].tolist()
        assert completion.text == tokenizer.decode(target, skip_special_tokens=True)
        assert (completion.tokens, completion.finish_reason) == (target[1:-1], "stop")
        expected = original_logits(original, source[0].tolist(), target)
        assert relative_error(logits_of(model, source[0].tolist(), target, kv_type="f32"), expected) < 2e-5
        assert relative_error(logits_of(model, source[0].tolist(), target), expected) < 2e-3


def test_activations_may_pass_the_range_of_f16(test_data, tmp_path, each_backend):
    """Those of the large models do, inside their feed-forward networks and in their residual streams."""

    def magnified(kind):
        def change(tensors):
            tensors["enc.blk.0.ffn_norm.weight"] = tensors["enc.blk.0.ffn_norm.weight"] * 1000
            return {name: x.astype(np.float16).astype(kind) if x.ndim == 2 else x for name, x in tensors.items()}

        return pyllm.load(rewritten(test_data, tmp_path / f"{kind}.gguf", tensors=change))

    half, expected = magnified("float16"), logits_of(magnified("float32"), SOURCE[:20], TARGET[:9], kv_type="f32")
    assert np.abs(half.trace(SOURCE[:20], "enc.blk.0.out")["enc.blk.0.out"]).max() > 65504
    assert relative_error(logits_of(half, SOURCE[:20], TARGET[:9]), expected) < 2e-3


def test_old_files_load_without_a_warning(test_data, model, tmp_path, recwarn):
    unused = {"dec.blk.0.cross_attn_rel_b.weight": np.ones((32, 4), np.float32)}
    keys = {"decoder_start_token_id": None, "vocab_size": None}
    old = pyllm.load(rewritten(test_data, tmp_path / "old.gguf", keys=keys, tensors=lambda kept: kept | unused))
    assert old.generate(SOURCE, **GREEDY).tokens == model.generate(SOURCE, **GREEDY).tokens
    assert not recwarn


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("decoder_start_token_id", 160),
        ("decoder_block_count", 0),
        ("attention.relative_buckets_count", 0),
        ("attention.relative_max_distance", 16),
        ("hidden_activation", "mish"),
    ],
)
def test_bad_metadata_is_refused_by_key(test_data, tmp_path, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(rewritten(test_data, tmp_path / "bad.gguf", keys={key: value}))
