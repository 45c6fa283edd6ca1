"""`pyllm profile`. Times only have to add up."""

import itertools
import json

import pytest

from tests.support.adapters import matrices


def test_totals_by_op_and_by_layer(cli, path):
    report = json.loads(cli("profile", path, "-p", 20, "-n", 3, "-b", 8, "--json").out)
    decode, weights = report["decode"], sum(each.size for name, each in matrices(path).items() if name != "token_embd")
    products = decode["by_op"]["matmul F32"]
    assert (products["operations"], products["bytes"]) == (3 * 2 * weights, 3 * 4 * weights)
    assert decode["by_op"]["attention"]["operations"] == 2 * 2 * (21 + 22 + 23) * 2 * 64
    assert list(decode["by_layer"]) == ["blk.0", "blk.1", "output"]
    for phase, kind in itertools.product(report.values(), ("by_op", "by_layer")):
        assert sum(each["seconds"] for each in phase[kind].values()) == pytest.approx(phase["seconds"])
    assert "rope > cache_write" in decode["by_op"] and report["prompt"]["by_op"]["attention"]["stages"] == 2 * 3
    assert "rope" in json.loads(cli("profile", path, "-p", 4, "--unfused", "--json").out)["decode"]["by_op"]
    assert "GOP/s" in cli("profile", path).out


def test_the_timeline_nests_stages_in_steps(cli, path, tmp_path):
    cli("profile", path, "-p", 4, "-n", 2, "--perfetto", file := tmp_path / "timeline.json")
    events = json.loads(file.read_text())["traceEvents"]
    tracks = {each["args"]["name"]: each["tid"] for each in events if each["ph"] == "M"}
    steps, stages = ([e for e in events if e["ph"] == "X" and e["tid"] == tracks[name]] for name in ("steps", "cpu"))
    assert [each["name"] for each in steps] == ["prompt", "decode", "decode"]
    assert all(0 < a["dur"] <= b["ts"] - a["ts"] + 1e-3 for a, b in itertools.pairwise(stages))
    assert stages[1]["args"]["tensors"] == "blk.0.attn_q, blk.0.attn_k, blk.0.attn_v"


def test_a_plan_shows_its_fusions_and_splits(cli, path, monkeypatch):
    lines = cli("profile", path, "--plan").out.splitlines()
    assert lines[0] == "split 1, on cpu"
    assert lines[3].split(maxsplit=2)[2] == "rope [blk.0.attn_queries] > rope [blk.0.attn_keys] > cache_write"
    monkeypatch.delenv("PYLLM_DEVICE")
    split = [path, "--device", "cuda:0", "-ngl", 2]
    text = cli("profile", *split, "--plan").out
    assert "split 2, on cuda:0" in text and "transfer" in text
    assert "transfer" in json.loads(cli("profile", *split, "-p", 2, "-n", 3, "--json").out)["decode"]["by_op"]


@pytest.mark.parametrize(("name", "phases"), [("t5", 2), ("mamba2", 2), ("bert", 1), ("llada-moe", 1)])
def test_other_kinds_of_model(cli, test_data, name, phases):
    assert len(json.loads(cli("profile", test_data / "fixtures" / f"{name}.gguf", "-p", 9, "--json").out)) == phases


def test_bad_input(cli, path):
    assert "do not fit in n_ctx=512" in cli("profile", path, "-p", 512).error
    assert "--plan times nothing" in cli("profile", path, "--plan", "--json").error
