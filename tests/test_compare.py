import json
import sys

import pytest

from benchmarks import compare
from benchmarks.compare import Cell
from tests.support.models import write_gguf

# What the programs write, less the columns and keys that say nothing about speed.
LLAMA_TABLE = """
| model           | threads |  fa |            test |                  t/s |
| --------------- | ------: | --: | --------------: | -------------------: |
| llama 256M Q8_0 |       1 |   1 |             pp4 |        137.16 ± 0.00 |
| llama 256M Q8_0 |       1 |   1 |             tg2 |         83.92 ± 0.00 |
| llama 256M Q8_0 |       1 |   1 |        tg2 @ d4 |         82.28 ± 0.00 |
| llama 256M Q8_0 |       1 |   1 |         pp4+tg2 |        100.00 ± 0.00 |

build: f5e6915 (1)
"""
IK_TABLE = LLAMA_TABLE.replace("tg2 @ d4", " tg2@pp4")
RECORDS = [(4, 0, 0, "pp4", 137.16), (0, 2, 0, "tg2", 83.92), (0, 2, 4, "tg2@pp4", 82.28), (4, 2, 0, "pp4+tg2", 100)]
LLAMA_JSON = [{"n_threads": 1, "n_prompt": p, "n_gen": n, "n_depth": d, "avg_ts": rate} for p, n, d, _, rate in RECORDS]
IK_JSON = [{"n_threads": 1, "n_prompt": p + d, "n_gen": n, "test": t, "avg_ts": rate} for p, n, d, t, rate in RECORDS]
BATCHED = """
main: n_kv_max = 256, n_batch = 2048, n_ubatch = 512, flash_attn = 1, n_threads = 1, n_threads_batch = 1

|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|     4 |      2 |    1 |      6 |    0.017 |   230.26 |    0.024 |    84.30 |    0.041 |   146.00 |
|     0 |      2 |    2 |      4 |    0.000 |     -nan |    0.060 |    66.64 |    0.060 |    66.64 |
"""


@pytest.mark.parametrize(
    "output",
    [
        LLAMA_TABLE,
        IK_TABLE,
        json.dumps(LLAMA_JSON, indent=2),
        json.dumps(IK_JSON, indent=2),
        "\n".join(map(json.dumps, LLAMA_JSON)),
    ],
    ids=["table", "ik table", "json", "ik json", "json lines"],
)
def test_llama_bench(output):
    assert compare.parse(f"[loading]\n{{ noise\n{output}\n| done |") == [
        (Cell("prompt", 4), 137.16, 1),
        (Cell("decode", 2), 83.92, 1),
        (Cell("decode", 2, depth=4), 82.28, 1),
    ]


def test_llama_batched_bench():
    expected = {Cell("prompt", 4): 230.26, Cell("decode", 2, depth=4): 84.3, Cell("decode", 2, sequences=2): 66.64}
    assert compare.select("peer", compare.parse(BATCHED), list(expected), threads=1) == expected


def test_unlike_work_is_refused():
    with pytest.raises(compare.BenchmarkError, match="did not measure decode 2 at depth 8; it measured prompt 4; "):
        compare.select("peer", compare.parse(LLAMA_TABLE), [Cell("decode", 2, depth=8)], threads=1)
    with pytest.raises(compare.BenchmarkError, match="ran on 1 threads"):
        compare.select("peer", compare.parse(BATCHED), [Cell("prompt", 4)], threads=2)


def test_a_failing_command_is_reported():
    with pytest.raises(compare.BenchmarkError, match="peer exited with status 1:\nno such model"):
        compare.execute("peer", [sys.executable, "-c", "raise SystemExit('no such model')"])
    with pytest.raises(compare.BenchmarkError, match="cannot run"):
        compare.execute("peer", ["./missing"])


def test_ratios_are_taken_within_rounds():
    summary = compare.summarize(Cell("decode", 2), {"pyllm": [10, 20, 90], "a": [5, 40, 30], "b": [10, 10, 90]})
    assert summary["ratios"]["a"] == {"median": 2, "min": 0.5, "max": 3, "rounds": [2, 0.5, 3]}
    assert summary["best_peer"] == "b"


def test_a_whole_comparison(tmp_path, monkeypatch, capsys, pytestconfig):
    path, order, execute, ours = write_gguf(tmp_path / "a model.gguf"), [], compare.execute, []

    def record(name, command):
        order.append(name[0])
        if name == "pyllm":  # One real run shows that the two programs agree.
            ours.append(ours[0] if ours else execute(name, command))
            return ours[0]
        return execute(name, command)

    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setattr(compare, "execute", record)
    table = "printf '| test | t/s |\\n| %s | %s |\\n'"
    peers = [
        f"fast={table} pp{{prompt}} 400 tg{{decode}}@pp{{depth}} 10 tg{{decode}}@pp{{depth}} 5",
        f"slow={table} pp{{prompt}} 100",
        f"slow={table} 'tg{{decode}} @ d{{depth}}' 20",
    ]
    arguments = [str(path), "-t1", "-p4", "-n2", "-d4", *(f"--peer={peer}" for peer in peers)]
    compare.main([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert "".join(order) == "pfss" + "fssp" + "sspf" + "pfss" + "fssp"
    prompt, decode = report["cells"]
    assert (prompt["best_peer"], decode["best_peer"]) == ("fast", "slow")
    ratio = decode["tokens_per_second"]["pyllm"]["median"] / 10
    assert decode["ratios"]["fast"]["rounds"] == [ratio] * 5

    compare.main(arguments)
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in capsys.readouterr().out.splitlines()]
    assert ["decode 2 at depth 4", "best peer: slow", "20.0", f"{ratio / 2:.2f}x"] in rows


@pytest.mark.parametrize("flags", [["--rounds=4", "--peer=a=b"], ["--peer=nameless"], ["--peer=pyllm=b"]])
def test_bad_arguments(flags):
    with pytest.raises(SystemExit, match="2"):
        compare.parse_arguments(["model.gguf", "-t1", *flags])
