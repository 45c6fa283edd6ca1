"""A tiny model for each kind of memory."""

import warnings

import numpy as np
import pytest

import pyllm

KINDS = {
    "full": "llama",
    "window": "gemma3",
    "latent": "deepseek2-v3",
    "recurrent": "mamba2",
    "token shift": "rwkv6",
    "hybrid": "qwen35",
}
CAUSAL = """
    bailingmoe2 deepseek2-full deepseek2-lite deepseek2-v3 gemma2 gemma3 gemma4 gemma4-moe gpt-oss granite granitemoe
    grok1 grok1-legacy grok2 llama llama-mixtral mamba mamba-falcon mamba2 phi3 phi3-short qwen2 qwen3 qwen35
    qwen35-merged qwen3moe rwkv6 rwkv6qwen2 smallthinker-sigmoid smallthinker-swa
""".split()  # noqa: SIM905
VOCABULARY = 160

each_kind = pytest.mark.parametrize("kind", KINDS)


def load_fixture(test_data, name, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "the architecture does not use|n_ctx=|rows that are not", pyllm.errors.ModelWarning
        )
        return pyllm.load(test_data / "fixtures" / f"{KINDS.get(name, name)}.gguf", **{"threads": 1} | options)


def assert_same_logits(found, expected, label=""):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32), str(label))
