"""Mistral's windows, and the architecture mistral3, against tiny models from transformers."""

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import UnsupportedError
from tests.support.checkpoints import save_random, torch_model
from tests.support.forward import random_ids, relative_error
from tests.support.variants import SIZES, Contents, all_logits, edit_config

IDS = random_ids(70, 96)
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 12}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4, "beta_fast": 2.0, "beta_slow": 0.1}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}


def saved_logits(transformers, folder, model_type, **settings):
    return save_random(transformers, folder, model_type, ids=IDS, **SIZES | settings)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 9}),
        ("mistral", {"sliding_window": 9, "is_causal": False}),
        ("ministral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"sliding_window": 9}),
        ("ministral3", {"rope_parameters": YARN}),
        ("ministral3", {"rope_parameters": YARN | {"mscale": 0.5}, "sliding_window": 9}),
        ("ministral3", {"rope_parameters": YARN, "is_causal": False}),
    ],
)
def test_folders_and_their_gguf_form(transformers, tmp_path, model_type, settings):
    expected = saved_logits(transformers, tmp_path, model_type, **settings)
    assert relative_error(all_logits(tmp_path, IDS), expected) < 2e-5
    assert relative_error(all_logits(Contents.converted(tmp_path).write(tmp_path), IDS), expected) < 2e-5


def test_a_gguf_file_without_the_key_has_no_window(transformers, tmp_path):
    expected = saved_logits(transformers, tmp_path, "mistral", sliding_window=None)
    edit_config(tmp_path, sliding_window=9)
    path = Contents.converted(tmp_path, "attention.sliding_window").write(tmp_path)
    assert relative_error(all_logits(path, IDS), expected) < 2e-5


@pytest.mark.parametrize("weight", [1.0, 0.5, 0.0])
def test_gguf_gives_yarns_magnitude_by_the_log_multiplier(transformers, tmp_path, weight):
    expected = saved_logits(transformers, tmp_path, "ministral3", rope_parameters=YARN | {"mscale_all_dim": weight})
    contents = Contents.converted(tmp_path, "rope.scaling.attn_factor", "attention.temperature_length")
    path = contents.edited({"rope.scaling.yarn_log_multiplier": weight}).write(tmp_path)
    assert relative_error(all_logits(path, IDS), expected) < 2e-5


@pytest.mark.parametrize(
    ("text", "tied"),
    [({"model_type": "mistral", "sliding_window": None}, False), ({"model_type": "ministral3"}, True)],
)
def test_a_multimodal_checkpoint_gives_its_text_model(transformers, tmp_path, text, tied):
    text = SIZES | text | ({"rope_parameters": YARN} if text["model_type"] == "ministral3" else {})
    settings = {"text_config": text, "vision_config": VISION, "tie_word_embeddings": tied}
    expected = save_random(transformers, tmp_path, "mistral3", "AutoModelForImageTextToText", ids=IDS, **settings)
    assert relative_error(all_logits(tmp_path, IDS), expected) < 2e-5

    edit_config(tmp_path, text_config=text | {"model_type": "mistral4"})
    with pytest.raises(UnsupportedError, match="mistral4"):
        pyllm.load(tmp_path)


def test_q8_0_costs_what_its_rounding_costs_in_transformers(transformers, tmp_path):
    import torch

    def rounded(values):
        kind = gguf.GGMLQuantizationType.Q8_0
        return torch.tensor(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))

    exact = saved_logits(transformers, tmp_path, "ministral3", rope_parameters=YARN)
    model = torch_model(transformers, tmp_path)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.copy_(rounded(module.weight))
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    logits = pyllm.load(tmp_path, "q8_0", threads=1).context().decode(IDS, logits="all")
    assert np.std(logits - exact) < 1.5 * np.std(model(torch.tensor([IDS])).logits[0].numpy() - exact)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_the_temperature_follows_positions_however_tokens_arrive(transformers, tmp_path, quantize):
    saved_logits(transformers, tmp_path, "ministral3", rope_parameters=YARN)
    with pyllm.load(tmp_path, quantize, threads=1) as model:
        context = model.context()
        whole = context.decode(IDS, logits="all")
        context.rewind(seq=0, length=11)
        pieces = [context.decode(IDS[start:stop], logits="all") for start, stop in [(11, 12), (12, 13), (13, 70)]]
        assert np.array_equal(np.concatenate(pieces), whole[11:])
