"""Whole models on GPUs. Only the fixtures need test data, and nothing here needs the emulator or a second card."""

import json

import numpy as np
import pytest

import pyllm
from pyllm.engine.devices import device_name
from pyllm.engine.gpus import pass_self_test
from pyllm.samplers import DRY, Dist, MinP, Penalties, Temperature, TopK, TopP
from tests.support.adapters import factors_for, merged, write_adapter
from tests.support.devices import GPUS
from tests.support.encoders import scoring_head, write_bert
from tests.support.forward import expected_logits, random_ids, relative_error
from tests.support.memories import KINDS
from tests.support.models import write_gguf
from tests.support.vocabulary import END_OF_TEXT
from tests.support.workloads import ContextWorkload

NAMES = [device_name(device) for device in GPUS[:2]]

# llama.cpp made the expected values, and takes its GELU from a table.
WITH_GELU = """
    bert gemma-embedding gemma2 gemma3 gemma4 gemma4-moe grok1 grok1-legacy grok2 t5 wavtokenizer-dec
""".split()  # noqa: SIM905
OTHERS = """
    bailingmoe2 deepseek2-full deepseek2-lite deepseek2-v3 gpt-oss granite granitemoe llada-moe llama llama-mixtral
    mamba mamba-falcon mamba2 phi3 phi3-short qwen2 qwen3 qwen35 qwen35-merged qwen3moe rwkv6 rwkv6qwen2
    smallthinker-sigmoid smallthinker-swa
""".split()  # noqa: SIM905
# pyllm departs from llama.cpp in these, so tests/models holds the CPU to transformers, and this the GPU to the CPU.
QUIRKS = [f"quirks/{name}" for name in ("deepseek2-v2groups", "gpt-oss-untruncated", "phi3-window", "t5-tied")]

SMALL = {"width": 32, "hidden": 64, "heads": 2, "kv_heads": 1, "vocab_size": 37, "vocabulary": False}
WIDE = SMALL | {"width": 256, "hidden": 256, "head_size": 128}
WINDOW = {"attention.sliding_window": 20}
# With the cache's type, and the limit that tests/models has for the CPU.
MODELS = {
    "floats": (SMALL | {"types": ["F32", "F16", "BF16"], "biases": True}, "f32", 2e-5),
    "odd sizes": (SMALL | {"width": 50, "hidden": 37, "heads": 3, "head_size": 10, "tied": True}, "f16", 1e-3),
    "experts": (SMALL | {"architecture": "granitemoe", "shared_hidden": 32, "keys": WINDOW}, "f32", 2e-5),
    "quantized": (SMALL | {"types": ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"], "tied": True}, "f16", 2e-2),
    "K-quants": (WIDE | {"types": ["Q4_K", "Q5_K", "Q6_K"]}, "f16", 2e-2),
}
IDS = random_ids(70, 37)
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}


def on_cpu(path, **options):
    return pyllm.load(path, device="cpu", threads=1, **options)


def whole(path, **options):
    model = pyllm.load(path, device=NAMES[-1], threads=1, **options)
    assert model.placement().cpu_ops == ()
    return model


def split(path, **options):
    """The first layer is on the CPU, and the rest on two GPUs if there are as many."""
    count = len(on_cpu(path).placement().layers) - 2
    lone = {"blk.1.ffn_down.*": NAMES[-1]} if count == 1 else None
    model = pyllm.load(
        path,
        n_gpu_layers=count,
        tensor_split=[1] * len(NAMES),
        tensor_devices=lone,
        device="cuda",
        threads=1,
        **options,
    )
    assert [use.device for use in model.placement().devices if use.weight_bytes] == ["cpu", *NAMES]
    return model


@pytest.fixture(params=[whole, split])
def load(request):
    return request.param


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("models") / "model.gguf", **SMALL, tied=True)


def all_logits(model, ids, **options):
    with model.context(**options) as context:
        return context.decode(ids, logits="all")


def assert_same_bits(found, expected, way):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32), err_msg=way)


def fixture_results(model, stored):
    """What the fixture's file has for the model, under the same names."""
    tokens = stored["tokens"]
    if "decoder_tokens" in stored:
        context = model.context()
        context.encode(tokens)
        return {"logits": context.decode(stored["decoder_tokens"], logits="all")}
    if "logits" in stored:
        return {"logits": all_logits(model, tokens)}
    results = {"embedding": np.reshape(model.embed([tokens], normalize=False), stored["embedding"].shape)}
    if "token_embeddings" in stored:
        results["token_embeddings"] = model.embed([tokens], normalize=False, pooling="none")[0]
    return results


def test_no_fixture_is_left_out(test_data):
    manifest = json.loads((test_data / "fixtures/manifest.json").read_text())
    assert {entry["file"] for entry in manifest.values()} == {f"{name}.gguf" for name in WITH_GELU + OTHERS + QUIRKS}


