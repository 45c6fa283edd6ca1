"""Folders' vocabularies as GGUF metadata: read back, and in llama.cpp."""

import base64
import json
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from pyllm.errors import ArgumentError, ModelFileError, ModelWarning, UnsupportedError
from pyllm.formats import Metadata, open_gguf
from pyllm.formats.gguf_writer import lay_out, write_parts
from pyllm.text import Tokenizer, encode_chat, encode_pairs, pipelines
from pyllm.text.to_gguf import with_vocabulary
from tests.support.vocabulary import CHATML, END_OF_TEXT, IM_END, IM_START, UNUSED, VOCAB_SIZE, write_bpe_files
from tests.text import samples
from tests.text.test_folders import edit, train_sentencepiece

TEXT = "\n".join(samples.PROSE_AND_CODE)


def keys_of(folder, padding=3, architecture="llama", name="model", **overrides):
    metadata = Metadata({"general.architecture": architecture, "general.name": name})
    metadata = metadata.overridden({f"tokenizer.ggml.{key}": value for key, value in overrides.items()})
    return with_vocabulary(metadata, folder, Tokenizer.load(folder).vocab_size + padding)


def written(keys, path):
    write_parts(lay_out(path, dict(keys.items()), []))
    return path


@pytest.fixture
def check(tmp_path, llama_tokenize):
    """Converts a folder's vocabulary, compares its ids in both engines, and gives the keys less their prefix."""

    def run(folder, text=TEXT, **options):
        keys = keys_of(folder, **options)
        path = written(keys, tmp_path / "vocabulary.gguf")
        expected, ours = Tokenizer.load(folder), Tokenizer.load(path)
        ids = expected.encode(text, add_special=True, parse_special=True)
        assert ours.encode(text, add_special=True, parse_special=True) == ids
        # That program adds no token after a text unless it adds one before it.
        is_framed = keys["tokenizer.ggml.add_bos_token"]
        assert llama_tokenize(path, text) == expected.encode(text, add_special=is_framed, parse_special=True)
        assert ours.decode(ids) == expected.decode(ids)
        assert ours.end_ids >= expected.end_ids and ours.chat_template == expected.chat_template
        return keys.scoped("tokenizer.ggml.")

    return run


@pytest.fixture
def folder(tmp_path):
    return write_bpe_files(tmp_path / "model")


def edit_pipeline(folder, **parts):
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(pipeline, name, part)
    pipeline.save(str(folder / "tokenizer.json"))


def splitting(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@pytest.mark.parametrize(
    ("name", "kind", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2", "smollm"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt2", "gpt-2"),
        ("openai-community/gpt2", "gpt2", "gpt-2"),
        ("FacebookAI/roberta-base", "gpt2", "gpt-2"),
        ("google/flan-t5-small", "t5", None),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert", None),
    ],
)
def test_published_tokenizers(hub_model, test_data, check, tmp_path, name, kind, pre):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja"]))
    text = (test_data / "text/eval.txt").read_text(encoding="utf-8")[:20_000].replace("<unk>", "")
    keys = check(folder, text + (TEXT if kind == "gpt2" else ""))
    assert (keys["model"], keys.get("pre")) == (kind, pre)
    ours, expected = Tokenizer.load(tmp_path / "vocabulary.gguf"), Tokenizer.load(folder)
    for text in samples.EVERYTHING:
        assert sorted(ours.encode(text)) == sorted(expected.encode(text))
    if "seperator_token_id" in keys:
        assert encode_pairs(ours, [("Who?", "Me.")]) == encode_pairs(expected, [("Who?", "Me.")])


def test_every_pre_tokenizer_is_found_from_its_patterns(folder):
    known = pipelines.known_pre_tokenizers()
    for split in {pre.split for pre in known.values() if not pre.characters}:
        edit_pipeline(folder, pre_tokenizer=splitting(*split))
        found = known[keys_of(folder)["tokenizer.ggml.pre"]]
        assert found.split == split
        assert not found.is_recent or all(pre.is_recent for pre in known.values() if pre.split == split)


