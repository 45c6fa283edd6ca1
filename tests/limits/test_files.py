"""A small or a sparse file that claims too much is refused by name, quickly and in little memory."""

import base64
import itertools
import json
import os
import re
import struct
import time
import zipfile
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import pyllm
from pyllm.errors import ArgumentError, ModelFileError, StateFileError, UnsupportedError
from pyllm.formats import Checkpoint, Metadata, open_folder, open_gguf
from pyllm.formats.module_patterns import ModulePatterns
from pyllm.formats.safetensors import read_safetensors
from pyllm.formats.sentence_transformers import with_modules
from pyllm.models.llama import LLAMA
from pyllm.text import Tokenizer
from tests.support.models import write_gguf
from tests.support.vocabulary import VOCAB_SIZE, write_bpe_files, write_vocabulary_gguf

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
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}
TEXTS = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
FRAME = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "x", "type_id": 0}}] * 9000 + TEXTS[:1],
    "pair": TEXTS,
    "special_tokens": {"x": {"id": "x", "ids": [0] * 9000, "tokens": ["a"] * 9000}},
}


def normalizing(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def adding(*texts):
    return {"added_tokens": [{"id": 999, "content": text, **FLAGS} for text in texts]}


def character_map(trie_bytes, rest):
    encoded = base64.b64encode(struct.pack("<I", trie_bytes) + rest).decode()
    return {"type": "Precompiled", "precompiled_charsmap": encoded}


def spacing(number):
    """Two steps that put a new character before each one."""
    split = {"type": "FixedLength", "length": 1}
    return split, {"type": "Metaspace", "replacement": chr(0x4E00 + number), "prepend_scheme": "always"}


TOKENIZERS = {
    "doubling": normalizing(*[DOUBLING] * 40),
    "inserting": normalizing(*[INSERTING] * 40),
    "bytes": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTES] * 40}},
    "spaces": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [x for n in range(40) for x in spacing(n)]}},
    "a doubled prefix": normalizing({"type": "Prepend", "prepend": "a" * 1000}, *[DOUBLING] * 13),
    "a doubled token": normalizing(*[DOUBLING] * 40) | adding("aq"),
    "a long token": normalizing(*[DOUBLING] * 13) | adding("a" * 100_000),
    "many tokens": normalizing(DOUBLING | {"content": "a" * 5000}) | adding(*(f"aa{n}" for n in range(20_000))),
    "a frame": {"post_processor": {"type": "Sequence", "processors": [FRAME]}},
    "a trie": normalizing(character_map(2**32 - 4, bytes(40))),
    "a replacement": normalizing(character_map(1024, bytes(1024) + b"a" * 9999)),
    "unigram": {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["a" * 1_000_000, -1]]}},
    "unigram without an unknown": {"model": {"type": "Unigram", "vocab": [["<unk>", 0], ["a" * 1_000_000, -1]]}},
}
SPELLINGS = {
    "model last": lambda content: json.dumps(dict(sorted(content.items(), key=lambda item: item[0] == "model"))),
    "model first": lambda content: json.dumps(dict(sorted(content.items(), key=lambda item: item[0] != "model"))),
    "escapes": lambda content: re.sub(
        r'(?<=")[anp]', lambda m: f"\\u{ord(m[0]):04x}", SPELLINGS["model first"](content)
    ),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_json_that_would_end_the_process(capped, tmp_path, name):
    path = write_bpe_files(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text()) | TOKENIZERS[name]
    for spell in SPELLINGS.values():
        path.write_text(spell(content))
        with pytest.raises(ModelFileError, match=r"tokenizer\.json.*(the limit|cut short)"):
            capped("pyllm.Tokenizer.load(folder).encode('aé')", folder=tmp_path)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_tokenizer_json_within_the_limits(tmp_path, spelling):
    path = write_bpe_files(tmp_path) / "tokenizer.json"
    path.write_text(SPELLINGS[spelling](json.loads(path.read_text()) | normalizing(DOUBLING)))
    assert Tokenizer.load(tmp_path).encode("qa") == list(b"qaa")


def test_so_would_a_token_that_a_side_file_adds(capped, tmp_path):
    path = write_bpe_files(tmp_path) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | normalizing(*[DOUBLING] * 11)))
    listed = {"added_tokens_decoder": {VOCAB_SIZE: {"content": "a" * 1_000_000, **FLAGS}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(listed))
    with pytest.raises(ModelFileError, match="added tokens could grow beyond the limit"):
        capped("pyllm.Tokenizer.load(folder)", folder=tmp_path)


@pytest.mark.parametrize("name", ["a\0b", "\ud800"], ids=ascii)
def test_a_module_whose_folder_can_have_no_such_name(tmp_path, name):
    paths = {"Transformer": "", "Pooling": name}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelFileError, match="cannot be the name of a file"):
        with_modules(Checkpoint(tmp_path, "safetensors", Metadata({}), {}, 0))


