"""`convert`: its types, parts and guards, and published models in llama.cpp."""

import sys
import tracemalloc

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, CancelledError, ModelFileError, ModelWarning, UnsupportedError
from tests.conversion.engines import PROMPT, llama_embedding, llama_outputs, llama_perplexity, outputs, run
from tests.support.checkpoints import ROTARY, edit_folder, save_random
from tests.support.folders import write_folder
from tests.support.forward import relative_error


@pytest.fixture
def folder(test_data, tmp_path):
    return write_folder("llama", test_data, tmp_path / "model")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


def fields_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize(("mix", "kind"), [(None, "F32"), ("f16", "F16"), ("bf16", "BF16"), ("q8_0", "Q8_0")])
def test_types(folder, output, llama_tool, mix, kind):
    pyllm.convert(folder, output, mix)
    types = {(len(each.shape), each.tensor_type.name) for each in gguf.GGUFReader(output).tensors}
    assert types == {(1, "F32"), (2, kind)}
    np.testing.assert_array_equal(
        outputs(output),
        pyllm.load(folder, mix, kv_type="f32")
        .context()
        .decode(pyllm.Tokenizer.load(folder).encode(PROMPT), logits="all"),
    )
    assert relative_error(llama_outputs(llama_tool, output), outputs(folder)[-1]) < 0.03


def test_quantize_writes_the_same_file_from_a_folder(folder, output, tmp_path):
    pyllm.convert(folder, output, "q8_0")
    pyllm.quantize(folder, tmp_path / "direct.gguf", "q8_0")
    pyllm.quantize(pyllm.convert(folder, tmp_path / "f32.gguf").paths[0], tmp_path / "later.gguf", "q8_0")
    assert output.read_bytes() == (tmp_path / "direct.gguf").read_bytes() == (tmp_path / "later.gguf").read_bytes()


def test_parts(folder, output, llama_tool):
    paths = pyllm.convert(folder, output, split_size="100k").paths
    assert len(paths) > 2 and paths[0].name == f"model-00001-of-{len(paths):05}.gguf" and not output.exists()
    np.testing.assert_array_equal(outputs(paths[0]), outputs(folder))
    assert relative_error(llama_outputs(llama_tool, paths[0]), outputs(folder)[-1]) < 1e-4


def test_overrides_get_the_types_that_llama_cpp_needs(folder, output, llama_tool):
    overrides = {"llama.rope.scaling.factor": "2", "llama.rope.freq_base": 900, "general.name": "7", "general.url": "8"}
    pyllm.convert(folder, output, overrides=overrides | {"tokenizer.ggml.add_bos_token": "false"})
    assert [fields_of(output)[key] for key in overrides] == [2.0, 900.0, "7", "8"]
    assert relative_error(llama_outputs(llama_tool, output), outputs(output)[-1]) < 1e-4
    assert relative_error(outputs(output), outputs(folder)) > 0.01


def test_an_override_can_give_up_a_setting(test_data, tmp_path, output):
    folder = write_folder("gpt-oss", test_data, tmp_path / "model")
    expected = outputs(folder)
    edit_folder(folder, {"swiglu_limit": 1.0})
    pyllm.convert(folder, output, overrides={"gpt-oss.swiglu_limit": "7"})
    np.testing.assert_array_equal(outputs(output), expected)


def test_unused_tensors_are_reported_and_left_out(folder, output, llama_tool):
    expected = outputs(folder)
    edit_folder(folder, {}, lambda tensors: tensors | {"v_head.summary.weight": np.ones((1, 64), np.float32)})
    with pytest.warns(ModelWarning, match="v_head.summary.weight") as caught:
        pyllm.convert(folder, output)
    assert caught[0].filename == __file__
    assert relative_error(llama_outputs(llama_tool, output), expected[-1]) < 1e-4


