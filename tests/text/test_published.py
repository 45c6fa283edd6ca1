"""Published tokenizers against transformers: as saved, from their oldest files alone, and as GGUF metadata."""

import json
import shutil
from pathlib import Path

import pytest

from pyllm.text import Tokenizer, encode_pairs, encode_texts
from tests.support.streams import TextStream
from tests.support.vocabulary import CONTROL, NORMAL, UNKNOWN, UNUSED, wordpiece_metadata, write_vocabulary_gguf
from tests.text import samples

TEXTS = [*samples.EVERYTHING, "", " ", "a\0b", "end.\n", "ﬁne Ｗｉｄｅ ℃", "x" * 101]


def bert_keys(folder):
    # Like older files, these do not say whether the model is cased.
    return wordpiece_metadata((folder / "vocab.txt").read_text(encoding="utf-8").split("\n")[:-1])


def unigram_keys(folder):
    schema = pytest.importorskip("sentencepiece.sentencepiece_model_pb2")
    (path,) = folder.glob("*.model")
    model = schema.ModelProto.FromString(path.read_bytes())
    entries = [(entry.piece, entry.score, entry.type) for entry in model.pieces]
    if path.name == "spiece.model":
        keys = {"eos_token_id": 1, "unknown_token_id": 2, "add_eos_token": True}
    else:
        entries[:3] = [("<s>", 0.0, CONTROL), ("<pad>", 0.0, CONTROL), ("</s>", 0.0, CONTROL), ("<unk>", 0.0, UNKNOWN)]
        keys = {"bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2, "unknown_token_id": 3}
        keys |= {"add_bos_token": True}
    entries.append(("[PAD0]", -10000.0, UNUSED))
    keys |= dict(zip(["tokens", "scores", "token_type"], map(list, zip(*entries, strict=True)), strict=True))
    keys |= {"model": "t5", "add_space_prefix": True, "remove_extra_whitespaces": True}
    keys["precompiled_charsmap"] = model.normalizer_spec.precompiled_charsmap
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def bpe_keys(folder):
    ids = json.loads((folder / "vocab.json").read_bytes())
    tokens = sorted(ids, key=ids.get)
    controls = {"<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"}
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [CONTROL if token in controls else NORMAL for token in tokens],
        "merges": (folder / "merges.txt").read_text(encoding="utf-8").split("\n")[1:-1],
    }
    if "<mask>" in ids:
        keys |= {"pre": "roberta-bpe", "bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2}
        keys |= {"add_bos_token": True, "add_eos_token": True, "add_sep_token": True, "token_type_count": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


# How to get each model's GGUF keys, a text with its control strings, and one with those that GGUF files lose.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (bert_keys, "a[SEP] b [MASK].", ""),
    "google-bert/bert-base-cased": (bert_keys, "A[SEP] b [MASK].", ""),
    "google/flan-t5-small": (unigram_keys, "a</s> b <pad>c", "a <extra_id_0> b<extra_id_99>"),
    "FacebookAI/xlm-roberta-base": (unigram_keys, "a</s> b <pad>c", "a <mask> b"),
    "FacebookAI/roberta-base": (bpe_keys, "a</s> b <mask>.", ""),
    "openai-community/gpt2": (bpe_keys, "a<|endoftext|> b", ""),
}


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, hub_model):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"], ignore_patterns="*/*"))


@pytest.fixture(scope="module")
def theirs(folder, transformers):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def gguf_file(name, folder, tmp_path_factory):
    return write_vocabulary_gguf(tmp_path_factory.mktemp("gguf") / "vocabulary.gguf", MODELS[name][0](folder))


@pytest.mark.parametrize("form", ["saved", "bare", "gguf"])
def test_agrees_with_transformers(form, name, folder, theirs, gguf_file, tmp_path):
    if form == "bare":
        ignored = shutil.ignore_patterns("tokenizer.json", "*.safetensors", "*.bin")
        folder = shutil.copytree(folder, tmp_path / "bare", ignore=ignored)
    ours = Tokenizer.load(gguf_file if form == "gguf" else folder)

    expected = theirs(TEXTS).input_ids
    assert encode_texts(ours, TEXTS) == expected
    assert encode_texts(ours, TEXTS, limit=9) == theirs(TEXTS, truncation=True, max_length=9).input_ids
    for ids in expected:
        stream = TextStream(ours)
        decoded = theirs.backend_tokenizer.decode(ids)
        assert ours.decode(ids) == "".join(map(stream.push, ids)) + stream.finish() == decoded

    pairs = [(" ".join("a" * first), " ".join("b" * second)) for first in range(1, 13) for second in range(1, 13)]
    for limit in (None, 10, 11):
        batch = theirs(*map(list, zip(*pairs, strict=True)), truncation=bool(limit), max_length=limit)
        ids, segments = map(list, zip(*encode_pairs(ours, pairs, limit=limit), strict=True))
        assert ids == batch.input_ids
        if len(ids[0]) > 2:  # GPT-2 has no template, and no segments.
            assert segments == [encoding.type_ids for encoding in batch.encodings]

    _, controls, rare_controls = MODELS[name]
    text = controls + rare_controls * (form != "gguf")
    assert ours.encode(text, add_special=True, parse_special=True) == theirs.encode(text)
    assert set(ours.encode(text)) & set(theirs.all_special_ids) <= {theirs.unk_token_id} - {theirs.eos_token_id}
    if name == "FacebookAI/xlm-roberta-base":  # As SentencePiece splits it.
        assert list(map(ours.piece, ours.encode('<unk> "</s>'))) == [" <", "unk", ">", ' "', "</", "s", ">"]


def test_agrees_with_llama_tokenize(name, gguf_file, llama_tokenize):
    if name == "google-bert/bert-base-cased":  # llama.cpp takes it for an uncased model.
        texts = [text.lower() for text in TEXTS[:7] if text.isascii()]
    elif MODELS[name][0] is bert_keys:  # llama.cpp's stripping of accents also drops parts of Hangul syllables.
        texts = samples.PROSE_AND_CODE[:8]
    else:
        texts = [text.replace("\u0323", "") for text in samples.EVERYTHING]  # `tokenizers` drops a second accent.
    text, ours = "\n".join(texts), Tokenizer.load(gguf_file)
    # Some builds of llama-tokenize add EOS only if they add BOS.
    allowed = [ours.encode(text, add_special=True), *[ours.encode(text)] * (ours.bos_id is None)]
    assert llama_tokenize(gguf_file, text) in allowed
