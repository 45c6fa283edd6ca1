import gc
import os
import random
import re
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from pyllm.errors import ArgumentError, Error, ModelFileError, UnsupportedError
from pyllm.formats import F32, TensorType, open_gguf
from pyllm.formats.gguf import leading_architecture

WEIGHTS = {f"tensor.{n}": np.arange(24, dtype=np.float32).reshape(3, 8) + n for n in range(5)}
on_linux = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")


def patch(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))
    return path


def test_the_first_bytes_give_the_whole_architecture_or_none(write_gguf):
    path = write_gguf()
    data, name = path.read_bytes(), open_gguf(path).architecture
    end = data.index(name.encode()) + len(name)
    assert [leading_architecture(data[:size]) for size in range(end + 2)] == [None] * end + [name] * 2
    assert leading_architecture(data.replace(b"general.architecture", b"general.something_or")) is None


def test_every_type_of_the_gguf_package_reads_back(write_gguf):
    # Q8_1 is never stored, and the package has its size wrong.
    sizes = {kind: size for kind, size in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
    generator = np.random.default_rng(0)
    blocks = {kind: generator.integers(256, size=(2, 3, 2 * size), dtype=np.uint8) for kind, (_, size) in sizes.items()}
    path = write_gguf(
        fill=lambda writer: [writer.add_tensor(kind.name, blocks[kind], raw_dtype=kind) for kind in blocks]
    )
    for mapped in (True, False):
        tensors = open_gguf(path, mmap=mapped).tensors
        for kind, data in blocks.items():
            tensor = tensors[kind.name]
            assert tensor.type == TensorType.named(kind.name.lower()) == TensorType(kind.name, kind, *sizes[kind])
            assert (tensor.shape, tensor.nbytes) == ((2, 3, 2 * sizes[kind][0]), data.size)
            assert np.array_equal(tensor.read(), data)
            assert tensor.read().flags.writeable != mapped
    with pytest.raises(UnsupportedError, match="is Q4_K"):
        tensors["Q4_K"].to_float32()


def test_types_refuse_unknown_names_and_partial_blocks():
    with pytest.raises(ArgumentError, match="'q9'"):
        TensorType.named("q9")
    with pytest.raises(ArgumentError, match=r"row of 33 .* Q8_0"):
        TensorType.named("q8_0").row_bytes(33)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_widen_exactly(write_gguf, name):
    kind = gguf.GGMLQuantizationType[name]
    stored = gguf.quantize(np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32), kind)
    path = write_gguf(fill=lambda writer: writer.add_tensor("a", stored, raw_dtype=kind))
    np.testing.assert_array_equal(open_gguf(path).tensors["a"].to_float32(), gguf.dequantize(stored, kind), strict=True)


