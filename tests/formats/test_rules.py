import gguf
import numpy as np
import pytest

from pyllm import formats
from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats import (
    F16,
    F32,
    HuggingFaceTable,
    Metadata,
    StoredTensor,
    TensorType,
    alternating,
    computed,
    integer,
    negative_exp,
    plus_one,
    reordered,
    reshaped,
    split,
    squeezed,
    transposed,
)

SETTINGS = Metadata({"heads": 2})


def counting(*shape):
    values = np.arange(np.prod(shape)).astype(np.float16).reshape(shape)
    return values, StoredTensor("source", F16, shape, lambda: values.view(np.uint8))


def by_head(indices, keys):
    return indices.reshape(keys.integer("heads"), 3, -1).swapaxes(0, 1)


def tiled_value_heads(indices, keys):
    return indices.reshape(keys.integer("key_heads"), -1, keys.integer("size")).swapaxes(0, 1)


def tiled_after_keys(indices, keys):
    start = 2 * keys.integer("key_heads") * keys.integer("size")
    return np.concatenate([indices[:start], tiled_value_heads(indices[start:], keys).ravel()])


def tiled_scalars(indices, keys):
    return indices.reshape(keys.integer("key_heads"), -1).T


FAMILIES = {
    "gemma3": {"blocks": {"self_attn.q_norm": plus_one("attn_q_norm")}},
    "mamba2": {
        "root": "backbone.",
        "keys": {"groups": integer("n_groups")},
        "blocks": {
            "mixer.A_log": negative_exp(reshaped("ssm_a", -1, 1)),
            "mixer.dt_bias": "ssm_dt.bias",
            "mixer.conv1d": squeezed("ssm_conv1d"),
            "mixer.norm": reshaped("ssm_norm", "groups", -1),
        },
    },
    "gpt-oss": {
        "blocks": {
            "mlp.experts.gate_up_proj": transposed(alternating("ffn_gate_exps.weight", "ffn_up_exps.weight")),
            "mlp.experts.gate_up_proj_bias": alternating("ffn_gate_exps.bias", "ffn_up_exps.bias", axis=-1),
            "mlp.experts.down_proj": transposed("ffn_down_exps.weight"),
        }
    },
    "deepseek2-v3": {
        "keys": {"heads": integer("num_attention_heads"), "rank": integer("kv_lora_rank"), "v": integer("v_head_dim")},
        "blocks": {
            "self_attn.kv_b_proj": reshaped(
                split(transposed("attn_k_b"), "attn_v_b", sizes=[-1, "v"]), "heads", -1, "rank"
            )
        },
    },
    "qwen35": {
        "keys": {"key_heads": integer("linear_num_key_heads"), "size": integer("linear_value_head_dim")},
        "blocks": {
            "linear_attn.A_log": reordered(negative_exp("ssm_a"), tiled_scalars),
            "linear_attn.in_proj_z": reordered("attn_gate", tiled_value_heads),
            "linear_attn.conv1d": squeezed(reordered("ssm_conv1d", tiled_after_keys)),
            "linear_attn.out_proj": reordered("ssm_out", tiled_value_heads, axis=-1),
        },
    },
    "t5": {
        "block_names": {"encoder.block": "enc.blk", "decoder.block": "dec.blk"},
        "blocks": {"layer.0.layer_norm": "attn_norm", "layer.1.layer_norm": "ffn_norm"},
        "stack_blocks": {"decoder.block": {"layer.1.layer_norm": "cross_attn_norm", "layer.2.layer_norm": "ffn_norm"}},
    },
}


@pytest.mark.parametrize(
    ("name", "count"),
    [("gemma3", 6), ("mamba2", 15), ("gpt-oss", 15), ("deepseek2-v3", 6), ("qwen35", 12), ("t5", 12)],
)
def test_rules_give_the_converters_tensors(test_data, name, count):
    folder = test_data / "fixtures" / f"{name}.hf"
    model_types = {formats.read_config(folder)["model_type"]: {}}
    table = HuggingFaceTable(architecture="test", model_types=model_types, **FAMILIES[name])
    ours = {name: tensor for name, tensor in formats.open_folder(folder, table).tensors.items() if "blk." in name}
    theirs = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder.with_suffix(".gguf")).tensors}
    assert len(ours) == count
    for key, tensor in ours.items():
        np.testing.assert_allclose(tensor.to_float32(), theirs[key], rtol=3e-7 if "ssm_a" in key else 0, strict=True)


