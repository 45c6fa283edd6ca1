import numpy as np
import pytest

import pyllm
from tests.support.checkpoints import IDS, ROTARY, edit_folder, error, fixture_error, save_random, torch_logits
from tests.support.forward import relative_error


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["phi3", "phi3-short"])
def test_fixtures(test_data, each_backend, name, suffix):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.{suffix}") < 2e-5


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
def test_the_window_applies_as_in_transformers(test_data, transformers, suffix):
    expected = torch_logits(transformers, test_data / "fixtures/quirks/phi3-window.hf")
    assert error(test_data / f"fixtures/quirks/phi3-window.{suffix}", expected) < 2e-5


def test_each_context_chooses_its_own_factors(test_data, transformers):
    """transformers chooses by the length of the sequence, and this model's original length is 32."""
    short, long = (torch_logits(transformers, test_data / "fixtures/phi3.hf", IDS[:count])[:20] for count in (32, 33))
    assert relative_error(short, long) > 1e-2
    model = pyllm.load(test_data / "fixtures/phi3.gguf", threads=1, kv_type="f32")
    for n_ctx, expected in [(32, short), (33, long), (20, short), (None, long)]:
        assert relative_error(model.context(n_ctx=n_ctx).decode(IDS[:20], logits="all"), expected) < 2e-5


@pytest.mark.parametrize(
    "settings",
    [{"sliding_window": None}, {"tie_word_embeddings": True, "partial_rotary_factor": 0.75, "sliding_window": 262144}],
    ids=["phi-4", "phi-4-mini"],
)
def test_variants_match_transformers(transformers, tmp_path, settings):
    expected = save_random(transformers, tmp_path, "phi3", **ROTARY, **settings)
    assert error(tmp_path, expected) < 2e-5


@pytest.mark.parametrize("kind", ["longrope", "su"])
def test_the_published_spelling_of_the_factors(transformers, tmp_path, kind):
    factors = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(1, 9, 8).tolist()}
    settings = {"original_max_position_embeddings": 16, "rope_parameters": factors | {"rope_type": "longrope"}}
    expected = save_random(transformers, tmp_path, "phi3", **ROTARY, **settings)
    edit_folder(tmp_path, {"rope_parameters": None, "rope_theta": 10000.0, "rope_scaling": factors | {"type": kind}})
    assert error(tmp_path, expected) < 2e-5
