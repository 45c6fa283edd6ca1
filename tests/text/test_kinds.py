"""Each kind of vocabulary on small files: its keys, its defaults and its damaged forms."""

import base64
import json
import random

import pytest

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats import open_gguf
from pyllm.text import Tokenizer, encode_chat, encode_pairs, encode_prompt
from tests.support import vocabulary
from tests.support.streams import TextStream
from tests.support.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, write_vocabulary_gguf
from tests.text import samples

TEXT = "\n".join(samples.EVERYTHING)
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "cafe",
    "café",
    "CAFÉ",
    "CAFE",
    "##s",
    ".",
    "[",
    "]",
    "sep",
    "中",
]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def spelled(tokenizer, text, **options):
    return "|".join(map(tokenizer.piece, tokenizer.encode(text, **options)))


def streamed(tokenizer, ids):
    stream = TextStream(tokenizer)
    return "".join(map(stream.push, ids)) + stream.finish()


def write_json(path, content):
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("lowercase", "strip_accents", "word"),
    [(None, None, "cafe"), (True, False, "café"), (False, None, "CAFÉ"), (False, True, "CAFE")],
)
def test_wordpiece_case_and_accents(from_metadata, tmp_path, lowercase, strip_accents, word):
    def given(**settings):
        return {key: value for key, value in settings.items() if value is not None}

    settings = given(lowercase=lowercase, strip_accents=strip_accents)
    metadata = vocabulary.wordpiece_metadata(WORDS) | {f"tokenizer.ggml.normalizer.{k}": v for k, v in settings.items()}
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(WORDS).encode())
    write_json(tmp_path / "tokenizer_config.json", given(do_lower_case=lowercase, strip_accents=strip_accents))
    for tokenizer in (from_metadata(metadata), Tokenizer.load(tmp_path)):
        assert spelled(tokenizer, "CAFÉs. 中x", add_special=True) == f"[CLS]| {word}|s|.| 中|[UNK]|[SEP]"
        assert tokenizer.decode(tokenizer.encode("CAFÉs . 中", add_special=True)) == f"{word}s. 中"


def test_wordpiece_is_framed_whatever_the_file_says(from_metadata):
    metadata = vocabulary.wordpiece_metadata(WORDS) | keys(add_bos_token=False, add_eos_token=False)
    assert spelled(from_metadata(metadata), "[SEP]", add_special=True) == "[CLS]| [| sep| ]|[SEP]"
    assert spelled(from_metadata(metadata, overrides=keys(add_bos_token=False)), "", add_special=True) == "[SEP]"


def test_wordpiece_finds_its_special_and_added_tokens(from_metadata):
    metadata = vocabulary.wordpiece_metadata([*WORDS, "c++"])
    metadata["tokenizer.ggml.token_type"] = [NORMAL] * len(WORDS) + [USER_DEFINED]
    tokenizer = from_metadata({key: value for key, value in metadata.items() if not key.endswith("_id")})
    assert spelled(tokenizer, "C++ x", add_special=True) == "[CLS]| c++|[UNK]|[SEP]"


@pytest.mark.parametrize(
    ("changes", "template", "segments"),
    [
        ({}, "[CLS]| cafe|[SEP]|.|[SEP]", [0, 0, 0, 1, 1]),
        (keys(token_type_count=1), "[CLS]| cafe|[SEP]|.|[SEP]", [0] * 5),
        (keys(add_sep_token=True), "[CLS]| cafe|[SEP]|[SEP]|.|[SEP]", [0] * 6),
    ],
)
def test_wordpiece_pairs(from_metadata, changes, template, segments):
    tokenizer = from_metadata(vocabulary.wordpiece_metadata(WORDS) | changes)
    ((ids, found),) = encode_pairs(tokenizer, [("cafe", ".")])
    assert ("|".join(map(tokenizer.piece, ids)), found) == (template, segments)


