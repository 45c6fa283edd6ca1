import json
import os
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from pyllm.errors import Error, ModelFileError, UnsupportedError
from pyllm.formats import BF16, F16, F32, open_folder
from pyllm.models.granite import GRANITE, GRANITE_MOE
from pyllm.models.llama import LLAMA

EMBEDDING = "model.embed_tokens.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w1.weight"


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def values_of(checkpoint):
    return {name: tensor.to_float32() for name, tensor in checkpoint.tensors.items()}


def write_raw(folder, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize(
    ("name", "table"), [("llama", LLAMA), ("llama-mixtral", LLAMA), ("granite", GRANITE), ("granitemoe", GRANITE_MOE)]
)
def test_a_folder_equals_its_converted_file(test_data, name, table, mapped):
    checkpoint = open_folder(test_data / "fixtures" / f"{name}.hf", table, mmap=mapped)
    converted = gguf.GGUFReader(test_data / "fixtures" / f"{name}.gguf")
    prefix = converted.fields["general.architecture"].contents() + "."
    expected = {key: field.contents() for key, field in converted.fields.items() if key.startswith(prefix)}
    # For Granite the converter leaves these to their defaults.
    expected = {f"{prefix}attention.key_length": 16, f"{prefix}attention.value_length": 16} | expected
    assert {key: value for key, value in checkpoint.metadata.items() if not key.startswith("general.")} == expected
    assert checkpoint.tensors.keys() == {tensor.name for tensor in converted.tensors}
    for tensor in converted.tensors:
        ours = checkpoint.tensors[tensor.name]
        assert (ours.name, ours.type.code, ours.shape) == (tensor.name, tensor.tensor_type, tensor.data.shape)
        if tensor.name == "rope_freqs.weight":
            np.testing.assert_allclose(ours.to_float32(), tensor.data, rtol=3e-7)
        else:
            assert ours.read().flags.c_contiguous and ours.read().tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize(
    ("settings", "head"), [({}, [0, 4, 1, 5, 2, 6, 3, 7]), ({"partial_rotary_factor": 0.5}, [0, 2, 1, 3, 4, 5, 6, 7])]
)
def test_rotary_pairs_become_neighbours(write_folder, settings, head):
    weight, bias = counting(16, 16, dtype=np.float16), counting(8, dtype=np.float16)
    layer = "model.layers.11.self_attn"
    folder = write_folder({f"{layer}.q_proj.weight": weight, f"{layer}.k_proj.bias": bias}, **settings)
    tensors = open_folder(folder, LLAMA).tensors
    query, key = tensors["blk.11.attn_q.weight"], tensors["blk.11.attn_k.bias"]
    assert (query.type, key.type) == (F16, F32)
    assert np.array_equal(query.to_float32(), weight[head + [8 + row for row in head]])
    assert key.to_float32().tolist() == head


def test_experts_stack_in_numeric_order(write_folder):
    experts = counting(12, 3, 16)
    folder = write_folder({EXPERT.format(n): expert for n, expert in enumerate(experts)}, model_type="mixtral")
    assert np.array_equal(values_of(open_folder(folder, LLAMA))["blk.0.ffn_gate_exps.weight"], experts)


def test_granites_shared_matrix_splits_and_its_router_widens(write_folder):
    fused = counting(6, 16, dtype=np.float16)
    tensors = {"shared_mlp.input_linear": fused, "block_sparse_moe.router.layer": fused}
    tensors = {f"model.layers.0.{name}.weight": values for name, values in tensors.items()}
    checkpoint = open_folder(
        write_folder(tensors, model_type="granitemoeshared", shared_intermediate_size=3), GRANITE_MOE
    )
    values = values_of(checkpoint)
    assert np.array_equal(
        [values["blk.0.ffn_gate_shexp.weight"], values["blk.0.ffn_up_shexp.weight"]], np.split(fused, 2)
    )
    assert checkpoint.tensors["blk.0.ffn_gate_inp.weight"].type == F32
    assert checkpoint.metadata["granitemoe.expert_shared_feed_forward_length"] == 3


def test_unlisted_tensors_stay_and_junk_goes(write_folder):
    tensors = {"model.value_head.weight": counting(2, 2), "model.layers.0.self_attn.rotary_emb.inv_freq": counting(4)}
    assert set(open_folder(write_folder(tensors), LLAMA).tensors) == {"token_embd.weight", "model.value_head.weight"}


def test_tied_embeddings_may_be_stored_under_either_name(write_folder):
    folder = write_folder({EMBEDDING: None, "lm_head.weight": counting(4, 16)})
    np.testing.assert_equal(values_of(open_folder(folder, LLAMA)), {"token_embd.weight": counting(4, 16)})


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({EXPERT.format(0): counting(2, 2), EXPERT.format(2): counting(2, 2)}, "experts.1.w1.weight' is missing"),
        ({EXPERT.format(0): counting(2, 2), EXPERT.format(1): counting(3, 2)}, r"experts.1.w1.weight' is F32 \(3, 2\)"),
        ({"model.layers.0.self_attn.q_proj.weight": counting(12, 16)}, "q_proj.*heads of 8"),
        ({"model.layers.0.mlp.experts.gate_up_proj": counting(2, 3, 16)}, "gate_up_proj.*2 matrices"),
        ({"embed_tokens.weight": counting(4, 16)}, "both stand for 'token_embd.weight'"),
        ({"model.norm.weight": counting(16, dtype=np.uint8)}, "'model.norm.weight'.*'U8'"),
    ],
)
def test_bad_tensors_are_named(write_folder, tensors, cause):
    with pytest.raises(Error, match=cause):
        open_folder(write_folder(tensors), LLAMA)


