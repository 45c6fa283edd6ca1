"""Nothing in a model's files reaches a terminal as an escape, as markup, or as a line of its own."""

import re

import numpy as np
import pytest

from pyllm.text.stream import Decoder
from tests.support.models import write_gguf

HOSTILE = "[blink]a[/x]\x1b]0;title\x07\x9b2J\rb\nforged\u202e"
SHOWN = "[blink]a[/x]"
UNUSED = {"tensors": {HOSTILE: np.ones((2, 32), np.float32)}}
CASES = {
    "a name and a key": (["info"], {"metadata": {"general.name": HOSTILE}, "keys": {HOSTILE: [HOSTILE]}}),
    "an architecture": (["info"], {"architecture": HOSTILE}),
    "an architecture in an error": (["run", "Hi"], {"architecture": HOSTILE}),
    "a pre-tokenizer": (["embed", "Hi"], {"metadata": {"tokenizer.ggml.pre": HOSTILE}}),
    "a template's name": (
        ["run", "Hi", "--chat-template", "x"],
        {"metadata": {f"tokenizer.chat_template.{HOSTILE}": "a"}},
    ),
    "a template's complaint": (
        ["run", "Hi"],
        {"metadata": {"tokenizer.chat_template": f"{{{{ messages and raise_exception({HOSTILE!r}) }}}}"}},
    ),
    "a tensor in a table": (["quantize", "out.gguf", "q8_0", "--dry-run"], UNUSED),
    "a tensor in bench": (["bench", "-p", 1, "-n", 1, "-r", 1], UNUSED),
    "a tensor in trace": (["trace", "--ids", 1], UNUSED),
    "a tensor in diff": (["diff", "--ids", 1], UNUSED),
    "a tensor in profile": (["profile", "--plan"], UNUSED),
    "a tensor in perplexity": (["perplexity", "-f", "text", "-c", 8], UNUSED),
    "a tensor in imatrix": (["imatrix", "-f", "text", "-c", 8], UNUSED),
}


@pytest.mark.parametrize("name", CASES)
def test_text_from_a_file_is_shown_as_text(cli, tmp_path, monkeypatch, name):
    (command, *options), content = CASES[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "500")
    (tmp_path / "text").write_text("Some words to work on.")
    path = write_gguf(tmp_path / "m\x1b[2J.gguf", layers=1, **content)
    result = cli(command, path, *options, terminal=["stdout"])
    shown = re.sub(r"\x1b\[[01]m", "", result.out + result.err)  # Our own bold.
    assert SHOWN in shown
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|^forged", shown, re.MULTILINE)


def test_a_models_reasoning_and_answer_are_shown_as_text(cli, path, monkeypatch):
    script = iter(f"<think>{HOSTILE}</think>{HOSTILE}")
    monkeypatch.setattr(Decoder, "push", lambda decoder, token: next(script, ""))
    options = ["--chat-template", "{{ messages }}{# <think></think> #}", "-n", 99, "--ignore-eos"]
    result = cli("run", path, "Hi", *options, terminal=["stdout"])
    assert all(rf"{SHOWN}\x1b]0;title\x07\x9b2J" in stream for stream in (result.out, result.err))
    assert not re.search(r"[\x1b\x07\x9b\r]", result.out + result.err)
