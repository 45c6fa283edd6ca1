"""The backend's host code, by what the emulator counts: copies, waits, launches, memory, and failures of every call."""

import gc
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyllm
from pyllm.errors import DeviceError, ModelWarning, OutOfMemoryError
from pyllm.samplers import Dist, Penalties, Temperature, TopK, TopP
from tests.cuda.emulator import OUT_OF_MEMORY, UNKNOWN_ERROR, emulator, installed
from tests.support.forward import random_ids
from tests.support.models import write_gguf

SIZES = {"vocabulary": False, "width": 32, "hidden": 64, "heads": 2, "kv_heads": 1}
IDS = random_ids(300, 32)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("host") / "model.gguf", **SIZES, vocab_size=512, layers=4)


@pytest.fixture(autouse=True)
def nothing_leaks():
    gc.collect()
    before = emulator.counters()
    yield
    gc.collect()
    assert (emulator.counters() - before).held == {}


def counted(action, *arguments, **options):
    before = emulator.counters()
    action(*arguments, **options)
    return emulator.counters() - before


def test_a_sampled_step_is_one_replay_and_one_wait_and_copies_back_only_its_token(path):
    chain = pyllm.SamplerChain([Penalties(repeat=1.1), TopK(40), TopP(0.9), Temperature(0.8), Dist(seed=1)])
    with pyllm.load(path, device="cuda:0") as model:
        context = model.context()
        for ids in (IDS[:5], [1], [2]):
            context.sample(ids, chain)
        step = counted(context.sample, [3], chain)
        assert counted(context.decode, [3]).bytes_to_host >= 4 * 512
    # The token twice, with the sampler's state, its count and the flags for faults.
    assert step.bytes_to_host <= 40
    assert (step.graph_launches, step.kernel_launches, step.synchronisations, step.allocations) == (1, 1, 1, 0)


def test_generation_copies_back_only_its_tokens(path):
    with pyllm.load(path, device="cuda:0") as model:
        assert counted(model.generate, IDS[:9], max_tokens=10, seed=1, ignore_eos=True).bytes_to_host <= 40 * 10


def test_only_the_residual_goes_from_one_gpu_to_the_next(path):
    with pyllm.load(path, device="cuda", tensor_split=[1, 1]) as model:
        # With its norm, and RoPE's table.
        assert counted(model.context().decode, IDS[:10]).bytes_between_devices == 10 * 4 * (32 + 32 + 16)


def test_the_batches_of_a_prompt_overlap_on_two_gpus(path):
    with pyllm.load(path, device="cuda", tensor_split=[2, 3], batch_size=16) as model:
        context = model.context()
        context.decode(IDS[:256])
        context.rewind(0, 0)
        together = counted(context.decode, IDS[:256])
        context.rewind(0, 0)
        in_turn = counted(lambda: [context.decode(ids) for ids in np.split(np.array(IDS[:256]), 16)])
    assert in_turn.overlap <= 1 < together.overlap
    assert in_turn.clock - together.clock > 0.9 * together.busy[1]


@pytest.mark.parametrize("error", [UNKNOWN_ERROR, OUT_OF_MEMORY])
def test_any_call_can_fail_in_a_load(tmp_path, error):
    path, victims = write_gguf(tmp_path / "model.gguf", **SIZES, vocab_size=32, layers=1), set()
    before = emulator.counters()
    for number in itertools.count(1):
        with emulator.failing_call(number, error) as victim:
            try:
                pyllm.load(path, device="cuda:0", threads=1).close()
            except (DeviceError, OutOfMemoryError) as failure:
                assert re.search("(?i)cuda", str(failure))
                victims.add(victim())
        assert (emulator.counters() - before).held == {}, victim()
        if not victim():
            break
    assert {"cudaMalloc", "cudaMallocHost", "cudaMemcpyAsync", "cudaLaunchKernelEx"} <= victims


def test_any_call_can_fail_in_a_step_and_the_context_is_as_it_was(tmp_path):
    path, victims = write_gguf(tmp_path / "model.gguf", **SIZES, vocab_size=32, layers=2), set()
    survived = set()
    with pyllm.load(path, device="cuda", tensor_split=[1, 2], threads=1, batch_size=1) as model:
        expected = model.context().decode(IDS[:3])
        for number in itertools.count(1):
            with model.context() as context:
                context.decode(IDS[:1])
                context.fork(0, 1)
                with emulator.failing_call(number) as victim:
                    try:
                        found = context.decode(IDS[1:3])
                        survived.add(victim())
                    except DeviceError:
                        victims.add(victim())
                        assert context.length() == 1
                        found = context.decode(IDS[1:3])
            np.testing.assert_array_equal(found, expected, victim())
            if not victim():
                break
    assert {"cudaMemcpyPeerAsync", "cudaGraphLaunch", "cudaStreamSynchronize"} <= victims
    assert {"cudaStreamBeginCapture", "cudaStreamEndCapture", "cudaGraphInstantiate"} <= survived


def test_graphs_can_be_turned_off(path, monkeypatch):
    monkeypatch.setenv("PYLLM_CUDA_GRAPHS", "0")
    with pyllm.load(path, device="cuda:0") as model:
        assert counted(model.generate, IDS[:3], max_tokens=5, **GREEDY).graph_launches == 0


def test_a_deep_sequence_keeps_its_bits_beside_a_prompt(path):
    """Attention is split over spans for the first, and not for the second."""
    with pyllm.load(path, device="cuda:0", n_ctx=256) as model:
        context = model.context()
        expected = context.decode(IDS[:200], logits="all")
        context.rewind(0, 199)
        found = context.decode_batch({1: IDS[:140], 0: IDS[199:200], 2: IDS[:1]})
    np.testing.assert_array_equal(np.concatenate(list(found.values())), expected[[139, 199, 0]])