class TestShards:
    @pytest.fixture
    def folder(self, write_folder):
        folder = write_folder()
        (folder / "model.safetensors").rename(folder / "one.safetensors")
        save_file({"model.norm.weight": counting(16)}, folder / "two.safetensors")
        save_file({"model.norm.weight": -counting(16)}, folder / "consolidated.safetensors")
        self.index(folder, "two.safetensors")
        return folder

    def index(self, folder, shard, **more):
        weight_map = {EMBEDDING: "one.safetensors", "model.norm.weight": shard, **more}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    def test_only_the_listed_shards_are_read(self, folder):
        checkpoint = open_folder(folder, LLAMA)
        np.testing.assert_equal(values_of(checkpoint), {"token_embd.weight": 1, "output_norm.weight": counting(16)})
        assert checkpoint.file_bytes == sum((folder / f"{name}.safetensors").stat().st_size for name in ("one", "two"))

    @pytest.mark.parametrize("shard", ["../two.safetensors", "/two.safetensors", "..\\two.safetensors", "..", 2])
    def test_a_shard_cannot_leave_the_folder(self, folder, shard):
        self.index(folder, shard)
        with pytest.raises(ModelFileError, match="in the same folder"):
            open_folder(folder, LLAMA)

    def test_a_bad_shard_is_named(self, folder):
        self.index(folder, "two.safetensors", other="consolidated.safetensors")
        with pytest.raises(ModelFileError, match=r"two\.safetensors' repeats the tensor 'model\.norm\.weight'"):
            open_folder(folder, LLAMA)
        for size, part in [(-1, "tensor data"), (-80, "header")]:
            os.truncate(folder / "two.safetensors", (folder / "two.safetensors").stat().st_size + size)
            with pytest.raises(ModelFileError, match=rf"two\.safetensors' is cut short.*{part}"):
                open_folder(folder, LLAMA)
        (folder / "two.safetensors").unlink()
        with pytest.raises(ModelFileError, match=r"file not found.*two\.safetensors"):
            open_folder(folder, LLAMA)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"{broken", "not valid JSON"),
        (b"[]", "not a safetensors file"),
        (b'{"a": {}, "a": {}}', "two entries named 'a'"),
        ({"a": 1}, "'a' lacks"),
        ({"a": ENTRY | {"shape": [-2, -1]}}, "'a' has an invalid shape"),
        ({"a": ENTRY | {"shape": [3]}}, "'a' has 8 bytes"),
        ({"a": ENTRY, "b": ENTRY}, "overlap"),
    ],
)
def test_bad_headers(write_folder, header, cause):
    with pytest.raises(ModelFileError, match=cause):
        open_folder(write_raw(write_folder(), header, bytes(8)), LLAMA)


@pytest.mark.parametrize("padding", range(2))
def test_bfloat16_is_aligned_wherever_it_lies(write_folder, padding):
    header = json.dumps({EMBEDDING: {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}}) + " " * padding
    folder = write_raw(write_folder(), header.encode(), bytes.fromhex("c03f 00c0"))
    tensor = open_folder(folder, LLAMA).tensors["token_embd.weight"]
    assert tensor.type == BF16 and tensor.read().ctypes.data % 2 == 0
    assert tensor.to_float32().tolist() == [[1.5, -2.0]]


def test_folders_without_safetensors(write_folder):
    folder = write_folder()
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelFileError, match="Git LFS pointer"):
        open_folder(folder, LLAMA)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelFileError, match="has no weights"):
        open_folder(folder, LLAMA)
    (folder / "pytorch_model-00001-of-00002.bin").touch()
    with pytest.raises(UnsupportedError, match=r"pickled.*save_pretrained"):
        open_folder(folder, LLAMA)


@pytest.mark.parametrize(("model_type", "table"), [("mixtral", LLAMA), ("granitemoeshared", GRANITE_MOE)])
def test_both_forms_that_transformers_saves_agree(transformers, tmp_path, model_type, table):
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 6, "shared_intermediate_size": 4}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes, **counts)
    )
    model.bfloat16().save_pretrained(tmp_path / "original")
    model.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size=2000)
    original, fused = (values_of(open_folder(tmp_path / name, table)) for name in ("original", "fused"))
    np.testing.assert_equal(fused, original)
    assert all(name.startswith(("blk.0.", "token_embd.", "output")) for name in fused)
    assert sum(values.size for values in fused.values()) == model.num_parameters()
