import functools
import itertools
import json
import sys
import time
import types

import gguf
import pytest

import pyllm
from pyllm.debug.kernels import Workload


@pytest.fixture
def steps(monkeypatch):
    """Makes each call of a context take a second, and records it as {seq: (tokens before, tokens added)}."""
    calls, original = [], pyllm.Context.decode_batch

    def record(context, batch, logits="last"):
        calls.append(({seq: (context.length(seq), len(ids)) for seq, ids in batch.items()}, logits))
        return original(context, batch, logits)

    monkeypatch.setattr(pyllm.Context, "decode_batch", record)
    monkeypatch.setattr(time, "perf_counter", lambda: len(calls))
    return calls


def test_what_is_timed(cli, path, steps):
    report = json.loads(cli("bench", path, "-p", 16, "-n", 3, "-d", 20, "-np", 2, "-r", 2, "-t", 1, "--json").out)
    prompt = ({0: (0, 16)}, "last")
    decode = [({0: (length, 1), 1: (length, 1)}, "last") for length in (20, 21, 22)]
    filling = [({0: (16, 4)}, "none"), ({1: (0, 20)}, "none")]
    assert steps == [prompt] * 3 + filling + decode[:2] + decode * 2
    assert report["results"] == [
        {"test": "prompt", "tokens": 16, "depth": 0, "sequences": 1, "tokens_per_second": 16, "samples": [16, 16]},
        {"test": "decode", "tokens": 3, "depth": 20, "sequences": 2, "tokens_per_second": 2, "samples": [2, 2]},
    ]
    assert report["threads"] == 1


def test_shares_of_the_ceilings(cli, path, steps, monkeypatch):
    machine = types.SimpleNamespace(multiply_ceiling=lambda _: 1e9, read_ceiling=lambda _: 1e8, name="", threads=1)
    monkeypatch.setattr(sys.modules["pyllm.cli.bench"], "Backend", lambda *_: machine)
    prompt, decode = json.loads(cli("bench", path, "-p", 1, "-n", 1, "-r", 1, "--ceilings", "--json").out)["results"]
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    multiplied = [tensor for tensor in matrices if tensor.name != "token_embd.weight"]
    # Attention over one token adds a little.
    assert prompt["multiply_share"] == pytest.approx(2 * sum(each.n_elements for each in multiplied) / 1e9, rel=0.01)
    assert prompt["read_share"] == pytest.approx(sum(each.n_bytes for each in multiplied) / 1e8, rel=0.01)
    assert decode["read_share"] == prompt["read_share"]


def test_the_table_names_the_machine(cli, path, monkeypatch):
    monkeypatch.setenv("PYLLM_ISA", "portable")
    words = cli("bench", path, "-p", 0, "-n", 2, "-r", 1, "-t", 1).out.split()
    assert {("set", "portable"), ("threads", "1"), ("decode", "2")} <= set(itertools.pairwise(words))
    assert "cpu" in words
    assert "prompt" not in words


@pytest.mark.parametrize(
    ("flags", "cause"), [("-p 0 -n 0", "nothing to measure"), ("-n 0 -d 8", "-n 0 skips"), ("-c 8 -p 9", "n_ctx=8")]
)
def test_refusals(cli, path, flags, cause):
    assert cause in cli("bench", path, *flags.split()).error


def test_kernels_are_shown_against_their_ceilings(cli, monkeypatch):
    small = functools.partial(Workload, rows=16, columns=256, streamed_bytes=1 << 18)
    monkeypatch.setattr(sys.modules["pyllm.cli.bench"], "Workload", small)
    monkeypatch.setattr("pyllm.debug.kernels._TYPES", ["F16", "Q4_K"])
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)  # Every run takes a second.
    arguments = ("bench", "--kernels", "-p", 5, "-d", 64, "-r", 1)
    results = json.loads(cli(*arguments, "--json").out)["results"]
    found = {(each["kernel"], each["type"], each["tokens"]): each for each in results}
    assert len(found) == 9
    assert found["matmul", "Q4_K", 5]["operations_per_second"] == 2 * 16 * 256 * 5
    assert found["matmul", "F16", 1]["bytes_per_second"] == 1 << 18
    assert found["attention", "F16", 1]["operations_per_second"] == 2 * 65 * 2 * 32 * 128
    assert all(each["multiply_ceiling"] > 0 and each["read_ceiling"] > 0 for each in results)
    assert cli(*arguments).out.count("%") == 2 * 9


def test_kernels_refuse_a_model(cli, path):
    assert "--kernels takes no model" in cli("bench", path, "--kernels").err
