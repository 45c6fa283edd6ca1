"""The options that place a model, on the emulator's two GPUs."""

import dataclasses
import re

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.engine import gpus, self_test, weight_loader
from pyllm.errors import ArgumentError, DeviceError, ModelWarning, OutOfMemoryError
from tests.cuda.emulator import emulator
from tests.support.models import write_gguf

SIZES = {"vocabulary": False, "layers": 5, "width": 32, "hidden": 64, "heads": 2, "kv_heads": 1, "vocab_size": 64}
EXPERTS = {"*_exps.*": "cpu"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("placement") / "model.gguf", **SIZES)


@pytest.fixture(autouse=True)
def automatic(monkeypatch):
    monkeypatch.delenv("PYLLM_DEVICE", raising=False)


@pytest.fixture
def untested():
    """No GPU has been through the self-test yet, and no verdict from here is kept."""
    gpus._fault_of.cache_clear()
    yield
    gpus._fault_of.cache_clear()


def where(source, **options):
    """A letter for each layer, from the input to the output: "c" for the CPU, or a GPU's number."""
    with pyllm.load(source, threads=1, **options) as model:
        return "".join(layer.device[-1].replace("u", "c") for layer in model.placement().layers)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "0000111"),
        ({"device": "cpu"}, "ccccccc"),
        ({"device": "cuda"}, "0000111"),
        ({"device": "CUDA:1"}, "1111111"),
        ({"n_gpu_layers": 0}, "ccccccc"),
        ({"n_gpu_layers": 1}, "cccccc0"),
        ({"n_gpu_layers": 4}, "ccc0011"),
        ({"n_gpu_layers": 5, "device": "cuda:1"}, "cc11111"),
        ({"n_gpu_layers": 6, "device": "cuda:0"}, "0000000"),
        ({"n_gpu_layers": 99}, "0000111"),
        ({"n_gpu_layers": -1}, "0000111"),
        ({"tensor_split": [1, 2]}, "0001111"),
        ({"tensor_split": np.array([0.8, 0.2])}, "0000001"),
        ({"tensor_split": (0, 1, 0, 0)}, "1111111"),
        ({"tensor_split": [1]}, "0000000"),
        ({"tensor_split": [0, 0]}, "0000111"),
        ({"tensor_split": [3, 1], "n_gpu_layers": 4}, "ccc0001"),
        ({"device": "cuda:0", "tensor_devices": {"blk.1.*": "cpu", "blk.[12].*": "cuda:1"}}, "00c1000"),
        ({"device": "cuda:1", "n_gpu_layers": 1, "tensor_devices": {re.compile(r"k\.0"): "cuda"}}, "c1cccc1"),
        ({"tensor_split": [0, 1], "n_gpu_layers": 1, "tensor_devices": {"blk.0.*": "cuda"}}, "c1cccc1"),
        ({"n_gpu_layers": 0, "tensor_devices": {"output.*": "cuda:1"}}, "cccccc1"),
    ],
    ids=str,
)
def test_where_layers_go(path, options, expected):
    with emulator.configured(memory=1 << 40):  # What other tests left on one device must not tip the balance.
        assert where(path, **options) == expected


def test_the_default_split_follows_the_free_memory(path):
    with emulator.configured(memory=[1 << 30, 6 << 30]):
        assert where(path, device="cuda") == "0011111"


@pytest.mark.parametrize(
    ("variable", "options", "expected"),
    [
        ("cpu", {}, "ccccccc"),
        ("cuda:1", {}, "1111111"),
        ("cuda:1", {"n_gpu_layers": 2}, "ccccc11"),
        ("cuda:1", {"device": "cpu"}, "ccccccc"),
        ("cuda", {"n_gpu_layers": 0}, "ccccccc"),
        ("cpu", {"tensor_split": [0, 1]}, "1111111"),
    ],
    ids=str,
)
def test_the_variable_is_only_a_default(path, monkeypatch, variable, options, expected):
    monkeypatch.setenv("PYLLM_DEVICE", variable)
    assert where(path, **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:"}, "device must be auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:-1"}, "device must be"),
        ({"device": 0}, "device must be"),
        ({"n_gpu_layers": -2}, "n_gpu_layers must be"),
        ({"n_gpu_layers": True}, "n_gpu_layers must be"),
        ({"tensor_split": "1,1"}, "tensor_split must be a list"),
        ({"tensor_split": []}, "tensor_split must be a list"),
        ({"tensor_split": [1, -1]}, "a proportion in tensor_split"),
        ({"tensor_split": [1, np.nan]}, "a proportion in tensor_split"),
        ({"tensor_devices": ["blk.*"]}, "tensor_devices must map"),
        ({"tensor_devices": {3: "cpu"}}, "tensor_devices must map"),
        ({"tensor_devices": {"blk.*": "auto"}}, "a device in tensor_devices"),
        ({"tensor_devices": {"blk.0.attn_q": "cpu"}}, r"no tensor's name matches.*blk\.0\.attn_q\.weight"),
        ({"tensor_devices": EXPERTS, "device": "cpu"}, "no tensor's name matches"),
        ({"tensor_devices": {"*_norm.*": "cpu"}}, r"no matrix, only tensors such as 'blk\.0\.attn_norm"),
        ({"device": "cpu", "n_gpu_layers": -1}, "n_gpu_layers=-1 contradicts device='cpu'"),
        ({"device": "cuda", "n_gpu_layers": 0}, "n_gpu_layers=0 contradicts device='cuda'"),
        ({"device": "cpu", "tensor_split": [1]}, "tensor_split contradicts"),
        ({"device": "cuda:0", "tensor_split": [1, 1]}, "tensor_split contradicts"),
        ({"n_gpu_layers": 0, "tensor_split": [1, 1]}, "tensor_split contradicts"),
        ({"device": "cpu", "tensor_devices": {"blk.*": "cuda"}}, "tensor_devices contradicts"),
    ],
    ids=str,
)
def test_bad_options_are_refused(path, options, message):
    with pytest.raises(ArgumentError, match=message):
        pyllm.load(path, **options)


