"""`pyllm.quantize`, with its files read by the gguf package."""

import errno
import os
import resource
import tracemalloc
import warnings

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyllm
from pyllm.errors import ArgumentError, CancelledError, ModelFileError, ModelWarning
from pyllm.formats import open_gguf
from pyllm.formats.mixes import MIXES


def types_in(path):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def values_in(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def keys_in(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def logits(source, *options):
    with pyllm.load(source, *options, threads=1) as model:
        return model.context().decode(list(range(20)), logits="all")


@pytest.mark.parametrize("mix", MIXES)
def test_every_mix_is_near_its_source_and_is_what_load_makes(dense, tmp_path, mix):
    written = pyllm.quantize(dense, path := tmp_path / "out.gguf", mix.lower(), allow_no_imatrix=True)
    assert (written.paths, written.nbytes) == ([path], path.stat().st_size)
    assert types_in(path) == {each.name.removesuffix(".weight"): each.type for each in written.tensors}
    expected = "ALL_F32" if mix == "F32" else f"MOSTLY_{mix}"
    assert gguf.LlamaFileType(keys_in(path)["general.file_type"][1]).name == expected
    source, values = values_in(dense), values_in(path)
    for each in written.tensors:
        bits = min(8 * each.nbytes / np.prod(each.shape), 9)
        error = np.linalg.norm(values[each.name] - source[each.name]) / np.linalg.norm(source[each.name])
        assert error < 2.5 * 2**-bits, each
    assert_array_equal(logits(dense, mix), logits(path))


def test_a_mix_spends_its_extra_bits_on_what_every_token_uses(write, tmp_path):
    pyllm.quantize(write(layers=4), path := tmp_path / "dense.gguf", "Q4_K")
    better = {name for name, kind in types_in(path).items() if kind == "Q6_K"}
    assert better == {"output", "blk.0.attn_output", *(f"blk.{n}.attn_{part}" for n in range(4) for part in "kv")}
    pyllm.quantize(write(experts=8, tied=True), path := tmp_path / "experts.gguf", "Q4_K_M")
    for name, kind in types_in(path).items():
        assert kind == ("F32" if name.endswith(("norm", "gate_inp")) else "Q4_K" if name.endswith("exps") else "Q6_K")


def test_metadata_keeps_its_types(write, tmp_path):
    source = tmp_path / "source.gguf"
    reader, writer = gguf.GGUFReader(write()), gguf.GGUFWriter(source, "llama")
    for key, (types, value) in keys_in(reader.data.filename).items():
        if key != "general.architecture":
            writer.add_key_value(key, value, types[0], *types[1:])
    for name in ["uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64", "bool"]:
        getattr(writer, f"add_{name}")(f"test.{name}", 0.1 if name == "float64" else 1)
    writer.add_key_value("test.bytes", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8)
    writer.add_array("test.nested", [[1, 2], [3]])
    writer.add_string("test.text", "naïve\0")
    writer.add_custom_alignment(256)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()

    overrides = {"llama.context_length": "99", "test.int16": -4, "general.name": "mine"}
    pyllm.quantize(source, path := tmp_path / "out.gguf", "Q8_0", overrides=overrides)
    kind = gguf.GGUFValueType
    expected = keys_in(source) | {
        "general.file_type": ([kind.UINT32], 7),
        "general.quantization_version": ([kind.UINT32], 2),
        "general.name": ([kind.STRING], "mine"),
        "llama.context_length": ([kind.UINT32], 99),
        "test.int16": ([kind.INT16], -4),
    }
    del expected["general.alignment"]
    assert keys_in(path) == expected


def test_new_keys_get_the_types_that_readers_want(dense, tmp_path):
    kind = gguf.GGUFValueType
    cases = {
        "llama.rope.scaling.type": ("linear", kind.STRING, "linear"),
        "llama.rope.scaling.factor": (2, kind.FLOAT32, 2),
        "llama.attention.causal": ("1", kind.BOOL, True),
        "tokenizer.ggml.eot_token_id": ("3", kind.UINT32, 3),
        "tokenizer.ggml.add_eos_token": ("false", kind.BOOL, False),
        "general.version": ("2", kind.STRING, "2"),
    }
    pyllm.quantize(
        dense, path := tmp_path / "out.gguf", "Q8_0", overrides={key: case[0] for key, case in cases.items()}
    )
    assert {key: keys_in(path)[key] for key in cases} == {
        key: ([stored], value) for key, (_, stored, value) in cases.items()
    }
    assert 3 in pyllm.load(path).tokenizer.end_ids


def test_the_output_of_a_tied_model_is_its_embedding(write, tmp_path):
    pyllm.quantize(write(tied=True), path := tmp_path / "out.gguf", "Q4_0", tensor_types={"output": "F16"})
    assert types_in(path)["token_embd"] == "F16"


@pytest.mark.parametrize("name", ["llama-lora.gguf", "llama-lora.hf"])
def test_an_adapter_is_sent_to_convert(test_data, tmp_path, name):
    with pytest.raises(ArgumentError, match="is an adapter"):
        pyllm.quantize(test_data / "fixtures" / name, tmp_path / "out.gguf", "Q8_0")


def test_overrides_by_name_and_the_first_counts(dense, tmp_path):
    patterns = {"blk.1.attn_v.weight": "f32", "attn_v": "Q8_0", "blk.0.ffn_*": "iq4_xs", "output": "Q5_0"}
    pyllm.quantize(dense, path := tmp_path / "out.gguf", "Q5_K_S", tensor_types=patterns)
    others = {name: kind for name, kind in types_in(path).items() if kind != "Q5_K" and "norm" not in name}
    named = {"blk.1.attn_v": "F32", "blk.0.attn_v": "Q8_0", "output": "Q5_0"}
    assert others == named | {f"blk.0.ffn_{part}": "IQ4_XS" for part in ("gate", "up", "down")}


@pytest.mark.parametrize(
    ("hidden", "mix", "kind"), [(96, "Q3_K_S", "IQ4_NL"), (96, "Q6_K", "Q8_0"), (40, "Q4_0", "F32")]
)
def test_rows_that_do_not_divide_fall_back_and_say_so(write, tmp_path, hidden, mix, kind):
    with pytest.warns(ModelWarning, match=rf"'blk.0.ffn_down.weight' and 1 more fall back to {kind}"):
        written = pyllm.quantize(write(hidden=hidden), tmp_path / "out.gguf", mix)
    assert {each.name: each.type for each in written.tensors if each.type != each.wanted_type} == {
        f"blk.{block}.ffn_down.weight": kind for block in range(2)
    }


def test_a_size_is_met_closely_and_more_is_better(dense, dense_imatrix, tmp_path):
    exact, errors = logits(dense), []
    for size in 470_000, "600k", "0.9 MB", "1400KiB":
        written = pyllm.quantize(dense, path := tmp_path / "out.gguf", size=size, imatrix=dense_imatrix)
        limit = {"600k": 600_000, "0.9 MB": 900_000, "1400KiB": 1_433_600}.get(size, size)
        assert 0.98 * limit < path.stat().st_size == written.nbytes <= limit
        errors.append(np.abs(logits(path) - exact).mean())
    assert errors == sorted(errors, reverse=True)


def test_a_size_goes_by_the_measured_error(write, tmp_path):
    """Four bits hold one matrix exactly, and the same matrix of the next block has heavy tails."""
    random = np.random.default_rng(0)
    easy, hard = np.tile(np.arange(16, dtype="f4") / 64, (512, 16)), random.standard_t(3, (512, 256)).astype("f4")
    for first, second in (easy, hard), (hard, easy):
        source = write(tensors={"blk.0.ffn_up.weight": first, "blk.1.ffn_up.weight": second})
        written = pyllm.quantize(source, tmp_path / "out.gguf", size="1.1M", dry_run=True)
        sizes = [each.nbytes for each in written.tensors if "ffn_up" in each.name]
        assert (sizes[0] < sizes[1]) == (first is easy) == (sizes[0] <= sizes[1])
    assert not (tmp_path / "out.gguf").exists()


def test_the_smallest_size_is_named(dense, tmp_path):
    with pytest.raises(ArgumentError, match=r"smallest .* without an importance matrix") as caught:
        pyllm.quantize(dense, tmp_path / "out.gguf", size="100K")
    least = int(str(caught.value).split()[-2].replace(",", ""))
    assert pyllm.quantize(dense, tmp_path / "out.gguf", size=least).nbytes == least


def test_parts(dense, tmp_path):
    whole = pyllm.quantize(dense, tmp_path / "whole.gguf", "Q4_0")
    split = pyllm.quantize(dense, tmp_path / "split.gguf", "Q4_0", split_size="200K")
    assert [path.name for path in split.paths] == [f"split-0000{n}-of-00005.gguf" for n in range(1, 6)]
    assert all(sum(each.n_bytes for each in gguf.GGUFReader(path).tensors) <= 200_000 for path in split.paths)
    assert_array_equal(logits(split.paths[2]), logits(whole.paths[0]))
    joined = pyllm.quantize(split.paths[1], tmp_path / "joined.gguf", "Q4_0")
    assert joined.paths[0].read_bytes() == whole.paths[0].read_bytes()
    with pytest.raises(ArgumentError, match="one of the inputs"):
        pyllm.quantize(split.paths[0], tmp_path / "split.gguf", "Q4_0", split_size="200K")


def test_only_a_few_tensors_are_in_memory(write, tmp_path):
    source = write(layers=24)
    tracemalloc.start()
    pyllm.quantize(source, tmp_path / "out.gguf", "BF16")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < source.stat().st_size / 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name a mix"),
        ({"mix": "Q4"}, "must be one of .*Q4_K_M"),
        ({"mix": "q4_0_4_4"}, "retired"),
        ({"mix": "IQ4_KS"}, "only ik_llama.cpp"),
        ({"mix": "IQ1_S"}, "reads but does not write"),
        ({"mix": "IQ2_M"}, "IQ2_S, for tensor .*--allow-no-imatrix"),
        ({"mix": "Q8_0", "tensor_types": {"attn_q": "Q2_K"}}, "without an importance matrix"),
        ({"mix": "Q8_0", "size": "1G"}, "either mix or size"),
        ({"size": "big"}, "a size such as 900M"),
        ({"mix": "Q8_0", "overrides": {"general.file_type": 1}}, "cannot be overridden"),
        ({"size": 0}, "size must be"),
        ({"mix": "Q8_0", "tensor_types": {"attn_w": "Q4_0"}}, "matches 'attn_w'"),
        ({"mix": "Q8_0", "tensor_types": {"attn_norm": "Q4_0"}}, "matches 'attn_norm'"),
        ({"mix": "Q8_0", "tensor_types": {"attn_q": "Q4_K_M"}}, "must be one of"),
        ({"mix": "Q8_0", "imatrix": 3}, "imatrix needs the path"),
        ({"mix": "Q8_0", "progress": "yes"}, "progress must be"),
        ({"mix": "Q8_0", "split": 3}, "no option 'split'"),
    ],
    ids=str,
)
def test_bad_options(dense, tmp_path, options, message):
    with pytest.raises(ArgumentError, match=message):
        pyllm.quantize(dense, tmp_path / "out.gguf", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"mix": "Q4_0"}, {"size": "800K"}], ids=str)