@pytest.mark.parametrize("value", [[[1, 2], [3]], ["a" * 100_000] + ["b"] * 20_000], ids=["ragged", "strings"])
def test_any_hyperparameter_can_be_saved_with_a_state(capped, tmp_path, value):
    code = (
        "c = pyllm.load(path, threads=1).context(); c.decode([1, 2]); c.restore(c.save(), seq=1); result = c.length(1)"
    )
    assert capped(code, path=write_gguf(tmp_path / "m.gguf", layers=1, keys={"other": value})) == 2


@pytest.mark.parametrize(
    ("pattern", "outcome"),
    [
        ("q_proj", 2.0),
        (r"^model.layers.0.self_attn.q_proj", 2.0),
        (r".*layers\.(0|1|2|3)\..*\.[qk]_\w+", 2.0),
        (r"[)*]?(?!k)q_proj", 2.0),
        ("k_proj", 1.0),
        ("(.*)*!", "repeats a group"),
        ("(?x: (.*) *)!", "has flags"),
        (".*" * 20 + "!", "ways"),
        ("(.|.)" * 30 + "!", "ways"),
        (".?" * 60 + "!", "ways"),
        ("a" * 10_001, "more than 10,000 characters"),
        ("a{99999999999999999999}", "must map regexes"),
        ("(" * 4000 + ")" * 4000, "must map regexes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_adapters_regexes(capped, tmp_path, pattern, outcome):
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    down = np.full((8, 64), 1 / 16, np.float32)
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": down.reshape(64, 8)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"alpha_pattern": {pattern: 16}}))
    path = write_gguf(tmp_path / "base", layers=1)
    code = "m = pyllm.load(path, threads=1); result = m.context(lora=m.load_lora(folder, scale)).decode([1, 2, 3])"
    if isinstance(outcome, str):
        with pytest.raises(pyllm.Error, match=f"'alpha_pattern'.*{outcome}"):
            capped(code, path=path, folder=tmp_path, scale=1)
        return
    logits = capped(code, path=path, folder=tmp_path, scale=1)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert np.array_equal(logits, capped(code, path=path, folder=tmp_path, scale=outcome))
    assert not np.array_equal(logits, capped(code, path=path, folder=tmp_path, scale=3 - outcome))


def test_an_adapters_regexes_share_a_limit_of_time(monkeypatch):
    patterns = ModulePatterns(dict.fromkeys("abc", 1), "the file")
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)
    assert patterns.values_for("x.c") == [1]
    with pytest.raises(UnsupportedError, match="more than 10 seconds"):
        [patterns.values_for("x.c") for _ in range(10)]


@pytest.mark.parametrize(("shape", "field"), [(2**40, None), (2, (8, 1)), (2, (10, 99))])
def test_a_trace_that_is_huge_encrypted_or_packed_by_an_unknown_method(capped, tmp_path, shape, field):
    with zipfile.ZipFile(path := tmp_path / "t.npz", "w") as archive, archive.open("a.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (shape,)})
        file.write(bytes(8))
    if field:
        data = bytearray(path.read_bytes())
        data[data.index(b"PK\1\2") + field[0]] = field[1]
        path.write_bytes(data)
    with pytest.raises(ArgumentError, match="not a trace that can be read"):
        capped("from pyllm.debug.recording import Recording; Recording.load(path)", path=path)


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
