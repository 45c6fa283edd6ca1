"""A small or a sparse file that claims too much is refused by name, quickly and in little memory."""

import json
import os
import struct
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from pyllm.errors import ModelFileError, StateFileError
from pyllm.formats import open_folder, open_gguf
from pyllm.formats.safetensors import read_safetensors
from pyllm.models.llama import LLAMA
from pyllm.text import Tokenizer
from tests.support.models import write_gguf
from tests.support.vocabulary import write_bpe_files, write_vocabulary_gguf

HUGE = 1 << 31


def sparse(path, start, size=HUGE):
    """Zeros follow, which are valid as empty strings, arrays and entries."""
    path.write_bytes(start)
    os.truncate(path, max(size, len(start)))
    return path


def header(tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def named(name, layout, *values):
    return struct.pack(f"<Q{len(name)}s{layout}", len(name), name, *values)


GGUF = {
    "keys, and the limit": header(keys=2**40),
    "tensors, and the limit": header(tensors=2**18 + 1),
    "a name of 200,000,000 bytes": header() + struct.pack("<Q", 200_000_000),
    "header claims 1,073,741,869 bytes": header() + named(b"k", "IQ", 8, 2**30),
    "30,000,000 strings": header() + named(b"k", "IIQ", 9, 8, 30_000_000),
    "200,000,000 numbers": header() + named(b"k", "IIQ", 9, 0, 200_000_000),
    "400,000 nested arrays": header() + named(b"k", "IIQIQ", 9, 9, 200_000, 9, 200_000),
    "limit is 8 levels": header() + named(b"k", "I", 9) + struct.pack("<IQ", 9, 1) * 9999,
    "4294967295 dimensions": header(1, 0) + named(b"t", "I", 2**32 - 1),
    "which F32 cannot have": header(1, 0) + named(b"t", "I2QIQ", 2, 2**32, 2**32, 0, 0),  # Its size is 0 in 64 bits.
    "is cut short": header(1, 0) + named(b"t", "IQIQ", 1, 8, 0, 2**64 - 32),  # So is its end.
}


@pytest.mark.parametrize("cause", GGUF)
def test_gguf(capped, tmp_path, cause):
    with pytest.raises(ModelFileError, match=cause):
        capped("pyllm.load(path)", path=sparse(tmp_path / "m.gguf", GGUF[cause]))


@pytest.mark.parametrize(
    "key", ["block_count", "embedding_length", "attention.head_count", "attention.key_length", "expert_count"]
)
def test_sizes_that_no_tensor_bears_out(capped, tmp_path, key):
    with pytest.raises(ModelFileError):
        capped("pyllm.load(path, threads=1)", path=write_gguf(tmp_path / "m.gguf", keys={key: 2**31 - 2}))


def safetensors(text):
    return struct.pack("<Q", len(text)) + text


SAFETENSORS = {
    "not a safetensors file": lambda: struct.pack("<Q", 2**30) + b"{",
    "more than the limit of 4,194,304": lambda: safetensors(b'{"a":[' + b"[]," * 3_000_000 + b"0]}"),
    "not valid JSON": lambda: safetensors(b'{"a":' + b"[" * 999_999),
    "wrong for F32": lambda: safetensors(b'{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}'),
}


@pytest.mark.parametrize("cause", SAFETENSORS)
def test_safetensors(capped, tmp_path, cause):
    path = sparse(tmp_path / "model.safetensors", SAFETENSORS[cause]())
    with pytest.raises(ModelFileError, match=cause):
        capped("pyllm.formats.safetensors.read_safetensors([path])", path=path)


def test_an_empty_tensor_may_claim_any_offset(tmp_path):
    (tmp_path / "g").write_bytes(header(1, 0) + named(b"t", "IQIQ", 1, 0, 0, 2**64 - 32))
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [2**63 - 1] * 2}
    (tmp_path / "s").write_bytes(safetensors(json.dumps({"t": entry}).encode()))
    for tensors in open_gguf(tmp_path / "g").tensors, read_safetensors([tmp_path / "s"]):
        assert tensors["t"].read().size == 0


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (struct.pack("<i", 2**31 - 1), "limit of 262,144 entries"),
        (struct.pack("<i", 99_999), "two entries named ''"),
        (struct.pack("<ii", 1, 2**30), "a name of 1,073,741,824 bytes"),
        (struct.pack("<iiii", 1, 0, 1, 2**30), "cut short"),
    ],
)
def test_importance_matrices(capped, tmp_path, start, cause):
    with pytest.raises(ModelFileError, match=cause):
        capped("pyllm.Imatrix.load(path)", path=sparse(tmp_path / "imatrix.dat", start))


