"""A real model's perplexity against llama-perplexity's, on the same file."""

import json
import re
import subprocess

import numpy as np
import pytest

import pyllm
from pyllm.engine.opening import open_checkpoint
from tests.support.models import write_file
from tests.support.vocabulary import CONTROL, NORMAL

# Rounding activations moves each token's loss at random, so that fewer tokens would not average to within 1%.
CHUNKS, LENGTH = 4, 512


@pytest.fixture(scope="module")
def f16_file(hub_model, tmp_path_factory):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    checkpoint = open_checkpoint(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids, controls = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    metadata = {key: value for key, value in checkpoint.metadata.items() if key.startswith("llama.")} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [CONTROL if token in controls else NORMAL for token in tokens],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": ids["<|im_start|>"],
        "tokenizer.ggml.eos_token_id": ids["<|im_end|>"],
        "tokenizer.ggml.add_bos_token": False,
    }
    tensors = {
        name: tensor.to_float32().astype(np.float16 if len(tensor.shape) > 1 else np.float32)
        for name, tensor in checkpoint.tensors.items()
    }
    return write_file(tmp_path_factory.mktemp("perplexity") / "F16.gguf", "llama", metadata, tensors)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def perplexity(path, text, vector=None, chunks=CHUNKS):
    """As llama-perplexity has it: each chunk starts from nothing, and only its second half is scored."""
    losses, first = [], LENGTH // 2
    with pyllm.load(path) as model:
        context = model.context(lora=vector and model.load_control_vector(vector))
        for chunk in np.reshape(model.tokenizer.encode(text)[: chunks * LENGTH], (chunks, LENGTH)):
            context.rewind()
            context.decode(chunk[:first], logits="none")
            logits = context.decode(chunk[first:-1], logits="all")
            logits -= logits.max(-1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), chunk[first + 1 :]])
    return float(np.exp(np.mean(losses)))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_perplexity_is_within_a_percent_of_llama_cpp(f16_file, llama_tool, test_data, kind):
    path, text_file = f16_file.with_stem(kind), test_data / "text" / "eval.txt"
    if path != f16_file:
        run(llama_tool("llama-quantize"), f16_file, path, kind)
    options = ["-c", LENGTH, "-b", LENGTH, "--chunks", CHUNKS, "-t", 2, "--no-warmup", "--no-escape"]
    report = run(llama_tool("llama-perplexity"), "-m", path, "-f", text_file, *options)
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", report)[1])
    ours = perplexity(path, text_file.read_text(encoding="utf-8"))
    print(f"{kind}: {ours:.3f} against {expected:.3f}")
    assert ours == pytest.approx(expected, rel=0.01)


def test_a_control_vector_means_what_it_does_in_llama_cpp(f16_file, llama_tool, test_data):
    direction, text_file = np.random.default_rng(0).normal(0, 1.5, 576).astype(np.float32), test_data / "text/eval.txt"
    vector = write_file(f16_file.with_stem("vector"), "controlvector", {}, {"direction.3": direction})
    options = ["-c", LENGTH, "-b", LENGTH, "--chunks", 1, "-t", 2, "--no-warmup", "--no-escape"]
    report = run(llama_tool("llama-perplexity"), "-m", f16_file, "-f", text_file, "--control-vector", vector, *options)
    expected = pytest.approx(float(re.search(r"Final estimate: PPL = ([\d.]+)", report)[1]), rel=0.005)
    text = text_file.read_text(encoding="utf-8")
    assert perplexity(f16_file, text, vector, 1) == expected != perplexity(f16_file, text, {2: direction}, 1)
