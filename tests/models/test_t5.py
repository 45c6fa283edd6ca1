"""T5 against llama.cpp's outputs and transformers, and the engine's handling of an encoder."""

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import ContextFullError, ModelFileError, StateError, UnsupportedError
from tests.support.adapters import write_adapter
from tests.support.checkpoints import copy_folder, edit_folder
from tests.support.forward import random_ids, relative_error
from tests.support.models import write_file

# Both reach past the distance at which the buckets end.
SOURCE, TARGET = random_ids(300, 96), random_ids(200, 96, seed=1)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def logits_of(model, source, target, **options):
    with model.context(**options) as context:
        context.encode(source)
        return context.decode(target, logits="all")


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


def rewritten(test_data, path, architecture="t5", keys=None, keep="", tensors=None):
    """The fixture under another name, with other keys, or with only the tensors whose names start with `keep`."""
    reader = gguf.GGUFReader(test_data / "fixtures/t5.gguf")
    values = {key[3:]: field.contents() for key, field in reader.fields.items() if key.startswith("t5.")} | (keys or {})
    metadata = {f"{architecture}.{key}": value for key, value in values.items()} | {"tokenizer.ggml.model": "none"}
    kept = {tensor.name: tensor.data for tensor in reader.tensors if tensor.name.startswith(keep)}
    return write_file(path, architecture, metadata, tensors(kept) if tensors else kept)


@pytest.fixture(scope="module")
def path(test_data):
    return test_data / "fixtures/t5.gguf"


@pytest.fixture(scope="module")
def model(path):
    return pyllm.load(path)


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


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_same_bits_however_batched(path, quantize):
    model = pyllm.load(path, quantize)
    whole = logits_of(model, SOURCE, TARGET)
    np.testing.assert_array_equal(logits_of(model, SOURCE, TARGET, batch_size=7, threads=1), whole)
    context = model.context()
    context.encode(SOURCE[:33], seq=4)
    context.encode(SOURCE, seq=1)
    steps = [context.decode_batch({4: [5, 6], 1: [token]})[1] for token in TARGET[:70]]
    np.testing.assert_array_equal(np.concatenate(steps), whole[:70])


def test_forks_and_rewinds_keep_their_source(model):
    whole, context = logits_of(model, SOURCE, TARGET), model.context()
    context.encode(SOURCE)
    context.decode(TARGET[:70])
    used = context.used_bytes
    context.fork(0, 1)
    assert context.used_bytes == used
    context.encode(SOURCE[:9], seq=0)
    assert context.length(0) == 0
    for length in (70, 13, 0):
        context.rewind(1, length)
        np.testing.assert_array_equal(context.decode(TARGET[length:], seq=1, logits="all"), whole[length:])


def test_removing_sequences_frees_their_sources(model):
    context = model.context()
    context.encode(SOURCE)
    context.decode(TARGET)
    context.fork(0, 1)
    context.remove(0)
    assert context.used_bytes > 0
    context.remove(1)
    assert context.used_bytes == 0
    with pytest.raises(StateError, match="call encode"):
        context.decode([0], seq=1)


def test_an_input_that_does_not_fit_changes_nothing(model):
    probe = model.context()
    probe.encode(SOURCE[:9])
    expected = probe.decode([0, 1])
    context = model.context(cache_bytes=2 * probe.used_bytes)
    context.encode(SOURCE[:9])
    used = context.used_bytes
    for source in (SOURCE, SOURCE * 2):
        with pytest.raises(ContextFullError):
            context.encode(source)
    assert context.used_bytes == used
    np.testing.assert_array_equal(context.decode([0, 1]), expected)


def test_generation_follows_the_logits(path, model):
    prompts = [SOURCE, SOURCE[:1], SOURCE[5:70], SOURCE]
    small_batches = pyllm.load(path, batch_size=3)
    chunks = list(small_batches.generate(prompts, stream=True, **GREEDY))
    for index, (prompt, completion) in enumerate(zip(prompts, model.generate(prompts, **GREEDY), strict=True)):
        assert completion.tokens == logits_of(model, prompt, [0, *completion.tokens[:-1]]).argmax(-1).tolist()
        assert completion.tokens == [token for chunk in chunks if chunk.index == index for token in chunk.tokens]
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(prompt), 12)


def test_generation_waits_for_room_in_the_cache(path, model):
    probe = model.context()
    probe.encode(SOURCE[:60])
    prompts, options = [SOURCE[start : start + 60] for start in range(5)], GREEDY | {"max_tokens": 100}
    cramped = pyllm.load(path, cache_bytes=3 * probe.used_bytes)
    with pytest.raises(ContextFullError):
        cramped.generate(SOURCE)
    completions = cramped.generate(prompts, **options)
    assert [each.tokens for each in completions] == [each.tokens for each in model.generate(prompts, **options)]


def test_the_encoder_takes_embeddings(model):
    embeddings = model.trace(SOURCE, "token_embd")["token_embd"][: len(SOURCE)]
    np.testing.assert_array_equal(logits_of(model, embeddings, TARGET), logits_of(model, SOURCE, TARGET))
    assert model.generate(embeddings, **GREEDY).tokens == model.generate(SOURCE, **GREEDY).tokens


def test_an_adapter_reaches_both_graphs(test_data, model, tmp_path):
    random = np.random.default_rng(0)
    names = ["enc.blk.1.attn_v", "dec.blk.0.cross_attn_k", "dec.blk.1.cross_attn_q"]
    factors = {name: tuple(random.normal(0, 0.1, shape).astype("f") for shape in [(64, 2), (2, 64)]) for name in names}

    def merge(kept):
        return kept | {f"{name}.weight": kept[f"{name}.weight"] + up @ down for name, (up, down) in factors.items()}

    merged = pyllm.load(rewritten(test_data, tmp_path / "merged.gguf", tensors=merge))
    adapter = model.load_lora(write_adapter(tmp_path / "adapter.gguf", factors, "t5"))
    logits = logits_of(model, SOURCE, TARGET, lora=adapter, kv_type="f32")
    assert relative_error(logits, logits_of(merged, SOURCE, TARGET, kv_type="f32")) < 2e-5
    assert model.generate(SOURCE, lora=adapter, **GREEDY).tokens == merged.generate(SOURCE, **GREEDY).tokens


def test_trace_shows_both_stacks(model):
    traced = model.trace(SOURCE[:9], ["*.blk.1.*attn_out", "logits"])
    rows = {"enc.blk.1.attn_out": 9, "dec.blk.1.attn_out": 1, "dec.blk.1.cross_attn_out": 1, "logits": 1}
    assert {name: len(values) for name, values in traced.items()} == rows
    np.testing.assert_array_equal(traced["logits"], logits_of(model, SOURCE[:9], [0]))