def test_a_fork_gets_a_clear_error(path):
    code = f"""
import os, pyllm
model = pyllm.load({str(path)!r}, device="cuda:0")
if os.fork() == 0:
    try:
        model.generate([1], max_tokens=1)
    except pyllm.errors.DeviceError as error:
        model.close()
        print(error)
else:
    assert os.wait()[1] == 0
    model.generate([1], max_tokens=1)
"""
    assert "spawn" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def with_free_memory(*sizes):
    used = emulator.counters().bytes_in_use
    return emulator.configured(devices=len(sizes), memory=[size + taken for size, taken in zip(sizes, used)])  # noqa: B905


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """2 MB of weights in each of 8 layers, and 4 KB of cache for each token."""
    sizes = {"width": 256, "hidden": 512, "heads": 4, "kv_heads": 2, "layers": 8, "vocab_size": 32}
    return write_gguf(tmp_path_factory.mktemp("host") / "large.gguf", **SIZES | sizes)


def test_a_model_that_does_not_fit_says_what_would(large):
    options = {"device": "cuda", "n_ctx": 64, "batch_size": 8}
    with with_free_memory(12 << 20):
        with pytest.raises(OutOfMemoryError, match=r"needs [\d.]+ MiB on cuda:0, where 12.0 MiB is free") as caught:
            pyllm.load(large, **options)
        count = int(re.search(r"n_gpu_layers=(\d+)", str(caught.value))[1])
        with pyllm.load(large, **options, n_gpu_layers=count) as model:
            model.generate(IDS[:2], max_tokens=2, **GREEDY)
        with pytest.raises(OutOfMemoryError):
            pyllm.load(large, **options, n_gpu_layers=count + 1)


def test_auto_fits_fewer_layers_beside_a_larger_cache(large, monkeypatch):
    monkeypatch.delenv("PYLLM_DEVICE")

    def layers_on_gpus(n_ctx):
        with pyllm.load(large, n_ctx=n_ctx, batch_size=8, overrides={"llama.context_length": 1 << 20}) as model:
            placement = model.placement()
        assert all(use.weight_bytes + use.cache_bytes + use.buffer_bytes < 16 << 20 for use in placement.gpus)
        return sum(layer.device != "cpu" for layer in placement.layers if layer.name.startswith("blk"))

    with with_free_memory(16 << 20, 16 << 20):
        assert layers_on_gpus(64) == 8
    with with_free_memory(12 << 20):
        assert 8 > layers_on_gpus(64) > layers_on_gpus(4096) > 0
    with with_free_memory(6 << 20), pytest.warns(ModelWarning, match="no layer fits"):
        pyllm.load(large, n_ctx=64, batch_size=4096, overrides={"llama.context_length": 64})


def test_auto_names_the_context_at_which_everything_fits(large, monkeypatch):
    monkeypatch.delenv("PYLLM_DEVICE")
    options = {"batch_size": 8, "overrides": {"llama.context_length": 1 << 17}}
    with with_free_memory(60 << 20), pytest.warns(ModelWarning, match="all of it fits") as caught:
        pyllm.load(large, **options).close()
        n_ctx = int(re.search(r"n_ctx=(\d+)", str(caught[0].message))[1])
        with pyllm.load(large, n_ctx=n_ctx, **options) as model:
            assert {layer.device for layer in model.placement().layers} == {"cuda:0"}


def test_pages_are_allocated_together_in_whole_pages_of_the_driver(tmp_path):
    sizes = {"head_size": 128, "heads": 3, "kv_heads": 3, "layers": 4, "vocab_size": 32}  # A page takes 3/8 of 2 MiB.
    with pyllm.load(write_gguf(tmp_path / "model.gguf", **SIZES | sizes), device="cuda:0", kv_type="f32") as model:
        context = model.context(batch_size=1)
        context.decode([1])
        context.remove(0)
        taken = [sum(counted(context.decode, [1], seq).bytes_in_use) for seq in range(17)]
    assert taken == [0] * 8 + [6 << 20] + [0] * 7 + [6 << 20]


def test_a_cache_that_outgrows_the_gpu_says_so_and_gives_its_pages_back(path):
    with pyllm.load(path, device="cuda:0", cache_bytes=1 << 30) as model:
        context = model.context()
        expected = context.decode(IDS[:200])
        context.rewind(0, 0)
        other = model.context()
        other.decode(IDS[:2])
        before = emulator.counters()
        with with_free_memory(20_000), pytest.raises(OutOfMemoryError, match=r"needed for one more page.*use fewer"):
            other.decode(IDS[2:200])
        assert (emulator.counters() - before).held == {}
        np.testing.assert_array_equal(other.decode(IDS[2:200]), expected)


def refusal(folder, **variables):
    code = "import pyllm\ntry: pyllm.load('model.gguf', device='cuda')\nexcept pyllm.errors.DeviceError as e: print(e)"
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout


def test_what_is_missing_is_named(tmp_path):
    assert "no NVIDIA driver" in refusal(tmp_path, PYLLM_EMULATOR_DEVICES="no-driver")
    assert "finds no GPU" in refusal(tmp_path, PYLLM_EMULATOR_DEVICES="0")
    (tmp_path / "cut.so").write_bytes(b"\x7fELF")
    assert "library cannot be loaded" in refusal(tmp_path, PYLLM_CUDA_LIBRARY=str(tmp_path / "cut.so"))
    for folder in (Path(pyllm.__file__).parent, installed("any").parent):
        shutil.copytree(folder, tmp_path / "pyllm", ignore=shutil.ignore_patterns("libpyllm_cuda*"), dirs_exist_ok=True)
    assert "built without CUDA" in refusal(tmp_path, PYLLM_CUDA_LIBRARY="")