def unigram_metadata():
    scores = {"▁": -2.0, "a": -3.0, "b": -3.0, "c": -3.0, "ab": -4.0, "bc": -3.5, "▁a": -4.5, "abc": -9.0, "s": -3.0}
    return keys(
        model="t5",
        tokens=["<pad>", "</s>", "<unk>", *scores, "cc"],
        scores=[0.0, 0.0, 0.0, *scores.values(), -10000.0],
        token_type=[CONTROL, CONTROL, UNKNOWN, *[NORMAL] * len(scores), UNUSED],
    )


@pytest.mark.parametrize("add_space", [False, True])
@pytest.mark.parametrize("collapse", [False, True])
def test_unigram_agrees_with_llama_tokenize(tmp_path, llama_tokenize, add_space, collapse):
    metadata = unigram_metadata() | keys(add_space_prefix=add_space, remove_extra_whitespaces=collapse)
    metadata |= keys(add_eos_token=False)  # Builds of llama-tokenize differ in whether they add it.
    path = write_vocabulary_gguf(tmp_path / "t5.gguf", metadata)
    text = "abc  ab xyz cabc cc</s>b a  "
    assert encode_prompt(Tokenizer.load(path), text) == llama_tokenize(path, text)


def test_unigram_takes_control_strings_as_text(from_metadata):
    assert spelled(from_metadata(unigram_metadata()), "a</s>") == "a|<unk>|<unk>|s|<unk>"


def test_unigram_finds_its_unknown_token_without_a_key(from_metadata):
    tokens, types = ["<s>", "<pad>", "</s>", "<unk>", "a"], [CONTROL, CONTROL, CONTROL, UNKNOWN, NORMAL]
    assert from_metadata(keys(model="t5", tokens=tokens, token_type=types)).encode("ax") == [4, 3]


def test_gemma4_agrees_with_llama_tokenize(tmp_path, llama_tokenize):
    merges = ["▁ t", "h e", "▁t he", "▁ ▁", "\n \n", "\n\n \n", "> ▁", "e \n"]
    controls = {"<pad>": CONTROL, "<eos>": CONTROL, "<bos>": CONTROL, "<unk>": CONTROL, "<turn|>": CONTROL}
    types = controls | {"<|channel>": USER_DEFINED} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys([*"▁the>\n", "</s>", *(merge.replace(" ", "") for merge in merges)], NORMAL)
    metadata = keys(model="gemma4", tokens=list(types), token_type=list(types.values()), merges=merges)
    metadata |= keys(bos_token_id=2, eos_token_id=1, unknown_token_id=3, add_bos_token=False)
    path = write_vocabulary_gguf(tmp_path / "gemma4.gguf", metadata)
    tokenizer, text = Tokenizer.load(path), f" the\n\n\n{TEXT}<|channel> the"
    ids = encode_prompt(tokenizer, text + "<turn|>")
    assert ids == llama_tokenize(path, text + "<turn|>")
    assert tokenizer.decode(ids) == streamed(tokenizer, ids) == text
    assert set(map(tokenizer.piece, tokenizer.end_ids)) == {"<eos>", "<turn|>"}


@pytest.fixture(scope="module")
def rwkv_tokens():
    """Every byte, then stretches of the text that begin and end anywhere, even inside a character."""
    generator, data = random.Random(0), TEXT.encode()
    stretches = [data[start : start + generator.randint(2, 9)] for start in generator.choices(range(len(data)), k=2000)]
    return list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"\n\n", b"\\n", b"'\"", *stretches]))


@pytest.fixture
def rwkv_folder(rwkv_tokens, tmp_path):
    def literal(token):
        return repr(text if (text := token.decode(errors="ignore")).encode() == token else token)

    lines = [f"{token_id} {literal(token)} {len(token)}\n" for token_id, token in enumerate(rwkv_tokens, 1)]
    (tmp_path / "rwkv_vocab_v20230424.txt").write_text("".join(lines), encoding="utf-8")
    return tmp_path


