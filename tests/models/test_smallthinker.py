"""SmallThinker against llama.cpp's outputs, and against NumPy where llama.cpp departs from the model."""

import numpy as np
import pytest

import pyllm
from tests.support.blocks import Blocks, softmax
from tests.support.forward import random_ids, relative_error
from tests.support.layouts.smallthinker import write_folder
from tests.support.variants import Contents, all_logits

IDS = random_ids(40, 160)


@pytest.fixture
def contents(test_data):
    return Contents.read(test_data / "fixtures/smallthinker-swa.gguf")


def numpy_logits(contents, windows, bases):
    """A window or a base of 0 means none."""
    model = Blocks(contents)
    x = model.weights["token_embd"][IDS]
    for layer, (window, base) in enumerate(zip(windows, bases, strict=True)):
        block = f"blk.{layer}"
        logits = model.linear(f"{block}.ffn_gate_inp", x)
        shares = softmax(logits) if contents.keys["expert_gating_func"] == 1 else 1 / (1 + np.exp(-logits))
        h, frequencies = model.norm(f"{block}.attn_norm", x), model.frequencies(base) if base else 0
        x = x + model.attention(block, h, frequencies, scale=model.head_size**-0.5, window=window or np.inf)
        x = x + model.experts(block, model.norm(f"{block}.ffn_norm", x), shares, lambda gate: np.maximum(gate, 0))
    return model.output(x)


@pytest.mark.parametrize("name", ["smallthinker-sigmoid", "smallthinker-swa"])
def test_fixtures(test_data, name):
    expected = np.load(test_data / f"fixtures/{name}.npz")
    logits = all_logits(test_data / f"fixtures/{name}.gguf", expected["tokens"])
    assert relative_error(logits, expected["logits"]) < 2e-5


def test_a_sequence_longer_than_the_window(test_data):
    expected = np.load(test_data / "fixtures/smallthinker-swa.long.npz")
    logits = all_logits(test_data / "fixtures/smallthinker-swa.gguf", expected["tokens"])
    assert relative_error(logits[expected["positions"]], expected["logits"]) < 2e-5


@pytest.mark.parametrize(
    ("keys", "windows", "bases"),
    [
        ({"attention.sliding_window": 8}, [0, 8, 8, 8, 0], [0, 500, 500, 500, 0]),
        ({"attention.sliding_window": 8, "block_count": 4}, [0, 8, 8, 8], [0, 500, 500, 500]),
        ({"attention.sliding_window": 0}, [0] * 5, [500] * 5),
        ({"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0}, [0] * 5, [0, 50, 500, 50, 0]),
    ],
)
def test_windows_and_rope(contents, tmp_path, keys, windows, bases):
    extra = [name for name in contents.tensors if name.startswith(f"blk.{len(windows)}.")]
    contents = contents.edited(keys, dict.fromkeys([*extra, "output.weight"]))
    assert relative_error(all_logits(contents.write(tmp_path), IDS), numpy_logits(contents, windows, bases)) < 2e-5


@pytest.mark.parametrize(
    ("slides", "rotates", "applies_softmax"),
    [([0, 1, 1, 1, 0], [0, 1, 1, 1, 0], True), ([0] * 5, [1] * 5, False), ([1, 0, 0, 1, 1], [1, 1, 0, 0, 1], True)],
)
def test_folders_follow_their_layouts(contents, tmp_path, slides, rotates, applies_softmax):
    layouts = {"sliding_window_layout": slides, "rope_layout": rotates}
    write_folder(contents, tmp_path, moe_primary_router_apply_softmax=applies_softmax, **layouts)
    contents = contents.edited({"expert_gating_func": 1 if applies_softmax else 2})
    expected = numpy_logits(contents, 8 * np.array(slides), 500 * np.array(rotates))
    assert relative_error(all_logits(tmp_path, IDS), expected) < 2e-5


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"moe_enable_secondary_experts": True}, "moe_enable_secondary_experts"),
        ({"moe_enable_early_router": False}, "moe_enable_early_router"),
        ({"rope_layout": [1, 0]}, "rope.layers"),
        ({"moe_num_active_primary_experts": 9}, "expert_used_count"),
    ],
)
def test_bad_settings_are_named(contents, tmp_path, settings, named):
    with pytest.raises(pyllm.Error, match=named):
        pyllm.load(write_folder(contents, tmp_path, **settings))