def test_llama_cpp_knows_every_name_that_is_not_recent(folder, tmp_path, llama_tokenize):
    for name, pre in pipelines.known_pre_tokenizers().items():
        if not pre.is_recent and not pre.characters:
            assert llama_tokenize(written(keys_of(folder, pre=name), tmp_path / "vocabulary.gguf"), "Hello")


@pytest.mark.parametrize(
    ("pattern", "architecture", "name"),
    [
        # Ling's spelling of Qwen2's rule.
        (
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
            "bailingmoe2",
            "bailingmoe2",
        ),
        (pipelines.known_pre_tokenizers()["qwen2"].split[0], "smallthinker", "qwen2"),
        (pipelines.known_pre_tokenizers()["gpt-4o"].split[0], "gpt-oss", "gpt-4o"),
    ],
)
def test_names_follow_the_family(folder, check, pattern, architecture, name):
    edit_pipeline(folder, pre_tokenizer=splitting(pattern), normalizer=normalizers.NFC())
    keys = check(folder, architecture=architecture)
    assert (keys["pre"], keys["normalizer.nfc"]) == (name, True)


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": splitting(r"\S\S")},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {
            "pre_tokenizer": splitting(
                pipelines.known_pre_tokenizers()["qwen2"].split[0].replace(r"\p{N}|", r"\p{N}{1,2}|")
            )
        },
        {"normalizer": normalizers.NFKC()},
    ],
)
def test_an_unknown_pre_tokenizer_is_an_error_unless_one_is_named(folder, parts):
    edit_pipeline(folder, **parts)
    with pytest.raises(UnsupportedError, match=r"cannot hold the tokenizer.*tokenizer\.ggml\.pre"):
        keys_of(folder)
    assert keys_of(folder, pre="qwen2")["tokenizer.ggml.pre"] == "qwen2"
    assert "tokenizer.ggml.tokens" not in keys_of(folder, model="none")
    with pytest.raises(UnsupportedError, match="'mine' is unknown"):
        keys_of(folder, pre="mine")


def test_roles_templates_and_padding(tmp_path, check):
    folder = write_bpe_files(tmp_path / "model", add_bos=True)
    templates = [{"name": "default", "template": CHATML}, {"name": "short", "template": "{{ messages[0].content }}"}]
    edit(folder / "tokenizer_config.json", chat_template=templates)
    edit(folder / "generation_config.json", eos_token_id=[IM_END, IM_START, 10])
    keys = check(folder, TEXT + "<|im_start|>a<|im_end|>")
    assert [keys[f"{role}_token_id"] for role in ("bos", "eos", "eom", "eot")] == [END_OF_TEXT, IM_END, 10, IM_START]
    assert keys["add_bos_token"] and list(keys["token_type"][VOCAB_SIZE:]) == [UNUSED] * 3
    ours = Tokenizer.load(tmp_path / "vocabulary.gguf")
    assert ours.decode(encode_chat(ours, [{"role": "user", "content": "Hi"}], chat_template="short")) == "Hi"

    edit(folder / "generation_config.json", eos_token_id=[IM_END, IM_START, 10, 11])
    with pytest.raises(UnsupportedError, match="eos_token_id"):
        keys_of(folder)


def test_two_tokens_before_a_text(folder):
    tokens = [("<|endoftext|>", END_OF_TEXT), ("<|im_start|>", IM_START)]
    edit_pipeline(folder, post_processor=processors.TemplateProcessing("<|endoftext|> <|im_start|> $A", None, tokens))
    with pytest.raises(UnsupportedError, match=r"im_start.*add_bos_token"):
        keys_of(folder)
    assert keys_of(folder, add_bos_token=False)["tokenizer.ggml.add_bos_token"] is False


