import codecs
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import pyllm
from pyllm.cli import terminal
from tests.support.models import write_gguf
from tests.support.vocabulary import IM_END, VOCAB_SIZE

GREEDY = ["--temp", 0, "-n", 12, "-t", 1]
ENDLESS = ["--raw", "Hello", "--ignore-eos", "-t", 1, "-c", 1 << 20, "--rope-scale", 2048]
HELLO = [{"role": "user", "content": "Hello"}]
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def shown(completion):
    return completion.text.removesuffix("\n") + "\n"


@pytest.fixture
def prompt_of(cli, path, model):
    """The text of the tokens that a command line gives the model."""

    def run(*arguments, **streams):
        result = cli("run", path, *arguments, "-n", 0, "--verbose", **streams)
        assert result.status == 0, result.err
        tokens = re.findall(r" (\d+):['\"]", re.search("prompt tokens:.*", result.err)[0])
        return model.tokenizer.decode(map(int, tokens), show_special=True)

    return run


def test_a_real_model_answers(hub_model, spawn):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub_model(name)
    process = spawn("run", name, "What is the capital of France?", "--seed", 1, "-n", 64)
    assert b"Paris" in process.communicate()[0]
    assert process.returncode == 0


@pytest.mark.parametrize("form", ["{} Hello", "-m {} Hello", "-hf {} -p Hello", "{} --prompt Hello"])
def test_the_reply_is_that_of_chat(cli, path, model, form):
    result = cli("run", *(word.format(path) for word in form.split()), *GREEDY)
    assert result.out == shown(model.chat(HELLO, temperature=0, max_tokens=12))
    assert (result.status, result.err) == (0, "note: the reply was cut short at the limit of 12 tokens (-n)\n")


@pytest.mark.parametrize(
    ("flags", "sampling", "loading"),
    [
        ("--temp 3", {"temperature": 3}, {}),
        ("--top-k 2", {"top_k": 2}, {}),
        ("--top-p 0.2", {"top_p": 0.2}, {}),
        ("--min-p 0.8", {"min_p": 0.8}, {}),
        ("--seed 2", {"seed": 2}, {}),
        ("-c 20", {}, {"n_ctx": 20}),
        ("--quantize q4_0", {}, {"quantize": "q4_0"}),
        ("--rope-freq-base 5", {}, {"rope_freq_base": 5}),
        ("--rope-scale 4", {}, {"rope_scale": 4}),
        ("--rope-freq-scale 0.25", {}, {"rope_scale": 4}),
        ("--override-kv llama.rope.freq_base=5", {}, {"rope_freq_base": 5}),
        ("--override-kv llama.rope.freq_base=float:5", {}, {"rope_freq_base": 5}),
        (
            "--override-kv tokenizer.ggml.add_bos_token=bool:true",
            {},
            {"overrides": {"tokenizer.ggml.add_bos_token": 1}},
        ),
    ],
)
def test_an_option_changes_the_reply_as_it_does_in_python(cli, path, model, flags, sampling, loading):
    base = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    with pyllm.load(path, threads=1, **loading) as changed:
        expected = shown(changed.generate("Hello", **base | sampling))
    assert expected != shown(model.generate("Hello", **base))
    result = cli("run", path, "--raw", "Hello", "--seed", 1, "-n", 40, "--ignore-eos", "-t", 1, *flags.split())
    assert result.out == expected


def test_options_that_leave_the_reply_alone_reach_load(cli, path, monkeypatch):
    seen, load = {}, pyllm.load
    monkeypatch.setattr(pyllm, "load", lambda *source, **options: seen.update(options) or load(*source, **options))
    flags = "-b 3 -ctk f32 -ctv Q8_0 --no-mmap --no-repack --rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 64"
    flags += " --yarn-ext-factor 0.5 --yarn-attn-factor 1.5 --yarn-beta-fast 16 --yarn-beta-slow 2"
    assert cli("run", path, "Hello", *GREEDY, *flags.split()).status == 0
    expected = {
        "threads": 1,
        "batch_size": 3,
        "kv_type": ("f32", "q8_0"),
        "mmap": False,
        "repack": False,
        "yarn_orig_ctx": 64,
    }
    expected |= {"yarn_ext_factor": 0.5, "yarn_attn_factor": 1.5, "yarn_beta_fast": 16, "yarn_beta_slow": 2}
    assert seen.items() >= expected.items()