def test_quantizing_twice_needs_a_flag(write, tmp_path, options):
    source = write(types="Q8_0")
    with pytest.raises(ArgumentError, match=r"is Q8_0 already.*--allow-requantize"):
        pyllm.quantize(source, tmp_path / "out.gguf", **options)
    assert pyllm.quantize(source, tmp_path / "out.gguf", allow_requantize=True, **options).bits_per_weight < 5
    assert pyllm.quantize(source, tmp_path / "out.gguf", "F32").bits_per_weight == 32


@pytest.mark.parametrize(
    ("name", "value", "mix", "message"),
    [
        ("blk.1.ffn_up", np.nan, "Q4_K_M", "a NaN or an infinity, in row 7"),
        ("blk.1.ffn_up", -np.inf, "F32", "a NaN or an infinity, in row 7"),
        ("blk.1.ffn_up", 1e6, "F16", "too large for F16, in row 7"),
        ("blk.1.ffn_up", 1e20, "IQ4_XS", "too large for IQ4_XS, in row 7"),
        ("blk.1.ffn_norm", np.nan, "Q8_0", "a NaN or an infinity, in row 0"),
    ],
)
def test_weights_that_cannot_be_held_are_named(write, tmp_path, name, value, mix, message):
    values = np.ones(256 if "norm" in name else (512, 256), np.float32)
    values[7] = value
    source = write(tensors={f"{name}.weight": values})
    with pytest.raises(ModelFileError, match=f"{name}.weight.*{message}"):
        pyllm.quantize(source, tmp_path / "out.gguf", mix)
    assert list(tmp_path.iterdir()) == [source]


