"""Every pre-tokenizer type against llama-tokenize, on real vocabularies extended to show where text is split."""

import hashlib
import json
import struct
import subprocess
import time
from pathlib import Path

import pytest

from pyllm.formats import open_gguf
from pyllm.text import Tokenizer
from pyllm.text.pipelines import known_pre_tokenizers, merge_pipeline
from tests.support.vocabulary import TOKENS, bpe_metadata, write_vocabulary_gguf
from tests.text import samples

TYPES = known_pre_tokenizers()
TEXT = "\n".join(samples.EVERYTHING)

# Digests of llama-tokenize's ids (commit f5e6915), for the types that its packaged build 9222 lacks or gets wrong.
# If the samples change, a failure under a current build prints the new digest.
RECORDED = json.loads(Path(__file__).with_name("recorded_digests.json").read_text())

# Where llama.cpp's regex engine cannot express a model's pattern, pyllm follows the model. Each entry is the sample
# on which the two differ, a text of that sort with the model's split, and the types affected.
CASED = ["tekken", "tekken-num3", "pixtral", "nemotron-3.5-embed", "gpt-4o", "granite-embed-multi-97m", "inkling2"]
CASED += ["kanana2", "llama4", "minimax-m2", "talkie"]
CASE_BLIND = ["tiny_aya", "cohere2moe", "kimi-k2", "youtu", "flint"]
DEPARTURES = [
    (samples.OTHER_CASE_CHANGES, ["привет", "Мир"], CASED + CASE_BLIND),
    (samples.ASCII_CASE_CHANGES, ["get", "Element"], CASE_BLIND),
    (samples.COMBINING_MARKS, ["नमस्ते", " दुनिया"], ["kimi-k2"]),
    (samples.UNUSUAL_NUMBERS, ["at", "  ", "1", "234", " ", "123", "4", "abc"], ["tiny_aya", "cohere2moe"]),
    (samples.UNUSUAL_BLANKS, ["b", "\u2003", "c"], ["deepseek-llm", "deepseek-coder"]),
]


def in_byte_alphabet(text):
    return "".join(TOKENS[byte] for byte in text.encode())


def revealing(tokens, merges, texts):
    """Add a token for every short stretch of the texts, so that only a split keeps two neighbours apart."""
    stretches = dict.fromkeys(
        stretch
        for length in range(1, 7)
        for text in texts
        for start in range(len(text) - length + 1)
        if " " not in (stretch := text[start : start + length])
    )
    joins = (f"{stretch[:cut]} {stretch[cut:]}" for stretch in stretches for cut in range(1, len(stretch)))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "placeholder",
        # No merge makes the last token, so it shows which types take whole words.
        "tokenizer.ggml.tokens": list(dict.fromkeys([*tokens, *stretches, "Ġpneumonoultra"])),
        "tokenizer.ggml.merges": list(dict.fromkeys([*merges, *joins])),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.unknown_token_id": 0,
    }


@pytest.fixture(scope="module")
def vocabulary_file(test_data, tmp_path_factory):
    """A function from a type's name to a GGUF file of that type."""
    path = tmp_path_factory.mktemp("types") / "vocabulary.gguf"
    gpt2 = open_gguf(test_data / "vocab/ggml-vocab-gpt-2.gguf", tensors=False).metadata
    llama = open_gguf(test_data / "vocab/ggml-vocab-llama-spm.gguf", tensors=False).metadata
    marked = TEXT.replace(" ", "▁")
    # GPT-2's first merges are enough, and the file is loaded two hundred times.
    tokens, merges = (
        gpt2.strings("tokenizer.ggml.tokens")[: 256 + 10_000],
        gpt2.strings("tokenizer.ggml.merges")[:10_000],
    )
    in_bytes = revealing(tokens, merges, [in_byte_alphabet(TEXT)])
    in_characters = revealing(
        [*llama["tokenizer.ggml.tokens"], " "], [], [marked, marked.replace("\n", "\n▁"), TEXT.lower()]
    )
    contents = [write_vocabulary_gguf(path, metadata).read_bytes() for metadata in (in_bytes, in_characters)]

    def stored(text):
        return struct.pack("<Q", len(text)) + text.encode()

    def write(name):
        # Writing the file anew would take a second for each type.
        content = contents[TYPES[name].characters].replace(stored("placeholder"), stored(name), 1)
        path.write_bytes(content.replace(stored("gpt2"), stored(name), 1) if name == "whitespace" else content)
        return path

    return write


def digest(ids):
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


def words(name, text):
    splitter = merge_pipeline({}, [], TYPES[name]).pre_tokenizer
    return [word for word, _ in splitter.pre_tokenize_str(text)]


@pytest.mark.parametrize("name", TYPES)
def test_agrees_with_llama_tokenize(name, vocabulary_file, llama_tool):
    departing = [sample for sample, _, names in DEPARTURES if name in names]
    text = "\n".join(sample for sample in samples.EVERYTHING if sample not in departing)
    path = vocabulary_file(name)
    ours = Tokenizer.load(path).encode(text, add_special=True)

    command = [llama_tool("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
    run = subprocess.run(command, input=text.encode(), capture_output=True)
    theirs = json.loads(run.stdout) if run.returncode == 0 else run.stderr[-300:]
    if name in RECORDED:
        assert digest(ours) == RECORDED[name], f"this llama-tokenize gives {run.returncode or digest(theirs)}"
    else:
        assert ours == theirs


def test_the_comparison_tells_every_pattern_from_every_other(vocabulary_file):
    one_of_each = {(pre.split, pre.replace, pre.whole_words): name for name, pre in TYPES.items()}.values()
    results = {}
    for name in one_of_each:
        results.setdefault(digest(Tokenizer.load(vocabulary_file(name)).encode(TEXT)), []).append(name)
    assert [names for names in results.values() if len(names) > 1] == []


@pytest.mark.parametrize(("name", "split"), [(name, split) for _, split, names in DEPARTURES for name in names])
def test_follows_the_model_where_llama_cpp_approximates(name, split):
    assert words(name, "".join(split)) == [in_byte_alphabet(word) for word in split]


@pytest.mark.parametrize("name", [name for name, pre in TYPES.items() if not pre.characters])
def test_byte_level_types_lose_no_text(name, from_metadata):
    tokenizer = from_metadata(bpe_metadata() | {"tokenizer.ggml.pre": name})
    text = TEXT.replace("\u200c", "")  # One type removes this on purpose.
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_long_run_of_blanks_takes_linear_time():
    start = time.process_time()
    assert len(words("deepseek-llm", " " * 100_000 + "1")) == 2
    assert time.process_time() - start < 2