def test_a_bad_variable_is_named(path, monkeypatch):
    monkeypatch.setenv("PYLLM_DEVICE", "gpu")
    with pytest.raises(ArgumentError, match="PYLLM_DEVICE must be"):
        pyllm.load(path)


ASKING = [{"device": "cuda"}, {"n_gpu_layers": 1}, {"tensor_split": [1]}, {"tensor_devices": {"output.*": "cuda"}}]


@pytest.mark.parametrize(("machine", "cause"), [({"devices": 0}, "GPU"), ({"driver_version": 0}, "driver")], ids=str)
def test_only_auto_does_without_a_gpu(path, monkeypatch, machine, cause):
    monkeypatch.setattr(gpus, "_has_card", lambda: False)
    with emulator.configured(**machine):
        placement = pyllm.load(path).placement()
        assert not placement.gpus and cause in placement.reason
        for options in ASKING:
            with pytest.raises(DeviceError, match=cause):
                pyllm.load(path.with_name("it fails before it looks for.gguf"), **options)


@pytest.mark.parametrize(
    "options", [{"device": "cuda:2"}, {"tensor_split": [1, 1, 1]}, {"tensor_devices": {"*": "cuda:99"}}], ids=str
)
def test_a_gpu_beyond_the_last(path, options):
    with pytest.raises(DeviceError, match="the last GPU is cuda:1"):
        pyllm.load(path, **options)


@pytest.mark.parametrize(
    ("status", "visible", "warns"),
    [
        ("failed", "0", True),
        ("built", "GPU-1f", True),
        ("failed", "", False),
        ("built", "-1", False),
        ("off", "0", False),
    ],
)
def test_a_card_that_cuda_cannot_reach_is_worth_a_warning(path, monkeypatch, recwarn, status, visible, warns):
    monkeypatch.setattr(gpus, "_has_card", lambda: True)
    monkeypatch.setattr(gpus, "cuda_build", lambda: {"status": status})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with emulator.configured(devices=0):
        assert where(path) == "ccccccc"
    assert ["has an NVIDIA GPU" in str(warning.message) for warning in recwarn] == [True] * warns


def test_a_card_that_is_too_old(path):
    with emulator.configured(devices=1, capability=75):
        with pytest.warns(ModelWarning, match=r"cuda:0 cannot be used.*7\.?5") as caught:
            assert not pyllm.load(path).placement().gpus
        assert [warning.filename for warning in caught] == [__file__]
        for options in ASKING:
            with pytest.raises(DeviceError, match=r"7\.?5"):
                pyllm.load(path, **options)


def test_auto_does_not_trust_a_card_that_computes_wrongly(path, untested):
    with emulator.configured(devices=1, corrupt=True):
        assert where(path, device="cuda") == "0000000"
        with pytest.warns(ModelWarning, match="self-test of cuda:0 failed: it differs from the CPU in products"):
            assert where(path) == "ccccccc"
        with pytest.raises(DeviceError, match="self-test"):
            pyllm.load(path, n_gpu_layers=2)
    with pytest.warns(ModelWarning, match="cuda:0 cannot be used"):
        assert where(path) == "1111111"


def test_the_self_test_runs_once_and_keeps_nothing(path, untested):
    with emulator.configured(devices=1):
        before = emulator.counters()
        where(path)
        first = emulator.counters()
        where(path)
    assert (first - before).graph_launches > 0 and (first - before).held == {}
    assert (emulator.counters() - first).bytes_to_host == 0


