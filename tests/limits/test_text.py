"""A file's text comes in as its author saw it, and goes out in errors and warnings as nothing but text."""

import json
import re
import traceback
import warnings

import pytest

import pyllm
from pyllm.cli.inputs import read_file
from pyllm.errors import ArgumentError, ModelFileError, ModelWarning
from pyllm.text import Tokenizer, render_chat
from tests.support.vocabulary import write_bpe_files

HOSTILE = "\x1b]0;title\x07\x9b2J"
MESSAGES = [{"role": "user", "content": "Hi"}]
FILES = {
    "a class": ("tokenizer_config.json", {"tokenizer_class": HOSTILE}),
    "a version": ("tokenizer.json", {"version": HOSTILE}),
    "a template's name": ("tokenizer_config.json", {"chat_template": {HOSTILE: "a"}}),
    "a complaint": ("tokenizer_config.json", {"chat_template": f"{{{{ raise_exception(messages and '{HOSTILE}') }}}}"}),
    "a syntax error": ("tokenizer_config.json", {"chat_template": f"{HOSTILE} {{{{ }}}}"}),
    "a failure": ("tokenizer_config.json", {"chat_template": f"{{{{ messages and ''.encode('{HOSTILE}') }}}}"}),
}


@pytest.mark.parametrize("case", FILES)
def test_a_traceback_has_no_escapes(tmp_path, case):
    name, change = FILES[case]
    path = write_bpe_files(tmp_path) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    if case == "a class":
        (tmp_path / "tokenizer.json").rename(tmp_path / "spiece.model")
    with pytest.raises(pyllm.Error) as caught:
        render_chat(Tokenizer.load(tmp_path), MESSAGES)
    assert case == "a syntax error" or r"\x1b]0;title\x07\x9b2J" in str(caught.value)
    assert not re.search(r"[\x1b\x07\x9b]", "".join(traceback.format_exception(caught.value)))


def test_nor_has_a_warning():
    with pytest.warns(ModelWarning) as caught:
        warnings.warn(HOSTILE, ModelWarning, stacklevel=1)
    assert r"\x1b]0;title\x07\x9b2J" in warnings.formatwarning(caught[0].message, ModelWarning, "", 1)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_commands_file_in_each_encoding(tmp_path, encoding, mark):
    (path := tmp_path / "prompt").write_bytes(f"{mark}Où ?\r\n日本\r\n".encode(encoding))
    assert read_file(path) == "Où ?\n日本"


@pytest.mark.parametrize(
    ("data", "cause"),
    [("Привет мир".encode("utf-16-le"), "UTF-16 without its mark"), (b"\xef\xbb\xbfcaf\xe9!", "UTF-8 text, at byte 6")],
    ids=["UTF-16 that is valid UTF-8", "Latin-1 after a mark"],
)
def test_a_commands_file_that_would_be_misread(tmp_path, data, cause):
    (path := tmp_path / "prompt").write_bytes(data)
    with pytest.raises(ArgumentError, match=cause):
        read_file(path)


def test_a_template_that_python_read_with_its_mark(tmp_path):
    (path := tmp_path / "own.jinja").write_text("<{{ messages[0].content }}>", encoding="utf-8-sig")
    tokenizer = Tokenizer.load(write_bpe_files(tmp_path))
    assert render_chat(tokenizer, MESSAGES, chat_template=path.read_text(encoding="utf-8")) == "<Hi>"


def test_a_template_whose_name_is_no_text(tmp_path):
    settings = {"chat_template": [{"name": 1, "template": "{{ messages }}"}]}
    (write_bpe_files(tmp_path) / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelFileError, match="so must its name"):
        Tokenizer.load(tmp_path)


def test_blank_lines_after_a_list_of_tokens(tmp_path):
    (tmp_path / "vocab.txt").write_bytes(b"[UNK]\r\n[CLS]\r\n[SEP]\r\na\r\n\r\n\r\n")
    tokenizer = Tokenizer.load(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.encode("a", add_special=True)) == (4, [1, 3, 2])
