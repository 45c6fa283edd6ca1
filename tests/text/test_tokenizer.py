import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllm.errors import ArgumentError, ModelFileError, ModelWarning, UnsupportedError
from pyllm.text import Tokenizer, encode_chat, encode_prompt
from tests.support.streams import TextStream
from tests.support.vocabulary import (
    CONTROL,
    END_OF_TEXT,
    IM_END,
    IM_START,
    NORMAL,
    TOKENS,
    USER_DEFINED,
    VOCAB_SIZE,
    bpe_metadata,
    sentencepiece_metadata,
)
from tests.text import samples

HELLO = TOKENS.index("Hello")


def extended(metadata, types):
    """The metadata with more tokens, given as a dict from text to type."""
    metadata["tokenizer.ggml.tokens"] += types.keys()
    metadata["tokenizer.ggml.token_type"] += types.values()
    if "tokenizer.ggml.scores" in metadata:
        metadata["tokenizer.ggml.scores"] += [0.0] * len(types)
    return metadata


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-llm", "falcon", "gpt-2", "llama-spm", "phi-3"])
def test_real_vocabularies_give_the_expected_ids(name, test_data):
    path = test_data / f"vocab/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = Tokenizer.load(path)
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected
    if name != "bert-bge":  # WordPiece loses case and blanks.
        assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_sentencepiece_prompts_agree_with_llama_tokenize(name, test_data, llama_tokenize):
    path = test_data / f"vocab/ggml-vocab-{name}.gguf"
    text = "\n".join([*samples.EVERYTHING, "<|user|>\n Hi<|end|>\n<|assistant|>a</s> b<s>c <|endoftext|> d"])
    assert encode_prompt(Tokenizer.load(path), text) == llama_tokenize(path, text)


def test_phi3_end_tokens_are_control_tokens_though_the_file_says_otherwise(test_data):
    tokenizer = Tokenizer.load(test_data / "vocab/ggml-vocab-phi-3.gguf")
    assert set(map(tokenizer.piece, tokenizer.end_ids)) == {"</s>", "<|end|>", "<|endoftext|>"}
    assert tokenizer.end_ids.isdisjoint(tokenizer.encode("a</s>b<|end|>"))


def test_basics(bpe):
    assert bpe.encode("Hello the\0") == [HELLO, TOKENS.index("Ġthe"), 0]
    assert bpe.encode("") == []
    assert bpe.encode("Hello\n" * 10_000) == [HELLO, 10] * 10_000
    assert (bpe.vocab_size, bpe.bos_id, bpe.eos_id) == (VOCAB_SIZE, END_OF_TEXT, IM_END)
    assert bpe.end_ids == {END_OF_TEXT, IM_END}
    assert [bpe.token_bytes(token) for token in (HELLO, 32, 0xF0, IM_END)] == [b"Hello", b" ", b"\xf0", b""]
    assert [bpe.piece(token) for token in (HELLO, 32, 0xF0, IM_END)] == ["Hello", " ", "\\xf0", "<|im_end|>"]
    assert bpe.decode(np.array([HELLO, 0xF0, IM_END, 33], np.int32)) == "Hello\ufffd!"
    assert bpe.decode([HELLO, IM_END], show_special=True) == "Hello<|im_end|>"


def test_sentencepiece_adds_a_space_and_takes_it_away(spm, from_metadata):
    assert list(map(spm.piece, spm.encode("Hello the é"))) == [" Hello", " the", " ", "\\xc3", "\\xa9"]
    for text in [" Hello", "  ", *samples.EVERYTHING]:
        assert spm.decode(spm.encode(text, add_special=True)) == text
    bare = from_metadata(sentencepiece_metadata() | {"tokenizer.ggml.add_space_prefix": False})
    assert list(map(bare.piece, bare.encode("Hello"))) == ["He", "llo"]
    assert bare.decode(bare.encode(" Hello")) == " Hello"


def test_control_strings_are_text_unless_parsed(bpe):
    assert bpe.encode("a<|im_end|>b") == list(b"a<|im_end|>b")
    assert bpe.encode("a<|im_end|>b", parse_special=True) == [97, IM_END, 98]


def test_user_defined_tokens_match_even_inside_a_word(from_metadata):
    tokenizer = from_metadata(extended(bpe_metadata(), {"<thé>": USER_DEFINED}))
    assert tokenizer.encode("a<thé>b") == [97, VOCAB_SIZE, 98]
    assert tokenizer.decode([97, VOCAB_SIZE, 98]) == "a<thé>b"