@pytest.mark.parametrize("fault", [np.nan, 1.02])
def test_the_self_test_notices_a_fault_in_any_of_its_results(monkeypatch, fault):
    right = self_test._results(0)
    names = {name for name, _, _ in right}
    assert {"products in Q4_K", "products in F16", "experts", "attention", "a lookup", "a scan", "sampling"} <= names
    for index, (name, tokens, values) in enumerate(right):
        wrong = values + 1 if name == "sampling" else values * fault
        results = [right, [*right[:index], (name, tokens, wrong), *right[index + 1 :]]]
        monkeypatch.setattr(self_test, "_results", results.__getitem__)
        assert f"{name}, in a step of {tokens} " in self_test.find_fault(1)


def test_the_placement_says_what_is_where_and_why(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", **SIZES, experts=4)
    model = pyllm.load(path, device="cuda:1", n_gpu_layers=4, tensor_devices=EXPERTS, n_ctx=128)
    placement = model.placement()
    assert placement.layers[2] == dataclasses.replace(placement.layers[0], name="blk.1")
    assert dict(placement.layers[3].elsewhere) == {
        f"blk.2.ffn_{part}_exps.weight": "cpu" for part in ("gate", "up", "down")
    }
    assert ("expert_matmul", 15, "its weight is there") in map(dataclasses.astuple, placement.cpu_ops)
    assert [(use.device, use.cache_bytes) for use in placement.devices] == [
        ("cpu", 2 * 128 * 64),
        ("cuda:1", 3 * 128 * 64),
    ]
    lines = [re.split("  +", line) for line in str(placement).splitlines()]
    assert lines[:3] == [
        ["input to blk.1", "cpu"],
        ["blk.2 to blk.4", "cuda:1; ffn_gate_exps, ffn_up_exps, ffn_down_exps on cpu"],
        ["output", "cuda:1"],
    ]
    assert ["left on the CPU", "n_gpu_layers=4"] in lines
    with pytest.raises(dataclasses.FrozenInstanceError):
        placement.reason = ""


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"device": "cuda:0"}, 1),
        ({"tensor_split": [1, 1]}, 2),
        ({"n_gpu_layers": 2}, 1),
        ({"device": "cuda:0", "tensor_devices": {"token_embd.*": "cpu"}}, 1),
        ({"device": "cuda:0", "tensor_devices": {"output.weight": "cpu"}}, 1),
        ({"device": "cuda:0", "tensor_devices": {"output.weight": "cpu", "token_embd.*": "cpu"}}, 0),
    ],
    ids=str,
)
def test_a_tied_embedding_is_held_once_on_each_gpu_that_reads_it(tmp_path, options, copies):
    path, table = write_gguf(tmp_path / "model.gguf", **SIZES | {"vocab_size": 4096}, tied=True), 4096 * 32 * 4
    pyllm.load(path, **options).close()  # The self-test is over.
    before = emulator.counters()
    with pyllm.load(path, **options) as model:
        used = sum((emulator.counters() - before).bytes_in_use)
        assert sum(use.weight_bytes for use in model.placement().gpus) // table == used // table == copies
        logits, expected = (each.context().decode([1, 2]) for each in (model, pyllm.load(path, device="cpu")))
    np.testing.assert_allclose(logits, expected, atol=1e-2)


def test_an_encoder_comes_before_its_decoder(test_data):
    placement = pyllm.load(test_data / "fixtures/t5.gguf", device="cuda:0", n_gpu_layers=3).placement()
    encoder = ["enc.blk.0", "enc.blk.1", "enc.blk.2"]
    assert [layer.name for layer in placement.layers if layer.device == "cpu"] == ["input", *encoder]
    assert [layer.name for layer in placement.layers[4:]] == ["dec.blk.0", "dec.blk.1", "output"]
    assert placement.gpus[0].cache_bytes > 0


def test_attention_stays_with_the_keys_that_it_shares(test_data):
    placement = pyllm.load(test_data / "fixtures/gemma4.gguf", device="cuda:0", n_gpu_layers=2).placement()
    [attention] = (ops for ops in placement.cpu_ops if ops.op == "attention")
    assert (attention.count, attention.reason) == (len(placement.layers) - 2, "its keys and values are there")


def test_a_gpu_never_takes_the_inexact_path(test_data):
    path = test_data / "fixtures/deepseek2-lite.gguf"
    assert pyllm.load(path, device="cpu", exact=False).context()._runner._inexact is not None
    assert pyllm.load(path, device="cuda", n_gpu_layers=2, exact=False).context()._runner._inexact is None


def test_only_what_stays_on_the_host_counts_against_its_memory(path, monkeypatch):
    largest = max(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    monkeypatch.setattr(weight_loader, "memory_bytes", lambda: 2 * largest)
    pyllm.load(path, device="cuda", mmap=False, repack=True)
    with pytest.raises(OutOfMemoryError, match="have to be copied"):
        pyllm.load(path, device="cuda", n_gpu_layers=4, mmap=False)
