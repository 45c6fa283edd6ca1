"""A real model's perplexity and importance matrix against llama.cpp's, on files that either has quantized."""

import gguf
import numpy as np
import pytest

import pyllm
from tests.conversion.engines import llama_perplexity, run
from tests.support.models import write_file

# Rounding activations moves each token's loss at random, so that fewer tokens would not average to within 1%.
CHUNKS, LENGTH = 4, 512


@pytest.fixture(scope="module")
def f16_file(hub_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("perplexity") / "F16.gguf"
    return pyllm.convert(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), path, "f16").paths[0]


@pytest.fixture(scope="module")
def calibration(f16_file, test_data):
    path = f16_file.with_stem("imatrix")
    pyllm.imatrix(f16_file, test_data / "text/calibration.txt", path, chunks=2)
    return path


def steered_perplexity(path, text, vector):
    """That of the first chunk."""
    with pyllm.load(path) as model:
        chunk, first = model.tokenizer.encode(text)[:LENGTH], LENGTH // 2
        logits = model.context(lora=model.load_control_vector(vector)).decode(chunk[:-1], logits="all")[first:]
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), chunk[first + 1 :]]
    return float(np.exp(losses.mean()))


def assert_agrees(path, llama_tool, test_data):
    text = test_data / "text/eval.txt"
    expected = llama_perplexity(llama_tool, path, text, CHUNKS)
    ours = pyllm.perplexity(path, text, chunks=CHUNKS)
    print(f"{path.stem}: {ours.perplexity:.3f} against {expected[0]:.3f}")
    assert [ours.perplexity, ours.perplexity_error] == pytest.approx(expected, rel=0.01)


def types_in(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_perplexity_is_within_a_percent_of_llama_cpp(f16_file, llama_tool, test_data, kind):
    if (path := f16_file.with_stem(kind)) != f16_file:
        run(llama_tool("llama-quantize"), f16_file, path, kind)
    assert_agrees(path, llama_tool, test_data)


# Only this model's down projections have rows of whole blocks of 256, so each of those gets a type of its own.
def test_the_low_types_as_llama_cpp_writes_them_from_our_imatrix(f16_file, calibration, llama_tool, test_data):
    kinds = ["Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    kinds += ["IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "Q1_0"]
    flags = [
        part for block, kind in enumerate(kinds, 12) for part in ("--tensor-type", rf"blk\.{block}\.ffn_down={kind}")
    ]
    run(
        llama_tool("llama-quantize"),
        "--imatrix",
        calibration,
        *flags,
        f16_file,
        path := f16_file.with_stem("low"),
        "Q8_0",
    )
    assert types_in(path) >= set(kinds)
    assert_agrees(path, llama_tool, test_data)


def test_llama_cpp_runs_every_type_that_we_write(f16_file, calibration, llama_tool, test_data):
    kinds = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
    kinds += ["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ2_S", "BF16"]
    chosen = {f"blk.{block}.ffn_down": kind for block, kind in enumerate(kinds * 2)}
    written = pyllm.quantize(
        f16_file, f16_file.with_stem("ours"), "Q8_0", imatrix=calibration, tensor_types=chosen, split_size="90M"
    )
    assert len(written.paths) == 2 and set().union(*map(types_in, written.paths)) >= set(kinds)
    assert_agrees(written.paths[0], llama_tool, test_data)


def test_both_of_llama_cpps_imatrix_formats_hold_what_ours_does(f16_file, calibration, llama_tool, test_data):
    theirs, legacy, tool = f16_file.with_stem("theirs"), f16_file.with_suffix(".dat"), llama_tool("llama-imatrix")
    options = ["-c", LENGTH, "-b", LENGTH, "--chunks", 2, "-t", 2, "--no-ppl", "--no-escape"]
    run(tool, "-m", f16_file, "-f", test_data / "text/calibration.txt", "-o", theirs, *options)
    run(tool, "-m", f16_file, "--in-file", theirs, "-o", legacy, "--output-format", "dat")
    ours = pyllm.Imatrix.load(calibration).entries
    for path in theirs, legacy:
        entries = pyllm.Imatrix.load(path).entries
        assert entries.keys() == ours.keys() - {"token_embd.weight"}
        for name, (squares, counts) in entries.items():
            np.testing.assert_allclose(
                squares / counts, ours[name].squares / ours[name].counts, rtol=0.03, err_msg=name
            )


def test_a_control_vector_means_what_it_does_in_llama_cpp(f16_file, llama_tool, test_data):
    direction, text_file = np.random.default_rng(0).normal(0, 1.5, 576).astype(np.float32), test_data / "text/eval.txt"
    vector = write_file(f16_file.with_stem("vector"), "controlvector", {}, {"direction.3": direction})
    expected = pytest.approx(
        llama_perplexity(llama_tool, f16_file, text_file, 1, "--control-vector", vector)[0], rel=0.005
    )
    text = text_file.read_text(encoding="utf-8")
    assert steered_perplexity(f16_file, text, vector) == expected != steered_perplexity(f16_file, text, {2: direction})
