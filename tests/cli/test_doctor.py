import json
import tomllib

from pyllm._graph import default_threads, instruction_sets


def test_the_report(cli, monkeypatch):
    monkeypatch.delenv("PYLLM_ISA", raising=False)
    report = json.loads(cli("doctor", "--json").out)
    assert (report["instruction_set"], report["threads"]) == (instruction_sets()[0], default_threads())
    monkeypatch.setenv("PYLLM_ISA", "portable")
    assert json.loads(cli("doctor", "--json").out)["instruction_set"] == "portable"


def test_a_bad_instruction_set_fails_beside_the_good_ones(cli, monkeypatch):
    monkeypatch.setenv("PYLLM_ISA", "mmx")
    result = cli("doctor")
    assert result.status == 1
    assert "portable" in result.out
    assert "PYLLM_ISA" in result.err


def test_version(cli, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"pyllm {project['version']}\n", "")