def test_bad_input_leaves_nothing(folder, output, tmp_path):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        with pytest.raises(ArgumentError, match="never overwritten"):
            pyllm.convert(folder, path)
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(CancelledError):
        pyllm.convert(folder, output, progress=lambda done, total: done < total / 2)
    for options, message in [
        ({"base": folder}, "base is for a PEFT adapter"),
        ({"quantize": "q9"}, "quantize must"),
        ({"dense": "no"}, "dense must"),
        ({"overrides": ["a"]}, "overrides must"),
        ({"overrides": {"llama.block_count": "many"}}, "llama.block_count"),
        ({"outtype": "f16"}, "no option 'outtype'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            pyllm.convert(folder, output, **options)
    with pytest.raises(ArgumentError, match="source must be"):
        pyllm.convert(None, output)

    name = "model.layers.1.mlp.up_proj.weight"
    edit_folder(folder, {}, lambda tensors: tensors | {name: tensors[name] * np.nan})
    with pytest.raises(ModelFileError, match=r"blk\.1\.ffn_up\.weight"):
        pyllm.convert(folder, output)
    edit_folder(folder, {}, lambda tensors: {key: data for key, data in tensors.items() if key != name})
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk\.1\.ffn_up\.weight'"):
        pyllm.convert(folder, output)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match=r"pickled.*save_pretrained"):
        pyllm.convert(folder, output)
    assert list(tmp_path.iterdir()) == [folder]


def test_only_a_few_tensors_are_in_memory(transformers, tmp_path, output):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12, "num_local_experts": 4}
    save_random(transformers, tmp_path / "model", "mixtral", **ROTARY | sizes)
    tracemalloc.start()
    try:
        written = pyllm.convert(tmp_path / "model", output)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * max(each.nbytes for each in written.tensors) < written.nbytes / 8


def test_torch_is_not_imported(folder, output):
    script = (
        "import sys, pyllm; pyllm.convert(*sys.argv[1:]); print(*{'torch', 'transformers', 'gguf'} & {*sys.modules})"
    )
    assert run(sys.executable, "-c", script, folder, output).strip() == "" and output.exists()


def test_smollm2_has_its_perplexity_in_llama_cpp(hub_model, llama_tool, test_data, output):
    folder, text = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), test_data / "text/eval.txt"
    pyllm.convert(folder, output, "f16")
    assert fields_of(output)["tokenizer.ggml.pre"] == "smollm"
    theirs, _ = llama_perplexity(llama_tool, output, text, 1)
    ours = pyllm.perplexity(folder, text, n_ctx=512, chunks=1).perplexity
    print(f"{ours:.3f} against {theirs:.3f}")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_minilm_embeds_alike_in_llama_cpp(hub_model, llama_tool, output):
    folder, text = hub_model("sentence-transformers/all-MiniLM-L6-v2"), "A Café by the harbour, unchanged since 1962."
    pyllm.convert(folder, output)
    expected = pyllm.load(folder).embed([text], normalize=False)
    np.testing.assert_array_equal(pyllm.load(output).embed([text], normalize=False), expected)
    assert relative_error(llama_embedding(llama_tool, output, prompt=text), expected[0]) < 5e-3


def test_a_reranker_keeps_its_pooler(hub_model, llama_tool, output):
    folder, texts = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2"), ["Paris is in France.", "Cats sleep a lot."]
    pyllm.convert(folder, output)
    ours, expected = (pyllm.load(each).rerank("Where is Paris?", texts) for each in (output, folder))
    np.testing.assert_array_equal(ours, expected)
    assert np.isfinite(llama_embedding(llama_tool, output)[0])


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("openai-community/gpt2", "The capital of France is"),
        ("google/flan-t5-small", "Translate to German: Good night"),
    ],
)
def test_published_models_continue_alike_in_llama_cpp(hub_model, llama_tool, output, name, prompt):
    pyllm.convert(hub_model(name), output)
    ours, expected = (
        pyllm.load(each).generate(prompt, temperature=0, max_tokens=6) for each in (output, hub_model(name))
    )
    assert ours.tokens == expected.tokens and len(ours.text) > 5
    assert ours.text in run(llama_tool("llama-simple"), "-m", output, "-n", 8, prompt).split(prompt)[1]
