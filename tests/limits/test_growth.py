"""Ten times the job takes no more than about ten times the work and the memory.

Work is the number of lines of Python that run. What native code does is tested at a size where quadratic time would
pass the cap on the processor many times over.
"""

import json
import random
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Regex, pre_tokenizers

import pyllm
from pyllm.formats import open_gguf
from pyllm.formats.safetensors import read_safetensors
from pyllm.text import Tokenizer, encode_chat
from pyllm.text.split_patterns import LINEAR
from tests.support.models import write_file, write_gguf
from tests.support.vocabulary import bpe_metadata, write_bpe_files, write_vocabulary_gguf
from tests.text.replies import TOOLS, prepare, read_tokens, vocabulary


def prompt(scale, folder):
    model = pyllm.load(write_gguf(folder / "m.gguf", layers=1, context_length=8192), threads=1)
    return lambda: model.generate("Hello there, 世界. " * 20 * scale, max_tokens=1)


def output(scale, folder):
    model = pyllm.load(write_gguf(folder / "m.gguf", layers=1, context_length=8192), threads=1)
    options = {"max_tokens": 40 * scale, "ignore_eos": True, "stop": ["never so"], "seed": 0, "repeat_penalty": 1.1}
    return lambda: list(model.generate("Hello", stream=True, **options))


def tokens(scale, folder):
    metadata = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [f"{n:05}" for n in range(2000 * scale)]}
    path = write_vocabulary_gguf(folder / "m.gguf", metadata)
    return lambda: Tokenizer.load(path)


def layers(scale, folder):
    path = write_gguf(folder / "m.gguf", vocabulary=False, layers=4 * scale, width=32, hidden=32)
    return lambda: pyllm.load(path, threads=1).generate([1], max_tokens=1)


def tensors(scale, folder):
    arrays = {f"blk.{number}.weight": np.ones(8, np.float32) for number in range(100 * scale)}
    save_file(arrays, folder / "m.safetensors")
    path = write_file(folder / "m.gguf", "llama", {}, arrays)
    return lambda: (open_gguf(path), read_safetensors([folder / "m.safetensors"]))


def messages(scale, folder):
    conversation = [{"role": "user", "content": "Is <|im_end|> text?"}, {"role": "assistant", "content": "Yes."}]
    return lambda: encode_chat(vocabulary("control"), conversation * 20 * scale)


def calls(scale, folder):
    call = {"name": "book", "arguments": {"city": "Rome " * 20 * scale}}
    text = f"<think>{'Hm. ' * 20 * scale}</think><tool_call>{json.dumps(call)}</tool_call>"
    reply = prepare(tools=TOOLS, tool_format="hermes", reasoning_format="think")
    ids = vocabulary("control").encode(text, parse_special=True)
    return lambda: read_tokens(reply, ids).calls[0]


def cost(job):
    """The lines that it runs, and the most bytes that Python holds for it."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        job()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(previous)
        tracemalloc.stop()


@pytest.mark.parametrize("make", [prompt, output, tokens, layers, tensors, messages, calls])
def test_growth_is_linear(make, tmp_path_factory):
    make(1, tmp_path_factory.mktemp("warm"))()  # For imports and caches.
    small, large = (cost(make(scale, tmp_path_factory.mktemp("job"))) for scale in (1, 10))
    assert small[0] < large[0] < 11 * small[0]
    assert large[1] < 20 * small[1]  # A table that has just grown is half empty.


@pytest.mark.parametrize(("name", "run"), [("deepseek-llm", " "), ("afmoe", "1"), ("superbpe", "1"), ("tiny_aya", "1")])
def test_a_long_run_is_split_in_linear_time(capped, tmp_path, name, run):
    path = write_vocabulary_gguf(tmp_path / "m.gguf", bpe_metadata() | {"tokenizer.ggml.pre": name})
    assert (
        capped("result = len(pyllm.Tokenizer.load(path).encode(run * 150_000 + '1x'))", path=path, run=run) == 150_002
    )


def test_so_it_is_by_deepseeks_own_tokenizer_json(capped, tmp_path):
    path = write_bpe_files(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    split = {"type": "Split", "pattern": {"Regex": r"\s+$"}, "behavior": "Isolated", "invert": False}
    content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, content["pre_tokenizer"]]}
    path.write_text(json.dumps(content, indent=2))
    assert capped("result = len(pyllm.Tokenizer.load(path).encode(' ' * 150_000 + '1'))", path=tmp_path) == 150_001


@pytest.mark.parametrize("published", LINEAR)
def test_the_linear_patterns_split_as_the_published_ones(published):
    theirs, ours = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (published, LINEAR[published]))
    generator = random.Random(0)
    for _ in range(2000):
        runs = (generator.choice("1111 \n\r٣²a_.語") * generator.choice([1, 1, 2, 3, 4, 7]) for _ in range(6))
        text = "".join(runs)
        assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def test_a_long_key_over_many_values(capped, tmp_path):
    code = "pyllm.text.render_chat(pyllm.Tokenizer.load(path), [{**message, 'k' * 9_000_000: [0] * 100_000}])"
    capped(code, path=write_bpe_files(tmp_path), message={"role": "user", "content": "Hi"})