@pytest.mark.parametrize("version", [2, 3])
def test_values_of_every_type(write_gguf, version):
    scalars = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3}
    scalars |= {"uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.5, "float64": 0.1, "bool": True, "string": "é\0"}

    def fill(writer):
        for name, value in scalars.items():
            getattr(writer, f"add_{name}")(name, value)
        writer.add_array("numbers", [1, -2])
        writer.add_array("nested", [[1], [2, 3]])
        writer.add_token_list([b"", b"caf\xc3\xa9", b"\xe2\x96"])

    path = patch(write_gguf(fill=fill), b"GGUF\3", b"GGUF" + bytes([version]))
    checkpoint = open_gguf(path)
    metadata = checkpoint.metadata
    assert (checkpoint.architecture, checkpoint.format, checkpoint.file_bytes) == ("llama", "gguf", path.stat().st_size)
    assert {name: metadata[name] for name in scalars} == scalars
    assert metadata.array("numbers").tolist() == [1, -2]
    assert [row.tolist() for row in metadata["nested"]] == [[1], [2, 3]]
    assert metadata.strings("tokenizer.ggml.tokens") == ["", "café", "\udce2\udc96"]


def test_a_header_that_takes_many_reads(write_gguf):
    tokens = [f"token {n}" * (n % 7) for n in range(30000)]
    checkpoint = open_gguf(write_gguf(WEIGHTS, lambda writer: writer.add_token_list(tokens)))
    assert checkpoint.metadata.strings("tokenizer.ggml.tokens") == tokens
    assert np.array_equal(checkpoint.tensors["tensor.4"].to_float32(), WEIGHTS["tensor.4"])


def test_custom_alignment_and_long_names(write_gguf):
    weights = {"x" * 300 + name: values for name, values in WEIGHTS.items()}
    tensors = open_gguf(write_gguf(weights, lambda writer: writer.add_custom_alignment(4096))).tensors
    for name, values in weights.items():
        assert (tensors[name].name, tensors[name].type) == (name, F32)
        assert np.array_equal(tensors[name].to_float32(), values)


def test_the_vocabulary_loads_without_the_tensor_data(write_gguf):
    path = write_gguf(WEIGHTS, lambda writer: writer.add_token_list(["a"]))
    os.truncate(path, path.stat().st_size - 5 * 96)
    assert open_gguf(path, tensors=False).metadata.strings("tokenizer.ggml.tokens") == ["a"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(4096), "starts with zeros"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"Entry not found\n", "server's error message"),
        (b"tjgg\3\0\0\0", "GGML"),
        (b"PK\3\4" + bytes(40), "pickled.*save_pretrained"),
        (struct.pack("<Q", 9) + b'{"a": {}}', "safetensors file"),
        (b"\x1b[2J\0\1", r"not a GGUF file.*\\x1b"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\4\0\0\0" + bytes(16), "version 4"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims to have .* tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63), "claims? .*the limit is"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**62), "claims? .*the limit is"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"k", 13), "'k' has the unknown value type 13"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 20, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_named(tmp_path, content, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(content)
    with pytest.raises(Error, match=rf"model\.gguf.*{cause}") as caught:
        open_gguf(path)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("name", "columns", "code", "offset", "cause"),
    [
        (b"tensor.0", 8, 0, 96, "two tensors are named 'tensor.0'"),
        (b"tensor.1", 8, 31, 96, r"'tensor.1'.*retired type Q4_0_4_4 \(id 31\)"),
        (b"tensor.1", 8, 144, 96, r"'tensor.1'.*IQ4_KS, which only ik_llama.cpp has"),
        (b"tensor.1", 8, 200, 96, r"'tensor.1'.*unknown type \(id 200\)"),
        (b"tensor.1", 8, 8, 96, "'tensor.1' has the shape .* Q8_0"),
        (b"tensor.1", 2**63, 0, 96, "'tensor.1' has the shape"),
        (b"tensor.1", 8, 0, 100, "'tensor.1' is not aligned"),
        (b"tensor.1", 8, 0, 64, "'tensor.0' and 'tensor.1' overlap"),
        (b"tensor.1", 8, 0, 2**63, "cut short"),
    ],
)
def test_bad_tensor_entries(write_gguf, name, columns, code, offset, cause):
    entry = struct.Struct("<8sIQQIQ").pack
    path = patch(write_gguf(WEIGHTS), entry(b"tensor.1", 2, 8, 3, 0, 96), entry(name, 2, columns, 3, code, offset))
    with pytest.raises(Error, match=cause):
        open_gguf(path)


def test_bad_keys(write_gguf):
    path = write_gguf(fill=lambda writer: [writer.add_uint32(key, 1) for key in ("key.a", "key.b")])
    with pytest.raises(ModelFileError, match=r"'key\.a' appears twice"):
        open_gguf(patch(path, b"key.b", b"key.a"))
    with pytest.raises(ModelFileError, match=r"'general\.alignment' must be a power of two, not 0"):
        open_gguf(write_gguf(fill=lambda writer: writer.add_uint32("general.alignment", 0)))


def test_a_file_cut_anywhere_says_so(write_gguf):
    path = write_gguf(WEIGHTS, lambda writer: writer.add_token_list(["one", "two"]))
    for size in range(path.stat().st_size - 1, 3, -1):
        os.truncate(path, size)
        with pytest.raises(ModelFileError, match="cut short"):
            open_gguf(path)


def test_random_damage_raises_only_our_errors(write_gguf):
    path = write_gguf(WEIGHTS, lambda writer: writer.add_token_list(["one", "two"]))
    clean, generator, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(1000):
        data = bytearray(clean)
        data[generator.randrange(len(data) - 5 * 96)] = generator.choice([0, 1, 9, 128, 255])
        with path.open("r+b") as file:
            file.write(data)
        try:
            checkpoint = open_gguf(path)
            checkpoint.metadata.strings("tokenizer.ggml.tokens")
            assert all(tensor.read().size == tensor.nbytes for tensor in checkpoint.tensors.values())
        except Error:
            refused += 1
    assert refused > 300


class TestSplitFiles:
    @pytest.fixture
    def parts(self, write_gguf):
        return sorted(write_gguf(WEIGHTS, split_max_tensors=2).parent.glob("model-*-of-00003.gguf"))

    @pytest.mark.parametrize("given", range(3))
    def test_any_part_opens_all(self, parts, given):
        checkpoint = open_gguf(parts[given])
        assert (checkpoint.path, checkpoint.architecture) == (parts[0], "llama")
        assert checkpoint.file_bytes == sum(part.stat().st_size for part in parts)
        np.testing.assert_equal({name: tensor.to_float32() for name, tensor in checkpoint.tensors.items()}, WEIGHTS)

    @pytest.mark.parametrize(
        ("damage", "cause"),
        [
            (lambda parts: parts[1].unlink(), "part 2 of 3 is missing.*00002-of"),
            (lambda parts: os.truncate(parts[2], parts[2].stat().st_size - 1), "00003-of.*cut short"),
            (lambda parts: parts[1].write_bytes(parts[2].read_bytes()), "00002-of.*holds another part"),
            (lambda parts: patch(parts[2], b"tensor.4", b"tensor.0"), "00003-of.*repeats the tensor 'tensor.0'"),
            (lambda parts: patch(parts[0], b"count\5\0\0\0\5", b"count\5\0\0\0\6"), "5 tensors, not 6"),
        ],
    )
    def test_the_bad_part_is_named(self, parts, damage, cause):
        damage(parts)
        with pytest.raises(ModelFileError, match=cause):
            open_gguf(parts[0])
        assert open_gguf(parts[0], tensors=False).architecture == "llama"

    def test_a_renamed_part(self, parts):
        with pytest.raises(ModelFileError, match="one of 3 parts"):
            open_gguf(parts[0].rename(parts[0].with_name("renamed.gguf")))


@on_linux
def test_the_file_is_open_only_while_an_array_needs_it(write_gguf):
    def descriptors():
        return sum(link.resolve() == path for link in Path("/proc/self/fd").iterdir())

    path = write_gguf(WEIGHTS)
    checkpoint = open_gguf(path)
    assert descriptors() == 0
    arrays = [tensor.to_float32() for tensor in checkpoint.tensors.values()]
    del checkpoint
    gc.collect()
    assert descriptors() == 1
    assert np.array_equal(arrays, list(WEIGHTS.values()))
    del arrays
    os.truncate(path, 100)
    with pytest.raises(ModelFileError) as held_traceback:
        open_gguf(path)
    assert descriptors() == 0, held_traceback


@on_linux
def test_release_drops_resident_pages(write_gguf):
    def resident_kilobytes():
        mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return int(re.search(r"Rss: +(\d+)", mapping)[1])

    path = write_gguf({"large": np.ones((1024, 1024), np.float32)})
    tensor = open_gguf(path).tensors["large"]
    values = tensor.to_float32()
    assert values.all() and resident_kilobytes() >= 4096
    tensor.release()
    assert resident_kilobytes() < 64
    assert values.all()


def test_a_file_that_shrinks_after_opening(write_gguf):
    checkpoint = open_gguf(write_gguf(WEIGHTS))
    os.truncate(checkpoint.path, 10)
    with pytest.raises(ModelFileError, match="has changed"):
        checkpoint.tensors["tensor.0"].read()


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(ModelFileError, match="file not found"):
        open_gguf(tmp_path / "absent.gguf")
    with pytest.raises(ModelFileError, match="not a regular file"):
        open_gguf(tmp_path)