def test_no_input_is_overwritten(write, dense_imatrix, tmp_path):
    source, imatrix = write(), tmp_path / "imatrix.gguf"
    imatrix.write_bytes(dense_imatrix.read_bytes())
    (tmp_path / "link.gguf").symlink_to(source)
    (tmp_path / "hard.gguf").hardlink_to(source)
    before = source.read_bytes()
    for name in "model.gguf", "link.gguf", "hard.gguf", "imatrix.gguf", f"../{tmp_path.name}/model.gguf":
        with pytest.raises(ArgumentError, match="one of the inputs"):
            pyllm.quantize(source, tmp_path / name, "Q4_0", imatrix=imatrix)
    assert source.read_bytes() == before
    for output, message in (tmp_path, "is a folder"), (tmp_path / "absent" / "out.gguf", "does not exist"):
        with pytest.raises(ArgumentError, match=message):
            pyllm.quantize(source, output, "Q4_0")


@pytest.mark.parametrize("split_size", [None, "200K"])
@pytest.mark.parametrize("cause", [KeyboardInterrupt, CancelledError, ArgumentError])
def test_a_failure_leaves_what_was_there(dense, tmp_path, split_size, cause):
    (path := tmp_path / "out.gguf").write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def progress(done, total):
        if done > 0.7 * total and cause is KeyboardInterrupt:
            raise KeyboardInterrupt
        if done > 0.7 * total and cause is ArgumentError:  # As good as a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        return cause is not CancelledError or done < 0.7 * total

    try:
        with pytest.raises(cause, match=os.strerror(errno.EFBIG) if cause is ArgumentError else None):
            pyllm.quantize(dense, path, "Q4_0", split_size=split_size, progress=progress)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_progress_reaches_the_total(dense, tmp_path):
    calls = []
    pyllm.quantize(dense, tmp_path / "out.gguf", "Q4_0", progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in open_gguf(dense).tensors.values())
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, total), (total, total))


def test_every_fixture_quantizes_to_what_load_makes(test_data, tmp_path):
    paths = [path for path in sorted((test_data / "fixtures").glob("*.gguf")) if "lora" not in path.name]
    assert len(paths) > 30
    for path in paths:
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            pyllm.quantize(path, output := tmp_path / path.name, "IQ4_NL")
            made, loaded = pyllm.load(output, threads=1), pyllm.load(path, "IQ4_NL", threads=1)
        assert "IQ4_NL" in types_in(output).values(), path.name
        # Half of the early DeepSeek layout is transposed as it loads, and so rounded along the other axis.
        if "blk.0.attn_kv_b" not in types_in(output):
            assert_array_equal(*(model.embed([[5, 6, 7]], pooling="none")[0] for model in (made, loaded)), path.name)
