"""Files as people save them give the clean result, or an error that names the cause."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import pyllm
from pyllm.errors import ModelFileError
from pyllm.formats import open_gguf
from tests.support.models import write_gguf
from tests.support.vocabulary import VOCAB_SIZE, write_bpe_files

SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "Notepad's UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n") + "\n\n").encode(),
}
CONVERSATION = [{"role": "system", "content": "Café"}, {"role": "user", "content": "Hi\nthere"}]
FILES = {
    "--file": "Où\nest-il ?\n",
    "--chat-template-file": "{% for m in messages %}\né{{ m.content }}\n{% endfor %}\n",
    "--messages": json.dumps(CONVERSATION, indent=2, ensure_ascii=False),
    "--json-schema-file": '{\n"enum": ["é"]\n}\n',
    "--grammar-file": '# A comment\nroot ::= word "!"\nword ::= "é"\n',
}
GREEDY = ["--temp", 0, "-n", 8, "-t", 1]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder that is also `~/my files`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my files").mkdir()
    return tmp_path / "my files"


@pytest.mark.parametrize("option", FILES)
def test_the_files_of_run(cli, path, home, option):
    def run(data):
        (home / "a file").write_bytes(data)
        result = cli("run", path, "Go", "-v", *GREEDY, f"{option}=~/my files/a file")
        assert result.status == 0, result.err
        return result.out, result.err.splitlines()[1]  # The reply, and the prompt's tokens.

    expected = run(FILES[option].encode())
    assert "é" in expected[0] or r"\\xc3" in expected[1]
    for name, save in SAVED.items():
        # In these two, blank lines are part of the text.
        if name != "blank lines" or option not in ("--file", "--chat-template-file"):
            assert run(save(FILES[option])) == expected, name


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CONVERSATION),
        json.dumps({"messages": CONVERSATION}),
        "\r\n\r\n".join("\ufeff" + json.dumps(message) for message in CONVERSATION),
    ],
)
def test_the_forms_of_a_conversation(cli, path, model, tmp_path, text):
    (tmp_path / "chat.json").write_text(text, encoding="utf-8")
    for prompt, more in ([], []), (["So?"], [{"role": "user", "content": "So?"}]):
        expected = model.chat(CONVERSATION + more, temperature=0, max_tokens=8).text
        result = cli("run", path, *prompt, "--messages", tmp_path / "chat.json", *GREEDY)
        assert result.out.removesuffix("\n") == expected.removesuffix("\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"role": "user", "content": "a"}\n\n{"role": }', "not valid JSON at line 3"),
        ("[" * 99_999, "nested too deeply"),
        ("", "messages is empty"),
        ('[{"content": "a"}]', 'messages[0] needs a "role"'),
        ('{"messages": [], "temperature": 0}', "the key 'temperature'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_conversation(cli, path, tmp_path, text, cause):
    (tmp_path / "chat.json").write_text(text)
    error = cli("run", path, "--messages", tmp_path / "chat.json").error
    assert cause in error and "chat.json" in error


def write_folder(folder):
    """A Llama of one layer."""
    write_bpe_files(folder)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = {"model_type": "llama", "tie_word_embeddings": True, "vocab_size": VOCAB_SIZE, **sizes}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text('{\n"do_sample": false\n}')
    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    shapes = {f"layers.0.{name}": (16, 16) for name in matrices} | {"embed_tokens": (VOCAB_SIZE, 16)}
    shapes |= dict.fromkeys(["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], (16,))
    random = np.random.default_rng(0)
    arrays = {f"model.{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(arrays, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("form", SAVED)
def test_a_folders_json_files(cli, home, form):
    expected = cli("run", write_folder(home), "Hi", *GREEDY)
    for file in home.glob("*.json"):
        file.write_bytes(SAVED[form](file.read_text(encoding="utf-8")))
    assert cli("run", "~/my files", "Hi", *GREEDY) == expected
    assert expected.status == 0


IMPOSTORS = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n",
    "web page": '\n<!doctype html>\n<html class="">\n<head></head></html>',
}


@pytest.mark.parametrize("cause", IMPOSTORS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "name",
    [
        *("m.gguf", "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"),
        *("tokenizer.model", "vocab.txt", "tekken.json", "chat_template.jinja"),
    ],
)
def test_something_else_in_place_of_a_file(tmp_path, name, encoding, cause):
    write_folder(tmp_path)
    if name in ("tokenizer.model", "vocab.txt", "tekken.json"):
        (tmp_path / "tokenizer.json").unlink()
    (tmp_path / name).write_text(IMPOSTORS[cause], encoding=encoding)
    with pytest.raises(ModelFileError, match=f"{name}' is a {cause}"):
        pyllm.load(tmp_path / name if name == "m.gguf" else tmp_path, threads=1).tokenizer.encode("a")


def test_names_of_mixes_in_either_case(cli, tmp_path):
    source = write_gguf(tmp_path / "m.gguf", layers=1, width=256, hidden=256, head_size=64)
    for number, mix in enumerate(["q4_k_m", "Q4_K_M"]):
        assert cli("quantize", source, tmp_path / f"{number}.gguf", mix, "-t", 1).status == 0
        assert cli("run", source, "Hi", "--quantize", mix, *GREEDY) == cli("run", tmp_path / "0.gguf", "Hi", *GREEDY)
    assert (tmp_path / "0.gguf").read_bytes() == (tmp_path / "1.gguf").read_bytes()
    assert open_gguf(tmp_path / "0.gguf").tensors["blk.0.attn_q.weight"].type.name == "Q4_K"


@pytest.mark.parametrize(
    ("command", "made"),
    [
        (["embed", "--file={}/text", "--output={}/out.npy"], "out.npy"),
        (["imatrix", "--file={}/text", "-c", 8, "--output={}/out.gguf"], "out.gguf"),
        (["trace", "--file={}/text", "--output={}/out.npz"], "out.npz"),
        (["profile", "-p", 2, "-n", 1, "--perfetto={}/out.json"], "out.json"),
        (["quantize", "{}/out.gguf", "q8_0"], "out.gguf"),
        (["convert", "{}", "-q", "f16"], "m-F16.gguf"),
    ],
    ids=lambda value: value[0],
)
def test_a_tilde_that_the_shell_left_alone(cli, path, home, command, made):
    shutil.copy(path, home / "m.gguf")
    (home / "text").write_text("Some words to work on.")
    result = cli(command[0], "~/my files/m.gguf", *(str(part).format("~/my files") for part in command[1:]))
    assert result.status == 0, result.err
    assert (home / made).stat().st_size