@pytest.mark.parametrize("fixture", WITH_GELU + OTHERS + QUIRKS)
def test_fixtures(test_data, load, fixture):
    path, options = (
        test_data / f"fixtures/{fixture}.gguf",
        {"kv_type": "f32", "n_ctx": 64 if fixture == "bert" else 256},
    )
    stored = np.load(path.with_suffix(".npz"))
    ours = fixture_results(on_cpu(path, **options), stored)
    with load(path, **options) as model:
        for name, values in fixture_results(model, stored).items():
            assert relative_error(values, ours[name]) < 2e-5
            if fixture not in QUIRKS:
                assert relative_error(values, stored[name]) < (5e-3 if fixture in WITH_GELU else 2e-5)


def test_the_adapter_fixture(test_data, load):
    folder = test_data / "fixtures"
    expected, model = np.load(folder / "llama-lora.npz"), load(folder / "llama.gguf", kv_type="f32")
    adapter = model.load_lora(folder / "llama-lora.gguf", scale=0.7)
    assert relative_error(all_logits(model, expected["tokens"], lora=adapter), expected["logits"]) < 2e-5


@pytest.mark.parametrize("fixture", ["mamba", "qwen35", "rwkv6", "gemma4", "deepseek2-lite"])
def test_states_and_shared_caches_fork_and_rewind(test_data, fixture):
    model, ids = split(test_data / f"fixtures/{fixture}.gguf", n_ctx=256), IDS[:10]
    expected, context = all_logits(model, ids), model.context(batch_size=4)
    assert_same_bits(context.decode(ids[:7], logits="all"), expected[:7], "batches")
    context.fork(0, 1)
    context.rewind(1, 3)
    together = context.decode_batch({1: ids[3:5], 0: ids[7:]}, logits="all")
    assert_same_bits(together[1], expected[3:5], "rewound fork")
    assert_same_bits(together[0], expected[7:], "original")


@pytest.mark.parametrize("case", MODELS)
def test_generated_models_match_numpy(tmp_path, load, case):
    options, kv_type, limit = MODELS[case]
    path, ids = write_gguf(tmp_path / "model.gguf", **options), IDS[:12] if "quant" in case else IDS
    assert relative_error(all_logits(load(path, kv_type=kv_type), ids), expected_logits(path, ids)) < limit


@pytest.mark.parametrize("case", ["floats", "experts", "quantized"])
def test_logits_have_the_same_bits_however_they_are_computed(tmp_path, load, case):
    model = load(write_gguf(tmp_path / "model.gguf", **MODELS[case][0]))
    expected = all_logits(model, IDS)
    assert_same_bits(model.context(batch_size=19, threads=2).decode(IDS), expected[-1:], "batches that overlap")
    assert_same_bits(all_logits(model, IDS[:5], on_eval=lambda _: None), expected[:5], "observed")

    context = model.context()
    chunks = [context.decode(chunk, logits="all") for chunk in np.split(IDS[:66], [1, 2, 3, 7, 63, 64, 65])]
    assert_same_bits(np.concatenate(chunks), expected[:66], "chunks")
    context.fork(0, 1)
    context.rewind(1, 10)
    together = context.decode_batch({2: IDS[5:9], 1: IDS[10:13], 0: IDS[66:], 3: IDS[:2]}, logits="all")
    assert_same_bits(together[1], expected[10:13], "rewound fork")
    assert_same_bits(together[0], expected[66:], "between neighbours")
    assert_same_bits(together[3], expected[:2], "after neighbours")


def test_sampling_in_the_step_is_sampling_from_its_logits(path, load):
    model = load(path)
    samplers = [
        Penalties(repeat=1.3),
        DRY(0.8, sequence_breakers=[]),
        TopK(20),
        TopP(0.95),
        MinP(0.01),
        Temperature(3),
        Dist(seed=7),
    ]
    in_step, on_host, context, ids = (
        pyllm.SamplerChain(samplers),
        pyllm.SamplerChain(samplers),
        model.context(),
        IDS[:3],
    )
    for _ in range(8):
        token = context.sample(ids, in_step)
        assert token == on_host.sample(context.decode(ids, seq=1))
        ids = [token]


def test_generating_and_scoring(path, load):
    model, cpu, prompts = load(path, kv_type="f32", batch_size=8), on_cpu(path, kv_type="f32"), [IDS[:30], IDS[30:33]]
    for found, expected in zip(*(each.generate(prompts, logprobs=2, **GREEDY) for each in (model, cpu)), strict=True):
        assert found.tokens == expected.tokens
        assert [each.logprob for each in found.logprobs] == pytest.approx(
            [each.logprob for each in expected.logprobs], abs=1e-4
        )
    assert model.score(IDS[:9], [[1, 2], [3]]) == pytest.approx(cpu.score(IDS[:9], [[1, 2], [3]]), abs=1e-4)


@pytest.mark.parametrize("experts", [0, 3])
def test_adapters_match_merged_weights(tmp_path, load, experts):
    path = write_gguf(tmp_path / "model.gguf", **SMALL, tied=True, experts=experts)
    factors, model, ids = factors_for(path), load(path, kv_type="f32"), IDS[:9]
    adapter = model.load_lora(write_adapter(tmp_path / "lora.gguf", factors), scale=0.7)
    both = write_gguf(
        tmp_path / "merged.gguf", **SMALL, tied=True, experts=experts, tensors=merged(path, (factors, 0.7))
    )
    assert relative_error(all_logits(model, ids, lora=adapter), expected_logits(both, ids)) < 2e-5
    placed = model._network.layout.tensors
    for site, term in adapter._factors.terms.items():
        assert term.down.device == term.up.device == placed[f"{site.name}.weight"]