def test_llama_cpp_values_that_mean_the_default(cli, path):
    flags = "-n -1 -c 0 --seed -1 -ngl 0 -fa on -t -1 --rope-freq-base 0 --yarn-ext-factor -1 --ignore-eos"
    first, second = (cli("run", path, "x" * 450, *flags.split()) for _ in range(2))
    assert first.err == "note: the reply was cut short because the context of 512 tokens is full (-c)\n"
    assert first.out != second.out


def test_stop_strings_and_the_end_of_the_turn(cli, path, model):
    whole = model.generate("Hello", temperature=0, max_tokens=12)
    stop = next(letter for letter in whole.text[2:] if letter.isalnum() and letter not in whole.text[:2])
    result = cli("run", path, "--raw", "Hello", *GREEDY, "--stop", stop, "--stop", "never")
    assert result == (0, whole.text.partition(stop)[0] + "\n", "")

    ending = ["--override-kv", f"tokenizer.ggml.eos_token_id=int:{whole.tokens[3]}"]
    assert whole.tokens[3] != IM_END
    assert cli("run", path, "--raw", "Hello", *GREEDY, *ending).err == ""
    assert "cut short" in cli("run", path, "--raw", "Hello", *GREEDY, *ending, "--ignore-eos").err


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_piped_text_and_files_in_any_encoding(prompt_of, tmp_path, mark, encoding):
    data = f"{mark}café\r\n日本\r\n".encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    assert prompt_of("--raw", stdin=data) == prompt_of("--raw", "-f", tmp_path / "prompt.txt") == "café\n日本"


def test_piped_text_comes_before_the_prompt(prompt_of):
    assert prompt_of("Sum up.", "--system", "Be brief.", stdin=b"A text.\n") == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nA text.\n\nSum up.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_template_as_source_file_or_name(prompt_of, cli, path, tmp_path):
    source = "{{ messages[0].content }}{{ ' aloud' if think else ' quietly' }}{{ tail }}{#" + "x" * 300 + "#}"
    (tmp_path / "own.txt").write_bytes(codecs.BOM_UTF8 + source.encode())
    assert prompt_of("Hi", "--chat-template", source, "--template-arg", "think=true") == "Hi aloud"
    variables = ["--template-arg", "think=False", "--template-arg", "tail=, a=b"]
    assert prompt_of("Hi", "--chat-template", tmp_path / "own.txt", *variables) == "Hi quietly, a=b"
    named = write_gguf(tmp_path / "named.gguf", metadata={"tokenizer.chat_template.plain": "{{ messages[0].content }}"})
    assert cli("run", named, "Hi", "--chat-template", "plain", *GREEDY) == cli("run", path, "--raw", "Hi", *GREEDY)


