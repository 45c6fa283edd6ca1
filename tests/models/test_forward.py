"""Each architecture against logits that were computed some other way."""

import numpy as np
import pytest

from tests.support.forward import expected_logits, random_ids, relative_error
from tests.support.models import write_gguf
from tests.support.variants import all_logits

pytestmark = pytest.mark.usefixtures("each_backend")

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
WINDOW = {"attention.sliding_window": 7}
DEFAULTED = [
    "vocab_size",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "rope.freq_base",
]

CASES = {
    "llama": {},
    "tied": {"tied": True},
    "biases": {"biases": True},
    "odd sizes": {"width": 50, "hidden": 37, "heads": 3, "kv_heads": 1, "head_size": 10},
    "per-layer sizes": {"heads": [4, 6], "kv_heads": [1, 3], "hidden": [32, 80]},
    "missing keys": {"kv_heads": 4, "keys": dict.fromkeys(DEFAULTED)},
    "partial rope": {"keys": {"rope.dimension_count": 6}},
    "linear": {"keys": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
    "factor without a type": {"keys": {"rope.scaling.factor": 4.0}},
    "factor with the type none": {"keys": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}},
    "yarn": {"keys": YARN},
    "yarn settings": {"keys": YARN | {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 0.8}},
    "llama 3": {"tensors": {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}},
    "window": {"keys": WINDOW},
    "window list": {"keys": WINDOW | {"attention.sliding_window_pattern": [False, True]}},
    "window period": {"layers": 4, "keys": WINDOW | {"attention.sliding_window_pattern": 3}},
    "mixtral": {"experts": 5},
    "granite": {"architecture": "granite", "biases": True},
    "granite without scales": {
        "architecture": "granite",
        "keys": {"embedding_scale": None, "residual_scale": 0.0, "attention.scale": 0.0},
    },
    "granite without rope": {"architecture": "granite", "keys": {"rope.scaling.finetuned": False}},
    "granitemoe": {"architecture": "granitemoe", "experts": 8, "keys": {"expert_used_count": 3}},
    "granitemoe keeps rope": {"architecture": "granitemoe", "keys": {"rope.scaling.finetuned": False}},
    "shared expert": {"architecture": "granitemoe", "shared_hidden": 48},
    "merged experts": {"architecture": "granitemoe", "merged_experts": True},
}


@pytest.mark.parametrize("case", CASES)
def test_generated_models_match_numpy(tmp_path, case):
    path, ids = write_gguf(tmp_path / "model.gguf", vocabulary=False, **CASES[case]), random_ids(70)
    assert relative_error(all_logits(path, ids), expected_logits(path, ids)) < 2e-5


@pytest.mark.parametrize(
    ("types", "kv_type", "limit"),
    [
        ("F32", "f16", 1e-3),
        (["F16", "BF16"], "f32", 2e-5),
        # These products round their inputs to 8 bits.
        (["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"], "f32", 2e-2),
        (["Q4_K", "Q5_K", "Q6_K"], "f32", 2e-2),
    ],
)
def test_narrower_types_stay_close_to_numpy(tmp_path, types, kv_type, limit):
    path = write_gguf(tmp_path / "model.gguf", vocabulary=False, width=256, hidden=256, head_size=64, types=types)
    ids = random_ids(12)
    assert relative_error(all_logits(path, ids, kv_type), expected_logits(path, ids)) < limit


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["llama", "llama-mixtral", "granite", "granitemoe"])
def test_fixtures_match_llama_cpp(test_data, name, suffix):
    expected = np.load(test_data / "fixtures" / f"{name}.npz")
    logits = all_logits(test_data / "fixtures" / f"{name}.{suffix}", expected["tokens"])
    assert relative_error(logits, expected["logits"]) < 2e-5