def test_rwkv_agrees_with_llama_tokenize(rwkv_tokens, rwkv_folder, llama_tokenize):
    tokens = ["<s>", *(repr(token)[2:-1] for token in rwkv_tokens), "[PAD0]"]
    metadata = keys(model="rwkv", tokens=tokens, token_type=[CONTROL, *[NORMAL] * len(rwkv_tokens), UNUSED])
    path = write_vocabulary_gguf(rwkv_folder / "rwkv.gguf", metadata)
    text = TEXT + "\\n'\"\\x41"
    expected = llama_tokenize(path, text)
    for tokenizer in map(Tokenizer.load, (path, rwkv_folder)):
        assert tokenizer.encode(text, add_special=True) == expected
        assert tokenizer.decode(expected) == streamed(tokenizer, expected) == text
        assert list(map(tokenizer.token_bytes, range(len(rwkv_tokens) + 1))) == [b"", *rwkv_tokens]
        assert tokenizer.end_ids == {0}
        assert max(tokenizer.encode("[PAD0]")) <= len(rwkv_tokens)


def test_rwkv_may_end_its_turn_with_ordinary_text(rwkv_folder):
    config = {"added_tokens_decoder": {"0": {"content": "<|end|>"}}, "bos_token": "<|end|>", "eos_token": "\n\n"}
    write_json(rwkv_folder / "tokenizer_config.json", config | {"chat_template": "<|end|>{{ messages[0].content }}"})
    tokenizer = Tokenizer.load(rwkv_folder)
    assert tokenizer.end_ids == {0, 257}
    ids = encode_chat(tokenizer, [{"role": "user", "content": "<|end|>\0\n\n"}])
    assert (ids.count(0), ids[-1], tokenizer.decode(ids)) == (1, 257, "<|end|>\0\n\n")


class TestRanks:
    """GPT-2's tokens are numbered by rank, so its merges tell what the files that hold only ranks must give."""

    COUNT = 5000

    @pytest.fixture
    def metadata(self, test_data):
        gpt2 = open_gguf(test_data / "vocab/ggml-vocab-gpt-2.gguf", tensors=False).metadata
        tokens, merges = gpt2.strings("tokenizer.ggml.tokens"), gpt2.strings("tokenizer.ggml.merges")
        return keys(model="gpt2", tokens=tokens[: self.COUNT], merges=merges[: self.COUNT - 256])

    @pytest.fixture
    def tokens(self, metadata):
        return [bytes(map(vocabulary.TOKENS.index, token)) for token in metadata["tokenizer.ggml.tokens"]]

    @pytest.fixture
    def expected(self, metadata, from_metadata):
        return lambda pre: from_metadata(metadata | keys(pre=pre)).encode(TEXT)

    def test_kimi(self, tokens, expected, metadata, from_metadata, tmp_path):
        lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
        (tmp_path / "tiktoken.model").write_text("".join(lines))
        names = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 255: "[PAD]"}
        listed = {self.COUNT + offset: {"content": text, "special": True} for offset, text in names.items()}
        config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "added_tokens_decoder": listed}
        write_json(tmp_path / "tokenizer_config.json", config)
        tokenizer = Tokenizer.load(tmp_path)
        assert encode_prompt(tokenizer, TEXT + "[PAD]") == [*expected("kimi-k2"), self.COUNT + 255]
        assert tokenizer.decode(expected("kimi-k2")) == TEXT
        assert tokenizer.end_ids == {self.COUNT + 1, self.COUNT + 2}

        without_merges = keys(model="gpt2", pre="kimi-k2", tokens=metadata["tokenizer.ggml.tokens"])
        assert from_metadata(without_merges).encode(TEXT) == expected("kimi-k2")

    def test_grok(self, tokens, expected, tmp_path):
        controls = [b"<|pad|>", b"<|separator|>", b"<|eos|>"]
        entries = [{"bytes": list(token), "token": token_id} for token_id, token in enumerate(controls + tokens)]
        content = {"special_tokens": entries[:3], "regular_tokens": entries[3:], "word_split": "V1"}
        write_json(tmp_path / "tokenizer.tok.json", content)
        write_json(tmp_path / "config.json", {})
        tokenizer = Tokenizer.load(tmp_path)
        assert encode_prompt(tokenizer, TEXT + "<|separator|>") == [*(3 + rank for rank in expected("grok-2")), 1]
        assert (tokenizer.eos_id, tokenizer.end_ids) == (2, {1, 2})

    @pytest.mark.parametrize("controls", [None, ["<unk>", "<s>", "</s>", "[INST]"]])
    def test_tekken(self, tokens, expected, tmp_path, controls):
        pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
        encoded = [base64.b64encode(token).decode() for token in [*tokens, b"Hello"]]
        content = {
            "config": {"pattern": pattern, "default_num_special_tokens": 100, "default_vocab_size": 100 + self.COUNT},
            "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(encoded)],
        }
        if controls:
            content["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(controls)]
        write_json(tmp_path / "tekken.json", content)
        write_json(tmp_path / "config.json", {"model_type": "mistral3"})
        tokenizer = Tokenizer.load(tmp_path)
        assert encode_prompt(tokenizer, "[INST]" + TEXT) == [1, 3, *(100 + rank for rank in expected("gpt-2"))]
        assert (tokenizer.vocab_size, tokenizer.end_ids) == (100 + self.COUNT, {2})


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (unigram_metadata() | keys(precompiled_charsmap=b"\xff\xff\xff\xff\0\0"), "precompiled_charsmap is cut short"),
        (unigram_metadata() | keys(scores=[0.0]), "scores has 1 entries"),
        (vocabulary.wordpiece_metadata(WORDS) | keys(seperator_token_id=99), "seperator_token_id.*15 tokens, not 99"),
        (keys(model="bert", tokens=["▁a"]), "lacks the key 'tokenizer.ggml.cls_token_id'"),
        (keys(model="gemma4", tokens=["a"]), "lacks the key 'tokenizer.ggml.merges'"),
        (keys(model="rwkv", tokens=["<s>"], token_type=[CONTROL]), "no ordinary tokens"),
    ],
)
def test_bad_metadata_is_named(from_metadata, metadata, message):
    with pytest.raises(ModelFileError, match=message):
        from_metadata(metadata)