@pytest.mark.parametrize(
    ("rule", "shape", "expected"),
    [
        (transposed("a"), (2, 3, 4), lambda x: {"a": x.transpose(0, 2, 1)}),
        (transposed("a"), (3,), lambda x: {"a": x}),
        (squeezed("a"), (1, 1, 4), lambda x: {"a": x[0]}),
        (split("a", None, "b", sizes=["heads", 1, -1]), (7, 2), lambda x: {"a": x[:2], "b": x[3:]}),
        (split("a", "b", sizes=[-1, lambda keys: keys["heads"]]), (7,), lambda x: {"a": x[:5], "b": x[5:]}),
        (split("a", "b", axis=-1), (3, 4), lambda x: {"a": x[:, :2], "b": x[:, 2:]}),
        (alternating("a", "b"), (2, 4, 3), lambda x: {"a": x[:, [0, 2]], "b": x[:, [1, 3]]}),
        (reordered("a", by_head), (6, 2), lambda x: {"a": x[[0, 3, 1, 4, 2, 5]]}),
        (reordered("a", by_head), (6,), lambda x: {"a": x[[0, 3, 1, 4, 2, 5]]}),
        (reordered("a", by_head, axis=-1), (2, 6), lambda x: {"a": x[:, [0, 3, 1, 4, 2, 5]]}),
    ],
)
def test_moving_keeps_the_type(rule, shape, expected):
    values, tensor = counting(*shape)
    results = rule(tensor, SETTINGS)
    assert {result.type for result in results.values()} == {F16}
    np.testing.assert_equal({name: result.to_float32() for name, result in results.items()}, expected(values))


def test_computing_is_in_float32():
    values, tensor = counting(3, 1024)
    result = plus_one("a")(tensor, SETTINGS)["a"]
    assert result.type == F32 and np.array_equal(result.to_float32(), values.astype(int) + 1)

    def first_rows(values, keys):
        return values[: keys["heads"]]

    assert np.array_equal(computed("a", first_rows, ["heads", 1024])(tensor, SETTINGS)["a"].to_float32(), values[:2])
    with pytest.raises(ModelFileError, match=r"'source'.*gives \(2, 1024\)"):
        computed("a", first_rows)(tensor, SETTINGS)["a"].read()


def test_nothing_is_read_until_it_is_wanted():
    tensor = StoredTensor("source", F16, (12, 1, 4), lambda: pytest.fail("read"))
    rule = squeezed(reordered(split(plus_one("a"), transposed(reshaped(alternating("b", "c"), -1, 3))), by_head))
    assert {name: result.shape for name, result in rule(tensor, SETTINGS).items()} == {
        "a": (6, 4),
        "b": (4, 3),
        "c": (4, 3),
    }


@pytest.mark.parametrize(
    "rule",
    [
        reshaped("a", "heads", -1),
        reshaped("a", 0, -1),
        split("a", "b"),
        split("a", "b", sizes=[2, 2]),
        split("a", "b", sizes=[5, -1]),
        split("a", axis=2),
        alternating("a", "b"),
        reordered("a", by_head),
        reordered("a", lambda indices, keys: indices // 2),
    ],
)
def test_wrong_shapes_are_refused_at_once(rule):
    with pytest.raises(ModelFileError, match=r"'source' is F16 \(5, 3\)"):
        rule(counting(5, 3)[1], SETTINGS)


def test_the_columns_of_blocks_stay_together():
    with pytest.raises(UnsupportedError, match="'source' is Q8_0"):
        transposed("a")(StoredTensor("source", TensorType.named("Q8_0"), (32, 32), lambda: None), SETTINGS)