def test_merges_cannot_reach_a_control_token(from_metadata):
    metadata = extended(bpe_metadata(), {"##": CONTROL})
    metadata["tokenizer.ggml.merges"].append("# #")
    tokenizer = from_metadata(metadata)
    assert tokenizer.encode("##") == list(b"##")
    assert encode_chat(tokenizer, [{"role": "user", "content": "##"}]).count(VOCAB_SIZE) == 0


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_prompt_gets_one_bos_where_the_model_wants_one(make_bpe, add_bos):
    tokenizer = make_bpe(add_bos=add_bos)
    assert encode_prompt(tokenizer, "Hello") == [END_OF_TEXT] * add_bos + [HELLO]
    assert encode_prompt(tokenizer, "") == [END_OF_TEXT] * add_bos
    assert encode_prompt(tokenizer, "<|endoftext|>Hello") == [END_OF_TEXT, HELLO]
    assert tokenizer.encode("Hello", add_special=True) == [END_OF_TEXT] * add_bos + [HELLO]
    assert tokenizer.encode("Hello") == [HELLO]


def test_eos_is_added_to_texts_but_not_to_prompts(from_metadata):
    tokenizer = from_metadata(bpe_metadata() | {"tokenizer.ggml.add_eos_token": True})
    assert tokenizer.encode("Hello", add_special=True) == [HELLO, IM_END]
    assert encode_prompt(tokenizer, "Hello") == [HELLO]