def test_more_tokens_than_rows(folder):
    with pytest.warns(ModelWarning, match=r"ends before '<\|im_end\|>'"):
        assert len(keys_of(folder, -1)["tokenizer.ggml.tokens"]) == VOCAB_SIZE - 1
    with pytest.raises(ModelFileError, match=f"{VOCAB_SIZE} tokens, but the model only {VOCAB_SIZE - 4}"):
        keys_of(folder, -4)


def test_lost_stripping_is_reported(folder):
    entry = {"content": "<sep>", "special": True, "rstrip": True}
    edit(folder / "tokenizer_config.json", added_tokens_decoder={VOCAB_SIZE: entry})
    with pytest.warns(ModelWarning, match="'<sep>' swallows"):
        keys_of(folder)


@pytest.mark.parametrize(
    ("algorithm", "kind", "options"),
    [
        ("bpe", "llama", {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}),
        (
            "bpe",
            "llama",
            {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False},
        ),
        ("unigram", "t5", {"byte_fallback": False}),
    ],
)
def test_sentencepiece_models(tmp_path, check, algorithm, kind, options):
    theirs = train_sentencepiece(tmp_path, model_type=algorithm, **{"byte_fallback": True} | options)
    text = TEXT if kind == "llama" else samples.PROSE_AND_CODE[0]
    assert check(tmp_path, text)["model"] == kind
    assert Tokenizer.load(tmp_path / "vocabulary.gguf").encode(text) == theirs.encode(text)
    with pytest.raises((ArgumentError, UnsupportedError), match="pre"):
        keys_of(tmp_path, pre="mine")


def test_sentencepiece_bpe_that_normalizes_is_refused(tmp_path):
    train_sentencepiece(tmp_path, model_type="bpe", byte_fallback=True)
    with pytest.raises(UnsupportedError, match="other token ids"):
        keys_of(tmp_path)


@pytest.fixture
def character_bpe(test_data, tmp_path):
    """A function that saves a real SentencePiece vocabulary as transformers does, in a tokenizer.json."""

    def save(name, normalizer, pre_tokenizer, decoder):
        keys = open_gguf(test_data / f"vocab/ggml-vocab-{name}.gguf", tensors=False).metadata
        source = Tokenizer.load(test_data / f"vocab/ggml-vocab-{name}.gguf")._vocabulary
        pipeline = tokenizers.Tokenizer(source.pipeline.model)
        pipeline.normalizer, pipeline.pre_tokenizer = normalizer, pre_tokenizer
        pipeline.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), *decoder])
        pipeline.add_tokens(list(source.added.values()))
        (folder := tmp_path / "model").mkdir()
        pipeline.save(str(folder / "tokenizer.json"))
        edit(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", add_bos_token=True)
        return folder, keys.strings("tokenizer.ggml.tokens")

    return save


def test_llama_2_and_mistral_from_tokenizer_json(character_bpe, check, test_data, tmp_path):
    first_space = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    folder, tokens = character_bpe("llama-spm", None, first_space, [decoders.Strip(" ", 1, 0)])
    keys = check(folder, padding=0)
    assert (keys["model"], keys["tokens"]) == ("llama", tokens)
    ours, recorded = Tokenizer.load(tmp_path / "vocabulary.gguf"), test_data / "vocab/ggml-vocab-llama-spm.gguf"
    texts = recorded.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(texts, recorded.with_suffix(".gguf.out").read_text().splitlines(), strict=False):
        assert ours.encode(text) == list(map(int, line.split()))


def test_merges_as_transformers_orders_them(character_bpe, check, transformers, test_data):
    """Runs of spaces have equal scores, and it interleaves their merges."""
    from transformers.convert_slow_tokenizer import generate_merges

    first_space = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    folder, tokens = character_bpe("llama-spm", None, first_space, [decoders.Strip(" ", 1, 0)])
    scores = open_gguf(test_data / "vocab/ggml-vocab-llama-spm.gguf", tensors=False).metadata["tokenizer.ggml.scores"]
    content = json.loads((folder / "tokenizer.json").read_bytes())
    content["model"]["merges"] = generate_merges(
        content["model"]["vocab"], dict(zip(tokens, scores.tolist(), strict=True))
    )
    (folder / "tokenizer.json").write_text(json.dumps(content))
    assert check(folder, TEXT + "".join(f"a{' ' * count}b{' ' * count}\n" for count in range(70)))["model"] == "llama"


def test_phi3_is_known_by_its_name(character_bpe, check, tmp_path):
    marking = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    folder, _ = character_bpe("phi-3", marking, None, [decoders.Strip(" ", 1, 0)])
    check(folder, "<|user|>\nHi<|end|>\n<|assistant|>\n", name="checkpoint-500")
    check(write_bpe_files(tmp_path / "other"), name="Distilled-from-Phi-3")


@pytest.mark.parametrize(("architecture", "kind"), [("gemma3", "llama"), ("gemma4", "gemma4")])
def test_gemma_s_kinds(character_bpe, check, architecture, kind):
    splitter = pre_tokenizers.Split(" ", "merged_with_previous")
    folder, _ = character_bpe("llama-spm", normalizers.Replace(" ", "▁"), splitter, [])
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pipeline.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "<start_of_turn>", "<b>")])
    pipeline.save(str(folder / "tokenizer.json"))
    keys = check(folder, TEXT + "<start_of_turn>a <b> c", architecture=architecture)
    assert keys["model"] == kind and not keys.get("add_space_prefix")