@pytest.mark.parametrize(
    ("name", "content", "kind", "error", "message"),
    [
        ("vocab.txt", "a\nb\n", "BertTokenizer", ModelFileError, r"vocab\.txt is not valid: it lacks .*\[UNK\]"),
        ("vocab.txt", "[UNK]\na\n", "BertTokenizer", ModelFileError, "cls_token, '.CLS.', is not in the vocabulary"),
        ("vocab.txt", "[UNK]\n", "BertJapaneseTokenizer", UnsupportedError, "BertJapaneseTokenizer cannot be built"),
        ("spiece.model", "", "AlbertTokenizer", UnsupportedError, "AlbertTokenizer cannot be built"),
        ("spiece.model", "text", "T5Tokenizer", ModelFileError, r"spiece\.model is not valid"),
        ("rwkv_vocab_v20230424.txt", "1 'ab' 3\n", None, ModelFileError, "wrong id or length"),
        ("tiktoken.model", "?? 0\n", "TikTokenTokenizer", ModelFileError, r"tiktoken\.model is not valid"),
        ("tiktoken.model", "YQ== 0\n", "OtherTokenizer", UnsupportedError, "OtherTokenizer cannot be built"),
        ("tokenizer.tok.json", '{"word_split": "V2"}', None, UnsupportedError, "word_split 'V2'"),
        ("tekken.json", "{}", None, ModelFileError, r"tekken\.json is not valid: it lacks 'config'"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, kind, error, message):
    (tmp_path / name).write_text(content)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": kind})
    with pytest.raises(error, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "strips"),
    [("Phi 3.5 Mini Instruct", True), ("Phi-3-mini", True), ("my_phi_3", True), ("Phi3", True), ("Delphi 3", False)],
)
def test_phi3_is_known_by_its_name_however_that_is_spelled(tmp_path, name, strips):
    metadata = vocabulary.sentencepiece_metadata() | {"general.name": name}
    tokenizer = Tokenizer.load(write_vocabulary_gguf(tmp_path / "vocabulary.gguf", metadata))
    with_blanks, without = (tokenizer.encode(text, parse_special=True) for text in ("</s>\n the", "</s>the"))
    assert (with_blanks == without) == strips
