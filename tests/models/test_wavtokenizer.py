"""WavTokenizer's decoder against llama.cpp's fixture, and against NumPy for the exact GELU."""

import math

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError
from tests.support.forward import random_ids, relative_error
from tests.support.models import write_file


@pytest.fixture
def path(test_data):
    return test_data / "fixtures" / "wavtokenizer-dec.gguf"


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if name.startswith("wav")}
    return keys, {tensor.name: tensor.data for tensor in reader.tensors}


def expected_frames(path, ids):
    keys, weights = contents(path)
    keys = {name.partition(".")[2]: value for name, value in keys.items()}

    def convolve(name, x):
        kernel = np.atleast_3d(weights[f"{name}.weight"])
        reach = kernel.shape[2] // 2
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(reach, reach), (0, 0)]), 2 * reach + 1, axis=0)
        formula = "tck,cik->tc" if name.endswith("dw") else "tik,oik->to"
        return np.einsum(formula, windows, kernel) + weights[f"{name}.bias"].ravel()

    def norm(name, x):
        kind, axes, groups = "layer", 2, 1
        if name.startswith("posnet"):
            kind, axes, groups = "group", (0, 2), keys["attention.group_norm_groups"]
        y = x.reshape(len(x), groups, -1)
        y = (y - y.mean(axes, keepdims=True)) / np.sqrt(
            y.var(axes, keepdims=True) + keys[f"attention.{kind}_norm_epsilon"]
        )
        return y.reshape(x.shape) * weights[f"{name}.weight"].ravel() + weights[f"{name}.bias"].ravel()

    x = convolve("conv1d", weights["token_embd.weight"][ids].astype(float))
    for block in (f"posnet.{index}" for index in range(5)):
        if block == "posnet.2":
            q, k, v = (convolve(f"{block}.attn_{part}", norm(f"{block}.attn_norm", x)) for part in "qkv")
            shares = np.exp(q @ k.T / math.sqrt(x.shape[1]))
            x = x + convolve(f"{block}.attn_output", shares / shares.sum(axis=1, keepdims=True) @ v)
            continue
        y = x
        for half in "12":
            y = norm(f"{block}.norm{half}", y)
            y = convolve(f"{block}.conv{half}", y / (1 + np.exp(-y)))
        x = x + y
    x = norm("token_embd_norm", norm("posnet.5.attn_norm", x))
    for block in (f"convnext.{index}" for index in range(keys["convnext.block_count"])):
        y = convolve(f"{block}.pw1", norm(f"{block}.norm", convolve(f"{block}.dw", x)))
        y = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
        x = x + weights[f"{block}.gamma.weight"] * convolve(f"{block}.pw2", y)
    return convolve("output", norm("output_norm", x))


@pytest.mark.usefixtures("each_backend")
def test_the_fixture_matches_llama_cpp_and_numpy(path):
    expected = np.load(path.with_suffix(".npz"))
    (frames,) = pyllm.load(path, threads=1).embed([expected["tokens"]], normalize=False)
    assert relative_error(frames, expected["embedding"]) < 5e-3
    assert relative_error(frames, expected_frames(path, expected["tokens"])) < 2e-5


def test_sequences_in_a_batch_do_not_mix(path):
    texts = [random_ids(count, 160, seed=count) for count in (1, 2, 9, 70, 5)]
    together = pyllm.load(path, threads=2, batch_size=32).embed(texts)
    model = pyllm.load(path, threads=1)
    assert all(np.array_equal(rows, model.embed(ids)) for rows, ids in zip(together, texts, strict=True))


@pytest.mark.parametrize(("quantize", "limit"), [(None, 2e-5), ("q8_0", 3e-2)])
def test_half_precision_kernels(path, tmp_path, quantize, limit):
    keys, tensors = contents(path)
    tensors |= {name: values.astype(np.float16) for name, values in tensors.items() if values.ndim == 3}
    half, ids = write_file(tmp_path / "half.gguf", "wavtokenizer-dec", keys, tensors), random_ids(20, 160)
    frames = pyllm.load(half, quantize, threads=1).embed(ids, normalize=False)
    assert relative_error(frames, expected_frames(half, ids)) < limit


@pytest.mark.parametrize(
    ("key", "value"), [("attention.group_norm_groups", 7), ("posnet.block_count", 4), ("convnext.embedding_length", 32)]
)
def test_inconsistent_metadata_is_refused(path, key, value):
    with pytest.raises(ArgumentError, match=f"{key}' must be"):
        pyllm.load(path, overrides={f"wavtokenizer-dec.{key}": value})
