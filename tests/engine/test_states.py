"""Saving a sequence and restoring it."""

import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, StateError, StateFileError, UnsupportedError
from tests.support.adapters import factors_for, write_adapter
from tests.support.forward import random_ids, relative_error
from tests.support.memories import CAUSAL, VOCABULARY, assert_same_logits, load_fixture
from tests.support.models import PAGE_BYTES
from tests.support.states import pack_state, unpack_state

IDS = random_ids(140, VOCABULARY)
RELEASED = Path(__file__).with_name("states")


def saved(model, length=130, **options):
    with model.context(**options) as context:
        context.decode(IDS[:length])
        return context.save()


def assert_refused(model, state, cause, kind=StateFileError, **options):
    with model.context(**options) as context:
        context.decode(IDS[:5])
        used = context.used_bytes
        with pytest.raises(kind, match=cause):
            context.restore(state)
        assert (context.tokens(), context.used_bytes) == (IDS[:5], used)
        assert_same_logits(context.decode(IDS[5:7]), model.context(**options).decode(IDS[:7]))


@pytest.mark.parametrize("name", CAUSAL)
def test_a_restored_sequence_goes_on_as_it_would_have(test_data, name):
    model = load_fixture(test_data, name, n_ctx=140, kv_type="q4_0" if len(name) % 2 else "f16")
    expected, state = model.context().decode(IDS, logits="all"), saved(model)
    read = []
    context = model.context(
        n_ctx=150, batch_size=7, on_eval=lambda seen: read.extend(seen.positions), eval_names="token_embd"
    )
    context.restore(state, seq=3)
    assert (context.tokens(3), context.save(seq=3)) == (IDS[:130], state)
    assert_same_logits(context.decode(IDS[130:], 3, "all"), expected[130:])
    assert read == list(range(130, 140))
    context.rewind(3, 20)
    assert_same_logits(context.decode(IDS[20:22], 3, "all"), expected[20:22])


def test_in_a_new_process(path, model, tmp_path):
    context = model.context()
    context.decode(IDS[:130])
    context.save(tmp_path / "a state")
    code = """
import pyllm, sys
context = pyllm.load(sys.argv[1]).context()
context.restore("~/a state")
print(context.decode([7]).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", code, path], env=os.environ | {"HOME": str(tmp_path)})
    assert printed.decode().strip() == str(context.decode([7]).tolist())


def test_a_decoder_is_saved_with_its_input(test_data):
    model = load_fixture(test_data, "t5")
    context, other = model.context(), model.context()
    context.encode(IDS[:70])
    for ids in ([0, 5, 9], [4], [8]):
        other.restore(context.save(), 1)
        assert_same_logits(other.decode(ids, 1), context.decode(ids))
    other.restore(context.save(seq=9), 1)
    assert other.used_bytes == 0
    with pytest.raises(StateError, match="call encode"):
        other.decode([0], 1)


def test_embeddings_stay_what_they_were(write):
    model = pyllm.load(write(keys={"attention.sliding_window": 8}), threads=1)
    context, other = model.context(), model.context()
    context.decode(np.ones((100, 64), np.float32))
    other.restore(bytearray(context.save()))
    assert_same_logits(other.decode([1]), context.decode([1]))
    with pytest.raises(UnsupportedError, match="embedding"):
        other.rewind(0, 5)


def test_a_folder_and_its_gguf_are_one_model(test_data):
    gguf, folder = load_fixture(test_data, "qwen3"), pyllm.load(test_data / "fixtures/qwen3.hf", threads=1)
    (context := folder.context()).restore(saved(gguf))
    assert relative_error(context.decode(IDS[130:]), gguf.context().decode(IDS)) < 1e-3


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*.state")), ids=lambda file: file.stem)
def test_states_of_every_release_still_open(test_data, file):
    """Each holds 70 tokens of a fixture, and is named for the format's version, that fixture and its cache types."""
    _, name, *types = file.stem.split(".")
    model = load_fixture(test_data, name, kv_type=tuple(types))
    (context := model.context()).restore(file)
    tokens = [index * index % VOCABULARY for index in range(70)]
    assert context.tokens() == tokens
    assert unpack_state(context.save())[1] == unpack_state(file.read_bytes())[1]
    # Another instruction set may have rounded a key the other way.
    assert relative_error(context.decode([1, 2]), model.context().decode([*tokens, 1, 2])) < 5e-3