def test_a_warning_is_one_line_and_comes_once(cli, path):
    lines = cli("run", path, "Hello", *GREEDY, "--template-arg", "unheard=1", "-v").err.splitlines()
    assert [line.split()[0] for line in lines] == ["loaded", "warning:", "prompt", "note:", "prompt:", "reply:"]
    assert "'unheard'" in lines[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "the prompt is empty"),
        ("Hi -ngl 99 --device cpu", "n_gpu_layers=99 contradicts"),
        ("Hi -fa off", "-fa takes on or auto"),
        ("Hi -ctk q8_0 -ctv q5_1", "q5_1"),
        ("Hi --kv-type f32 -ctk f16 -ctv f16", "contradicts"),
        ("Hi --raw --system x", "--raw uses no chat template"),
        ("Hi --raw --template-arg a=1", "--raw uses no chat template"),
        ("Hi -p Ho", "either as an argument or with -p"),
        ("Hi -m other.gguf", "name one model"),
        ("Hi -c 4", "n_ctx=4"),
        ("Hi --top-p 2", "top_p"),
        ("Hi --rope-scale 2 --rope-freq-scale 2", "either --rope-scale"),
        ("Hi --yarn-beta-fast 8", "no effect"),
        ("Hi --override-kv nothing", "KEY=VALUE"),
        ("Hi --override-kv a.b=1", "no effect"),
        ("Hi --override-kv llama.block_count=int:two", "'two' is not of the type int"),
        ("Hi --chat-template missing.jinja", "cannot read 'missing.jinja'"),
        ("Hi --chat-template unknown", "neither Jinja source"),
        ("-f missing.txt", "cannot read 'missing.txt'"),
    ],
)
def test_refusals(cli, path, flags, cause):
    assert cause in cli("run", path, *flags.split()).error


def test_bad_files_and_input(cli, path, tmp_path):
    assert "name one model" in cli("run").error
    assert "file not found" in cli("run", tmp_path / "missing.gguf", "Hi").error
    assert "not valid UTF-8 text, at byte 3" in cli("run", path, stdin=b"caf\xe9!").error
    assert "--raw needs a prompt" in cli("run", path, "--raw", terminal=["stdin"]).error
    broken = write_gguf(tmp_path / "nan.gguf", tensors={"output.weight": np.full((VOCAB_SIZE, 64), np.nan, np.float32)})
    assert "'output.weight' holds a NaN" in cli("run", broken, "Hi", "--check-tensors").error


def test_only_a_pipe_gets_control_characters(cli, path, tmp_path):
    command = "run", path, "--raw", "Hello", "--temp", 9, "--top-k", 0, "--seed", 1, "-n", 400, "--ignore-eos", "-t", 1
    piped, seen = cli(*command).out, cli(*command, terminal=["stdout"]).out
    assert CONTROL.search(piped)
    assert not CONTROL.search(seen)
    assert seen == terminal.printable(piped.replace("\r", ""))

    template = "{{ raise_exception('\x1b[2J\nsecond line') }}{{ messages }}"
    hostile = write_gguf(tmp_path / "hostile.gguf", metadata={"tokenizer.chat_template": template})
    assert not CONTROL.search(cli("run", hostile, "Hi").error)


def test_drafts_and_shifts(cli, path):
    line = ["run", path, "Hi", "--raw", "-n", 90, "--temp", 0, "--ignore-eos", "-c", 32]
    expected = pyllm.load(path, n_ctx=32).generate(
        "Hi", max_tokens=90, temperature=0, ignore_eos=True, shift=True, shift_keep=5
    )
    for flags in ([], ["--draft-ngram", "--draft-max", 4], ["-md", path]):
        assert cli(*line, "--context-shift", "--keep", 5, *flags).out.rstrip("\n") == expected.text.rstrip("\n")
    assert "drafts: " in cli(*line, "-md", path, "-v").err
    assert "either" in cli(*line, "-md", path, "--draft-ngram").err


def test_the_progress_bar_needs_a_terminal(cli, path, monkeypatch):
    monkeypatch.setattr("pyllm.progress._QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    plain, watched = cli("run", path, "Hi", *GREEDY), cli("run", path, "Hi", *GREEDY, terminal=["stderr"])
    assert "Loading" in watched.err
    assert "Loading" not in plain.err
    assert watched.out == plain.out


def test_a_closed_pipe_is_quiet(spawn, path):
    process = spawn("run", path, *ENDLESS)
    process.stdout.read(1)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_is_quiet(spawn, path):
    process = spawn("run", path, *ENDLESS)
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_output_that_cannot_be_written_is_one_line(spawn, path):
    with Path(path).open("rb") as read_only:
        process = spawn("run", path, "Hello", *GREEDY, stdout=read_only)
        assert re.fullmatch(rb"error: .*\n", process.communicate()[1])
    assert process.returncode == 1