@pytest.mark.parametrize(
    ("header_bytes", "cause"), [(2**30, "its header has 1,073,741,824 bytes"), (2**32 - 1, "is cut short")]
)
def test_states(capped, tmp_path, header_bytes, cause):
    fields = struct.pack("<8sIIQI", b"PYLLMSEQ", 1, header_bytes, 0, 0)
    path = sparse(tmp_path / "state", fields + struct.pack("<I", zlib.crc32(fields)), 32 + 2**30)
    with pytest.raises(StateFileError, match=cause):
        capped("pyllm.load(model, threads=1).context().restore(path)", model=write_gguf(tmp_path / "m.gguf"), path=path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer.model", "chat_template.jinja"])
def test_side_files_that_are_huge_or_endless(capped, tmp_path, name):
    write_bpe_files(tmp_path)
    if name == "tokenizer.model":
        (tmp_path / "tokenizer.json").unlink()
    sparse(tmp_path / name, b"{")
    with pytest.raises(ModelFileError, match=f"{name}' has 2,147,483,648 bytes, and the limit"):
        capped("pyllm.Tokenizer.load(folder)", folder=tmp_path)
    (tmp_path / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(ModelFileError, match=f"{name}' is not a regular file"):
        capped("pyllm.Tokenizer.load(folder)", folder=tmp_path)


def test_json_with_too_many_values(capped, tmp_path):
    (tmp_path / "config.json").write_text('{"a":[' + "{}," * 10_000_000 + "0]}")
    with pytest.raises(ModelFileError, match=r"config\.json' holds more than the limit"):
        capped("pyllm.load(folder)", folder=tmp_path)


@pytest.mark.parametrize("kind", ["llama", "t5", "rwkv"])
@pytest.mark.parametrize(
    ("tokens", "cause"),
    [(["a" * 1_000_000], "token of 1,000,000 characters"), (["a" * size for size in range(2, 1600)], "long tokens")],
    ids=["one", "many"],
)
def test_long_tokens(capped, tmp_path, kind, tokens, cause):
    metadata = {"tokenizer.ggml.model": kind, "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *tokens]}
    with pytest.raises(ModelFileError, match=cause):
        capped("pyllm.Tokenizer.load(path)", path=write_vocabulary_gguf(tmp_path / "m.gguf", metadata))


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
INSERTING = {"type": "Replace", "pattern": {"Regex": "x?"}, "content": "a"}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 40}},
        {"normalizer": {"type": "Sequence", "normalizers": [INSERTING] * 40}},
        {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTES] * 40}},
        {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["a" * 1_000_000, -1]]}},
        {"model": {"type": "Unigram", "vocab": [["<unk>", 0], ["a" * 1_000_000, -1]]}},
    ],
)
def test_a_tokenizer_json_that_would_end_the_process(capped, tmp_path, change):
    path = write_bpe_files(tmp_path) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelFileError, match=r"tokenizer\.json.*the limit"):
        capped("pyllm.Tokenizer.load(folder).encode('aé')", folder=tmp_path)


def test_an_unknown_token_that_ends_a_turn_and_cannot_be_spelled(tmp_path):
    tokens = {"tokenizer.ggml.tokens": ["<unk>", "▁", "a"], "tokenizer.ggml.token_type": [2, 1, 1]}
    metadata = tokens | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.eos_token_id": 0}
    tokenizer = Tokenizer.load(write_vocabulary_gguf(tmp_path / "m.gguf", metadata))
    assert tokenizer.encode("a") == [1, 2]
    with pytest.raises(ModelFileError, match="only the control token '<unk>'"):
        tokenizer.encode("b")


def test_an_end_token_that_is_not_utf8(tmp_path):
    tokens = {"tokenizer.ggml.tokens": ["<unk>", "▁", "a", "<end?>"], "tokenizer.ggml.token_type": [2, 1, 1, 1]}
    metadata = tokens | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.eos_token_id": 3}
    path = write_vocabulary_gguf(tmp_path / "m.gguf", metadata)
    path.write_bytes(path.read_bytes().replace(b"<end?>", b"<end\x88>"))
    tokenizer = Tokenizer.load(path)
    assert (tokenizer.encode("a"), tokenizer.end_ids) == ([1, 2], {3})


@pytest.fixture
def sharded(tmp_path):
    """A function from a shard's name to a folder whose index has it. The weights are outside the folder."""
    folder = tmp_path / "snapshots" / "commit"
    folder.mkdir(parents=True)
    save_file({"model.embed_tokens.weight": np.ones((4, 16), np.float32)}, tmp_path / "blob.safetensors")
    config = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))

    def with_shard(name):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
        return folder

    return with_shard


@pytest.mark.parametrize("start", ["../../", "{}/", "..\\..\\", "C:", "a/../../../", "./", "\0"])
def test_shards_cannot_leave_the_folder(sharded, tmp_path, start):
    with pytest.raises(ModelFileError, match="not a safetensors file in the same folder"):
        open_folder(sharded(start.format(tmp_path) + "blob.safetensors"), LLAMA)


def test_shards_may_be_links_as_in_the_hubs_cache(sharded):
    folder = sharded("shard.safetensors")
    (folder / "shard.safetensors").symlink_to("../../blob.safetensors")
    assert open_folder(folder, LLAMA).tensors["token_embd.weight"].to_float32().sum() == 64
