"""The flags that place a model, on the emulator's two GPUs."""

import json
import sys

import pytest

from tests.cuda.emulator import emulator


@pytest.fixture(autouse=True)
def automatic(monkeypatch):
    monkeypatch.delenv("PYLLM_DEVICE")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-dev none", "cpu cpu cpu cpu"),
        ("-dev CUDA1 -ngl 2", "cpu cpu cuda:1 cuda:1"),
        ("-ngl all -ts 1,2", "cuda:0 cuda:0 cuda:1 cuda:1"),
        (r"--device cuda:0 -ot blk\.0{1,2}\.=CPU,^output=CUDA1", "cuda:0 cpu cuda:0 cuda:1"),
    ],
)
def test_info_shows_where_layers_would_run(cli, path, flags, expected):
    placement = json.loads(cli("info", path, "--json", *flags.split()).out)["placement"]
    assert [layer["device"] for layer in placement["layers"]] == expected.split()


def test_info_gives_reasons(cli, path):
    assert "its weight is there" in cli("info", path, "-ngl", 1).out
    with emulator.configured(memory=1 << 16):
        assert "the model needs" in json.loads(cli("info", path, "--json", "-dev", "cuda").out)["problem"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-ngl x", "-ngl takes a number"),
        ("-ts 1;2", "-ts takes proportions"),
        ("-ot exps", "-ot takes REGEX=DEVICE"),
        ("-ot (=CPU", "-ot takes a regular expression"),
        ("-dev CUDA0,CUDA1", "--device takes one device"),
        ("-dev metal", "'metal'"),
    ],
)
def test_bad_flags(cli, path, flags, cause):
    assert cause in cli("info", path, *flags.split()).error


def test_run_and_bench(cli, path):
    line = ["run", path, "Hi", "-n", 4, "--temp", 0, "--kv-type", "f32"]
    assert cli(*line, "-ngl", 2).out == cli(*line, "-ngl", 0).out != ""
    report = json.loads(cli("bench", path, "-dev", "cuda:1", "-p", 4, "-n", 1, "-r", 1, "--json").out)
    assert [use["device"] for use in report["placement"]["devices"] if use["cache_bytes"]] == ["cuda:1"]


def test_doctor(cli, monkeypatch):
    assert cli("doctor").out.count("passed the self-test") == 2
    record = {"status": "failed", "compiler": "", "architectures": "", "log": "nvcc fatal: \x1b[2Jno"}
    monkeypatch.setattr(sys.modules["pyllm.cli.doctor"], "cuda_build", lambda: record)
    with emulator.configured(driver_version=0):
        report = cli("doctor").out
    assert all(part in report for part in ("FAILED to build", "nvcc fatal", "no NVIDIA driver"))
    assert "\x1b" not in report