@pytest.mark.parametrize(
    ("types", "ends"),
    [
        ({"<|eot_id|>": CONTROL, "<end_of_turn>": USER_DEFINED, "<|user|>": CONTROL}, {"<|eot_id|>", "<end_of_turn>"}),
        ({"<|end|>": CONTROL}, {"<|end|>"}),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, {"<|return|>", "<|call|>"}),
        ({"[gMASK]": CONTROL, "<|user|>": CONTROL, "<|observation|>": CONTROL}, {"<|user|>", "<|observation|>"}),
        ({"<|eos|>": CONTROL, "<|separator|>": CONTROL}, {"<|eos|>", "<|separator|>"}),
        ({"<|separator|>": CONTROL, "<|role_end|>": CONTROL}, {"<|role_end|>"}),
        ({"[EOS]": CONTROL, "[EOT]": CONTROL, "<|im_middle|>": CONTROL}, {"[EOS]", "[EOT]"}),
        ({"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED, "<|turn>": CONTROL}, {"<turn|>", "<|tool_response>"}),
        ({"</s>": NORMAL}, set()),
        ({"<b>": USER_DEFINED, "</s>": USER_DEFINED}, set()),
    ],
)
def test_well_known_end_tokens(from_metadata, types, ends):
    tokenizer = from_metadata(extended(bpe_metadata(), types))
    assert set(map(tokenizer.piece, tokenizer.end_ids - {END_OF_TEXT, IM_END})) == ends


def test_the_markers_of_reasoning_appear_in_the_output(from_metadata):
    harmony = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
    tokenizer = from_metadata(extended(bpe_metadata(), dict.fromkeys(harmony, CONTROL)))
    reply = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    ids = tokenizer.encode(reply + "<|return|>", parse_special=True)
    assert tokenizer.decode(ids) == "".join(map(TextStream(tokenizer).push, ids)) == reply
    assert max(tokenizer.encode(reply)) < VOCAB_SIZE

    tokenizer = from_metadata(extended(bpe_metadata(), dict.fromkeys(["<|channel>", '<|"|>', "<|turn>"], CONTROL)))
    assert tokenizer.decode(range(VOCAB_SIZE, VOCAB_SIZE + 3)) == '<|channel><|"|>'


def test_declared_end_tokens(from_metadata):
    tokenizer = from_metadata(
        bpe_metadata() | {"tokenizer.ggml.eot_token_id": 10, "tokenizer.ggml.eom_token_id": IM_START}
    )
    assert tokenizer.end_ids == {END_OF_TEXT, IM_END, IM_START, 10}
    assert tokenizer.decode(tokenizer.encode("\n")) == "\n"


def test_duplicate_empty_and_invalid_tokens_keep_their_ids(from_metadata):
    metadata = extended(sentencepiece_metadata(), {"": CONTROL})
    size = len(metadata["tokenizer.ggml.tokens"])
    extended(metadata, {"▁Hello": NORMAL, b"\xff\xfe": NORMAL})
    metadata["tokenizer.ggml.tokens"] = [
        t.encode() if isinstance(t, str) else t for t in metadata["tokenizer.ggml.tokens"]
    ]
    tokenizer = from_metadata(metadata)
    assert [tokenizer.token_bytes(token) for token in range(size - 1, size + 2)] == [b"", b" Hello", b"\xff\xfe"]
    assert tokenizer.encode("Hello") == [metadata["tokenizer.ggml.tokens"].index("▁Hello".encode())]


def test_normalizer_keys(from_metadata):
    keys = {"tokenizer.ggml.normalizer.nfc": True, "tokenizer.ggml.normalizer.lowercase": True}
    assert from_metadata(bpe_metadata()).encode("E\u0301") == list("E\u0301".encode())
    assert from_metadata(bpe_metadata() | keys).encode("E\u0301") == list("é".encode())


def test_an_unknown_pre_tokenizer_says_how_to_override_it(from_metadata):
    metadata = bpe_metadata() | {"tokenizer.ggml.pre": "from-the-future"}
    with pytest.raises(UnsupportedError, match=r"'from-the-future'.*overrides=.*tokenizer\.ggml\.pre.*--override-kv"):
        from_metadata(metadata)
    assert from_metadata(metadata, overrides={"tokenizer.ggml.pre": "qwen2"}).encode("Hello") == [HELLO]


def test_a_missing_pre_tokenizer_warns(from_metadata):
    metadata = bpe_metadata()
    del metadata["tokenizer.ggml.pre"]
    with pytest.warns(ModelWarning, match="names no pre-tokenizer"):
        assert from_metadata(metadata).encode("Hello") == [HELLO]


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("model", "plamo2", UnsupportedError, "'plamo2'"),
        ("model", "none", ModelFileError, "no vocabulary"),
        ("model", "no_vocab", ModelFileError, "no vocabulary"),
        ("tokens", 7, ModelFileError, "tokenizer.ggml.tokens"),
        ("token_type", [1, 1], ModelFileError, "token_type has 2 entries"),
        ("merges", ["x yyyyyyyyyyyyyyyyyyyy"], ModelFileError, "merge 'x y"),
        ("merges", ["Hel lo"], ModelFileError, "Hel"),
        ("eos_token_id", 9999, ModelFileError, "eos_token_id is 9999"),
    ],
)
def test_bad_metadata_is_named(from_metadata, key, value, error, message):
    with pytest.raises(error, match=message):
        from_metadata(bpe_metadata() | {f"tokenizer.ggml.{key}": value})


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("encode", "ab\ud83d", r"lone surrogate U\+D83D at index 2"),
        ("encode", b"bytes", "must be a string, not bytes"),
        ("decode", [VOCAB_SIZE], f"token id {VOCAB_SIZE} is outside"),
        ("decode", [-1], "token id -1 is outside"),
        ("decode", [1.0], "must be an integer, not float"),
        ("decode", 5, "sequence of token ids, not int"),
        ("piece", VOCAB_SIZE, "is outside"),
        ("token_bytes", None, "must be an integer"),
    ],
)
def test_bad_arguments_are_named(bpe, method, argument, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(bpe, method)(argument)


def test_threads_do_not_disturb_each_other(bpe):
    text = "Hello<|im_end|>" * 20
    calls = [
        lambda: bpe.encode(text),
        lambda: bpe.encode(text, parse_special=True),
        lambda: encode_chat(bpe, [{"role": "user", "content": text}]),
    ]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda call: call(), calls * 100))
    assert results == [call() for call in calls] * 100


def test_importing_is_light():
    code = "import sys, pyllm.text; print({'tokenizers', 'jinja2'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_pickled_tokenizer_still_takes_control_strings_as_text(bpe, spm):
    for tokenizer in (bpe, spm):
        twin, text = pickle.loads(pickle.dumps(tokenizer)), f"Hello {tokenizer.piece(tokenizer.eos_id)} there"
        assert twin.encode(text) == tokenizer.encode(text)
        assert twin.encode(text, parse_special=True) == tokenizer.encode(text, parse_special=True)