def test_what_belongs_elsewhere_is_refused(model, path, write, tmp_path):
    state = saved(model)
    assert_refused(pyllm.load(write(seed=1)), state, "another model, 'model.gguf': its tensor 'token_embd.weight'")
    assert_refused(pyllm.load(write("granite")), state, "its architecture is 'llama'")
    assert_refused(pyllm.load(write(layers=3)), state, "'block_count' is 2, and not 3")
    assert_refused(pyllm.load(path, "q8_0"), state, "another type")
    assert_refused(pyllm.load(path, overrides={"llama.attention.sliding_window": 300}), state, "sliding_window")
    assert_refused(model, state, "other RoPE settings.*rope_freq_base", rope_freq_base=501)
    assert_refused(model, state, "other RoPE settings", rope_scale=2)
    assert_refused(model, state, r"\['F16', 'F16'\].*\['F16', 'Q8_0'\]", kv_type=("f16", "q8_0"))
    assert_refused(model, state, "130 tokens, which exceeds n_ctx=129", ContextFullError, n_ctx=129)
    assert_refused(model, state, "cache_bytes", ContextFullError, cache_bytes=3 * PAGE_BYTES)
    model.context(rope_freq_base=500).restore(state)

    first, second = (write_adapter(tmp_path / f"{seed}.gguf", factors_for(path, seed)) for seed in (0, 1))
    adapted = saved(model, lora=model.load_lora(first, 0.5))
    assert_refused(model, adapted, "'0.gguf' at scale 0.5, and this context has no adapter")
    assert_refused(model, adapted, "at scale 1", lora=model.load_lora(first))
    assert_refused(model, adapted, "'1.gguf'", lora=model.load_lora(second, 0.5))
    model.context(lora=model.load_lora(first, 0.5)).restore(adapted)


def test_other_factors_and_inexact_keys_are_refused(test_data):
    phi = load_fixture(test_data, "phi3")
    assert_refused(phi, saved(phi, 9), "LongRoPE", n_ctx=32)
    exact, inexact = (load_fixture(test_data, "latent", exact=flag) for flag in (True, False))
    assert_refused(exact, saved(inexact), "exact=False")
    inexact.context().restore(saved(exact))


def test_damage_is_refused_by_cause(model, path, tmp_path):
    state, chance = saved(model), random.Random(0)
    header, body = unpack_state(state)
    for size in (0, 5, 31, 32, 200, len(state) - 1):
        assert_refused(model, state[:size], "cut short")
    for place in (*range(8, 33), *chance.sample(range(33, len(state)), 20), len(state) - 1):
        assert_refused(model, state[:place] + bytes([state[place] ^ 4]) + state[place + 1 :], "corrupted")
    assert_refused(model, state + b"\n", "appended")
    assert_refused(model, pack_state(header, body, version=2), "version 2.*newer")
    assert_refused(model, path, "model.gguf' is not a sequence that pyllm saved")
    assert_refused(model, tmp_path / "absent", "not found")
    assert_refused(model, tmp_path, "not a regular file")
    for bad in (None, 3, "", "a\0"):
        assert_refused(model, bad, "path", ArgumentError)


def test_a_right_checksum_over_nonsense_is_refused(model):
    header, body = unpack_state(saved(model))
    for text in (b"[]", b"{", b"\xff", b"[" * 100_000, b"{}"):
        assert_refused(model, pack_state(text, body), "damaged")
    for key in header:
        for value in (None, "x", [[]], {"name": 1}, -1, 7, 1e999):
            if key != "exact":
                assert_refused(model, pack_state(header | {key: value}, body), None)
    assert_refused(model, pack_state(header, body[:-1]), "less than")
    assert_refused(model, pack_state(header, body + b"1"), "more than")
    assert_refused(model, pack_state(header, b"\xff\xff\xff\x7f" + body[4:]), "outside the vocabulary")
    assert_refused(model, pack_state(header, body[:520] + b"\1" + body[521:]), "position 1")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    (target := tmp_path / "state").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StateFileError if isinstance(error, OSError) else KeyboardInterrupt):
        model.context().save(target)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("state", b"old")]


def test_saving_keeps_links_and_permissions(model, tmp_path):
    target, link, context = tmp_path / "private", tmp_path / "link", model.context()
    target.touch(0o600)
    link.symlink_to(target)
    context.save(str(link))
    assert (link.is_symlink(), target.stat().st_mode & 0o777, target.read_bytes()) == (True, 0o600, context.save())
    os.mkfifo(tmp_path / "pipe")
    for bad in (tmp_path / "absent/state", tmp_path, tmp_path / "pipe"):
        with pytest.raises(StateFileError, match="cannot write"):
            context.save(bad)


def test_a_setting_for_each_layer_is_part_of_the_model(test_data):
    data = saved(load_fixture(test_data, "gemma3"), 3)
    overrides = {"gemma3.attention.sliding_window_pattern": [False] + [True] * 5}
    with pytest.raises(StateFileError, match="sliding_window_pattern"):
        load_fixture(test_data, "gemma3", overrides=overrides).context().restore(data)


@pytest.mark.parametrize("name", ["folder/", "\ud800"])
def test_a_path_that_cannot_be_a_file(model, tmp_path, name):
    with pytest.raises(ArgumentError, match="path of a file"):
        model.context().save(f"{tmp_path}/{name}")
    assert not list(tmp_path.iterdir())


def test_a_call_that_finds_no_room_keeps_the_snapshots_that_nothing_could_replace(test_data):
    model = load_fixture(test_data, "mamba2")
    (probe := model.context()).decode([1])
    context = model.context(cache_bytes=10 * probe.used_bytes)
    context.decode(np.ones((10, model._network.input_width), np.float32))
    context.decode(IDS[:12])
    with pytest.raises(ContextFullError):
        context.decode_batch({seq: [1] for seq in range(1, 30)})
    context.rewind(0, 15)
    assert context.length() == 15
