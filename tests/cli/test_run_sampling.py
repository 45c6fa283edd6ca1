"""The sampling flags and constraints of `pyllm run`, and where reasoning goes."""

import dataclasses
import json
import math
import re

import pytest

from pyllm.cli.sampling import Samplers
from pyllm.samplers.recipe import SamplingOptions

BASE = ["--raw", "abcabcab", "--seed", 1, "-n", 60, "-t", 1]


def test_every_sampling_option_has_a_flag():
    flags = {field.name for field in dataclasses.fields(Samplers)}
    assert SamplingOptions.__annotations__.keys() - flags == {
        "logit_bias",
        "dry_sequence_breakers",
        "repetition_penalty",
    }


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--repeat-penalty 3 --repeat-last-n -1", {"repeat_penalty": 3, "repeat_last_n": -1}),
        ("--typical 0.5 --top-nsigma 2", {"typical_p": 0.5, "top_n_sigma": 2}),
        ("--mirostat 2 --mirostat-ent 2 --mirostat-lr 0.5", {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.5}),
        ("--dynatemp-range 0.7 --dynatemp-exp 3", {"dynatemp_range": 0.7, "dynatemp_exponent": 3}),
        ("-l 97+4 -l 97+4 -l 98-inf --logit-bias 99=2.5", {"logit_bias": {97: 8, 98: -math.inf, 99: 2.5}}),
        (
            r"-l 10+20 -l 58+20 --dry-multiplier 5 --dry-sequence-breaker \n",
            {"logit_bias": {10: 20, 58: 20}, "dry_multiplier": 5, "dry_sequence_breakers": ["\n"]},
        ),
        (
            "-l 58+20 --dry-multiplier 5 --dry-sequence-breaker none",
            {"logit_bias": {58: 20}, "dry_multiplier": 5, "dry_sequence_breakers": []},
        ),
        ("--regex [a-z]{9}", {"regex": "[a-z]{9}"}),
        ("--choice yes --choice no", {"choices": ["yes", "no"]}),
        ("--grammar root::=[0-9]{5}", {"grammar": "root ::= [0-9]{5}"}),
        ("-j {} --json-whitespace 0", {"json_schema": {}, "json_whitespace": 0}),
    ],
)
def test_flags_mean_what_the_options_do(cli, path, model, flags, options):
    plain, expected = (model.generate("abcabcab", seed=1, max_tokens=60, **each).text for each in ({}, options))
    assert cli("run", path, *BASE, *flags.split()).out == expected.removesuffix("\n") + "\n"
    assert expected != plain


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_schemas_and_grammars_come_from_files_as_people_save_them(cli, path, tmp_path, encoding):
    (tmp_path / "schema").write_text('{\n"enum": ["é", "ü"]\n}\n\n', encoding, newline="\r\n")
    (tmp_path / "grammar").write_text("# Two.\nroot ::= x x\n\nx ::= [éü]\n", encoding, newline="\r\n")
    assert json.loads(cli("run", path, *BASE, "--json-schema-file", tmp_path / "schema").out) in ("é", "ü")
    assert re.fullmatch("[éü]{2}\n", cli("run", path, *BASE, "--grammar-file", tmp_path / "grammar").out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-l 97", "such as 42+1"),
        ("-l 97+x", "such as 42+1"),
        ("-l 97+inf", "logit_bias[97]"),
        ("--dry-base 2", "without dry_multiplier"),
        ("-j {", "json_schema"),
        ("--grammar a --grammar-file b", "either"),
        ("--grammar-file missing.gbnf", "missing.gbnf"),
    ],
)
def test_bad_flags(cli, path, flags, message):
    assert message in cli("run", path, *BASE, *flags.split()).error


def test_reasoning_goes_to_stderr(cli, path, model):
    template = "{{ messages[0].content }}{# </think> #}<think>"
    options = {"chat_template": template, "seed": 1, "max_tokens": 10}
    expected = model.chat([{"role": "user", "content": "Hi"}], logit_bias={97: 50}, **options)
    result = cli("run", path, "Hi", "--chat-template", template, "--seed", 1, "-n", 10, "-l", "97+50")
    assert (expected.reasoning, expected.text) == ("a" * 10, "")
    assert result.out == "" and result.err.startswith("a" * 10 + "\nnote:")
