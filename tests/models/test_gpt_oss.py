import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError
from tests.support import checkpoints
from tests.support.checkpoints import ROTARY, edit_folder, edited_gguf, error, fixture_error, save_random, torch_logits
from tests.support.variants import all_logits

SETTINGS = ROTARY | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
def test_fixture(test_data, each_backend, suffix):
    assert fixture_error(test_data, "gpt-oss", test_data / f"fixtures/gpt-oss.{suffix}") < 2e-5


def test_yarn_is_not_truncated_unless_the_file_says_so(test_data, transformers, tmp_path):
    folder = test_data / "fixtures/quirks/gpt-oss-untruncated.hf"
    path, expected = folder.with_suffix(".gguf"), torch_logits(transformers, folder)
    early = edited_gguf(path, tmp_path / "early.gguf", {"rope.scaling.yarn_truncate": None})
    for source in (folder, path, early):
        assert error(source, expected) < 2e-5
    assert error(early, all_logits(path, checkpoints.IDS, rope_scale=2), rope_scale=2) == 0


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        ({"swiglu_limit": 0.8, "swiglu_alpha": 1.1, "rope_parameters": YARN}, ["layer_types"]),
        ({"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}, ["rope_parameters"]),
    ],
)
def test_variants_match_transformers(transformers, tmp_path, settings, left_out):
    expected = save_random(transformers, tmp_path, "gpt_oss", **SETTINGS, **settings)
    assert error(edit_folder(tmp_path, dict.fromkeys(left_out)), expected) < 2e-5


def test_the_default_limit_clamps_both_halves(test_data, transformers, tmp_path):
    def magnified(tensors):
        parts = ("gate_up_proj", "ffn_gate_exps.weight", "ffn_up_exps.weight")
        return {name: tensor * (8 if name.endswith(parts) else 1) for name, tensor in tensors.items()}

    folder = edit_folder(checkpoints.copy_folder(test_data / "fixtures/gpt-oss.hf", tmp_path), tensors=magnified)
    path = edited_gguf(test_data / "fixtures/gpt-oss.gguf", tmp_path / "model.gguf", tensors=magnified)
    assert error(path, torch_logits(transformers, folder)) < 2e-5


def test_mxfp4_experts_in_both_formats(test_data, transformers, each_backend, tmp_path):
    random, packed, plain, blocks = np.random.default_rng(0), {}, {}, {}
    for layer in range(3):
        prefix = f"model.layers.{layer}.mlp.experts"
        for name, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
            rows = 64 * len(parts)
            codes = random.integers(16, size=(8, rows, 2, 32), dtype=np.uint8)
            codes[..., 5] |= 6  # With a large code in each block, the gguf package finds the same scales.
            scales = random.integers(121, 124, size=(8, rows, 2), dtype=np.uint8)
            values = np.ldexp(E2M1[codes], scales[..., None].astype(int) - 127).reshape(8, rows, 64)
            bias = {f"{prefix}.{name}_bias": random.normal(0, 0.3, (8, rows)).astype(np.float32)}
            plain |= bias | {f"{prefix}.{name}": values.swapaxes(1, 2)}
            packed[f"{prefix}.{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            packed[f"{prefix}.{name}_scales"] = scales
            for first, part in enumerate(parts):
                stored = gguf.quantize(values[:, first :: len(parts)], gguf.GGMLQuantizationType.MXFP4)
                blocks[f"blk.{layer}.ffn_{part}_exps.weight"] = (stored, "MXFP4")
                blocks[f"blk.{layer}.ffn_{part}_exps.bias"] = bias[f"{prefix}.{name}_bias"][:, first :: len(parts)]

    folder = checkpoints.copy_folder(test_data / "fixtures/gpt-oss.hf", tmp_path)
    expected = torch_logits(transformers, edit_folder(folder, {"intermediate_size": 64}, lambda old: old | plain))
    edit_folder(
        folder,
        {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}},
        lambda old: {name: old[name] for name in old if not name.endswith("_proj")} | packed,
    )
    keys = {"expert_feed_forward_length": 64}
    path = edited_gguf(test_data / "fixtures/gpt-oss.gguf", tmp_path / "model.gguf", keys, lambda old: old | blocks)
    logits = all_logits(folder, checkpoints.IDS)
    np.testing.assert_array_equal(logits, all_logits(path, checkpoints.IDS))
    # These products round their inputs to 8 bits, which can change a token's experts.
    assert np.median(np.abs(logits - expected).max(axis=1)) < 1e-2 * np.ptp(expected)


@pytest.mark.parametrize(
    ("key", "value"), [("attention.sliding_window", None), ("rope.freq_base_swa", 7.0), ("expert_used_count", 9)]
)
def test_inconsistent_metadata(test_data, tmp_path, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures/gpt-oss.gguf", tmp_path / "model.gguf", {key: value}))