def test_tensors_can_be_seen_and_changed(path, load):
    model, cpu, ids = load(path, kv_type="f32"), on_cpu(path, kv_type="f32"), IDS[:5]
    found, expected = model.trace(ids), cpu.trace(ids)
    assert list(found) == list(expected)
    assert max(relative_error(found[name], expected[name]) for name in expected) < 2e-5
    ablation = {"on_eval": lambda seen: seen.values * 0, "eval_names": "blk.*.attn_out"}
    ablated = all_logits(model, ids, **ablation)
    assert (
        relative_error(ablated, all_logits(cpu, ids, **ablation))
        < 2e-5
        < 1e-2
        < relative_error(ablated, found["logits"])
    )


def test_embeddings_as_input(path, load):
    model, ids = load(path), IDS[:5]
    rows = model.trace(ids, "token_embd")["token_embd"]
    assert_same_bits(all_logits(model, rows), all_logits(model, ids), "embeddings")


def test_embedding_and_reranking(tmp_path, load):
    path, texts = write_bert(tmp_path / "bert.gguf", tensors=scoring_head()), ["some text", "b"]
    model, cpu = load(path), on_cpu(path)
    assert relative_error(model.embed(texts), cpu.embed(texts)) < 2e-5
    assert model.rerank("query", texts) == pytest.approx(cpu.rerank("query", texts), abs=2e-5)


@pytest.mark.parametrize("architecture", ["llada", "llada2"])
def test_unmasking(tmp_path, load, architecture):
    keys = {"attention.block_length": 4, "attention.qk_norm": False} if architecture == "llada2" else {}
    sizes = {"width": 32, "hidden": 64, "heads": 2, "kv_heads": 1}
    path = write_gguf(
        tmp_path / "model.gguf",
        architecture,
        **sizes,
        keys=keys,
        metadata={"tokenizer.ggml.mask_token_id": END_OF_TEXT},
    )
    found, expected = (
        each(path, kv_type="f32", batch_size=4).generate(IDS[:6], **GREEDY).tokens for each in (load, on_cpu)
    )
    assert found == expected


@pytest.mark.parametrize("device", GPUS)
def test_the_self_test_passes(device):
    pass_self_test(device)


@pytest.mark.parametrize("kind", ["window", "latent", "hybrid"])
def test_a_random_workload(test_data, load, kind):
    model = load(test_data / f"fixtures/{KINDS[kind]}.gguf")
    assert ContextWorkload(model, 3, 80, kv_type="q8_0" if kind == "latent" else ("f16", "q4_0")).run(25)["decode"] > 5


@pytest.mark.parametrize("kind", ["full", "window", "latent", "recurrent", "token shift", "hybrid"])
def test_a_state_moves_between_devices_unchanged(test_data, load, kind):
    path = test_data / f"fixtures/{KINDS[kind]}.gguf"
    cpu, gpu = (each(path, kv_type="q8_0" if kind == "window" else "f32").context() for each in (on_cpu, load))
    cpu.decode(IDS)
    gpu.restore(state := cpu.save())
    assert gpu.save() == state
    if kind in ("full", "window", "latent"):
        for context in (cpu, gpu):
            context.fork(0, 1)
            context.shift(0, 2, 3)
        assert gpu.save() == cpu.save() != state == gpu.save(seq=1)
    assert relative_error(gpu.decode([1]), cpu.decode([1])) < (5e-3 if kind == "window" else 2e-5)
    cpu.restore(gpu.save())
    assert cpu.save() == gpu.save()


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_drafts_and_shared_prompts(test_data, load, kind):
    model = load(test_data / f"fixtures/{KINDS[kind]}.gguf")
    options = {"logit_bias": {3: 40}, "seed": 1, "max_tokens": 12, "logprobs": 1, "ignore_eos": True}
    expected = model.generate(IDS[:20], **options).logprobs
    for result in model.generate([IDS[:20]] * 2, draft="ngram", **options):
        assert (result.logprobs, result.usage.cached_tokens) == (expected, 19) and result.usage.accepted_tokens > 0


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_tracing_and_steering_agree_with_the_cpu(tmp_path, kv_type):
    path = write_gguf(tmp_path / "model.gguf", **MODELS["experts"][0])

    def trace(device):
        model = pyllm.load(path, device=device, threads=1, kv_type=kv_type, batch_size=40)
        vector = model.load_control_vector({0: np.linspace(-1, 1, 32)})
        return model.trace(IDS, ["blk.*.attn_weights", "blk.0.ffn_choices", "blk.0.out"], lora=vector)

    expected = trace("cpu")
    for name, values in trace(NAMES[0]).items():
        np.testing.assert_allclose(values, expected.pop(name), atol=5e-3, err_msg=name)
    assert not expected