def test_cased_wordpiece_with_a_repeated_token(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Café", "cafe", "##s", "#", "cafe", "##"]
    (tmp_path / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    edit(tmp_path / "tokenizer_config.json", do_lower_case=False)
    keys = keys_of(tmp_path)
    assert len(set(keys["tokenizer.ggml.tokens"])) == len(words) + 3
    ours = Tokenizer.load(written(keys, tmp_path / "vocabulary.gguf"))
    assert ours.encode("Cafés cafe Cafe", add_special=True) == [2, 5, 7, 9, 1, 3]


RANKED = [*(bytes([byte]) for byte in range(256)), b"th", b"he", b" t", b" the", b"the", b"in", b"\n\n", b"'\"", b"\\n"]


def test_rwkv(tmp_path, check):
    lines = [f"{token_id} {data!r} {len(data)}" for token_id, data in enumerate(RANKED, 1)]
    (tmp_path / "rwkv_vocab_v20230424.txt").write_text("\n".join(lines))
    assert check(tmp_path, TEXT + "'\" \\n \\x41")["model"] == "rwkv"


def test_kimi_s_ranks(tmp_path, check):
    lines = [f"{base64.b64encode(data).decode()} {rank}" for rank, data in enumerate(RANKED)]
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer")
    assert check(tmp_path, samples.PROSE_AND_CODE[0])["pre"] == "kimi-k2"
    (tmp_path / "tiktoken.model").write_text("\n".join([*lines, f"{base64.b64encode(b'xyz').decode()} {len(lines)}"]))
    with pytest.warns(ModelWarning, match="other ids for 1 words, such as 'xyz'"):
        keys_of(tmp_path)


def test_tekken_s_ranks(tmp_path, check):
    config = {"pattern": pipelines.known_pre_tokenizers()["tekken"].split[0], "default_num_special_tokens": 30}
    entries = [{"rank": rank, "token_bytes": base64.b64encode(data).decode()} for rank, data in enumerate(RANKED)]
    content = {"config": config | {"default_vocab_size": 30 + len(RANKED)}, "vocab": entries}
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    assert check(tmp_path, f"[INST]{TEXT}[/INST]")["pre"] == "tekken"


def test_other_models_are_refused(tmp_path):
    tokenizers.Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UnsupportedError, match=r"WordLevel.*'none'"):
        keys_of(tmp_path)
