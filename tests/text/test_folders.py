import json
import shutil

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllm.formats import Metadata
from pyllm.text import Tokenizer, encode_chat, encode_prompt, load_tokenizer
from tests.support.vocabulary import END_OF_TEXT, IM_END, IM_START, MERGES, TOKENS, VOCAB_SIZE, write_bpe_files
from tests.text import samples

HELLO = TOKENS.index("Hello")
TEXTS = [*samples.EVERYTHING, "", "a\0b", "word<|im_end|>word <|end_of_text|> x<|tool_call|>"]


@pytest.fixture
def folder(tmp_path):
    return write_bpe_files(tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_tokenizers_agree_with_transformers(name, hub_model, transformers):
    ours = Tokenizer.load(hub_model(name))
    # This class runs tokenizer.json as it was published, where the model's own class would rebuild parts of it.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(hub_model(name))
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (len(theirs), theirs.bos_token_id, theirs.eos_token_id)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text, add_special=True, parse_special=True) == ids
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_saved_truncation_padding_and_dropout_are_off(folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=32)
    saved.model.dropout = 1.0
    saved.save(str(folder / "tokenizer.json"))
    assert Tokenizer.load(folder).encode("Hello\n" * 5) == [HELLO, 10] * 5


def test_end_tokens_come_from_every_file(folder):
    edit(folder / "generation_config.json", eos_token_id=[10, 99999])
    edit(folder / "config.json", text_config={"eos_token_id": [IM_START, 2]})
    # 2 is a class default that nobody changed: here it is an ordinary byte.
    assert Tokenizer.load(folder).end_ids == {IM_END, END_OF_TEXT, 10, IM_START}


def test_add_bos_token_decides_over_the_post_processor(tmp_path):
    for wanted in (False, True):
        folder = write_bpe_files(tmp_path, add_bos=not wanted)
        edit(folder / "tokenizer_config.json", add_bos_token=wanted)
        assert encode_prompt(Tokenizer.load(folder), "Hello") == [END_OF_TEXT] * wanted + [HELLO]


def test_tokens_that_only_the_config_lists(folder):
    listed = ["<think>", "<｜Bot｜>", "[INST]"]
    entries = {VOCAB_SIZE + index: {"content": text, "special": False} for index, text in enumerate(listed)}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=entries, additional_special_tokens=["[INST]"])
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode("".join(listed), parse_special=True) == list(entries)
    assert tokenizer.encode("".join(listed)) == [VOCAB_SIZE, *"<｜Bot｜>[INST]".encode()]


def test_older_folders_name_tokens_in_special_tokens_map(folder):
    edit(folder / "special_tokens_map.json", eos_token={"content": "<|im_start|>", "lstrip": False})
    assert Tokenizer.load(folder).eos_id == IM_START


def test_where_templates_are_found(tmp_path):
    folder = write_bpe_files(tmp_path, chat_template=None)
    assert Tokenizer.load(folder).chat_template is None
    edit(folder / "chat_template.json", chat_template="processor")
    assert Tokenizer.load(folder).chat_template == "processor"
    edit(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": "listed"}])
    assert Tokenizer.load(folder).chat_template == "listed"
    (folder / "chat_template.jinja").write_text("own\r\nfile", encoding="utf-8-sig")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/short.jinja").write_text("{{ messages[0].content }}")
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.chat_template == "own\nfile"
    assert encode_chat(tokenizer, [{"role": "user", "content": "Hello"}], chat_template="short") == [HELLO]


def test_overrides_apply_or_are_refused(folder):
    overrides = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": IM_START}
    assert encode_prompt(Tokenizer.load(folder, overrides=overrides), "Hello") == [IM_START, HELLO]
    with pytest.raises(ArgumentError, match=r"tokenizer\.ggml\.pre would have no effect"):
        Tokenizer.load(folder, overrides={"tokenizer.ggml.pre": "qwen2"})


def test_vocab_and_merges_alone(folder):
    expected = Tokenizer.load(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(TOKENS[:IM_START])}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), encoding="utf-8")
    edit(folder / "added_tokens.json", **{"<|im_end|>": IM_END, "<|im_start|>": IM_START})
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    tokenizer = Tokenizer.load(folder)
    for text in TEXTS:
        assert encode_prompt(tokenizer, text) == encode_prompt(expected, text)
    edit(folder / "tokenizer_config.json", tokenizer_class="CLIPTokenizer")
    with pytest.raises(UnsupportedError, match=r"CLIPTokenizer.*tokenizer\.json"):
        Tokenizer.load(folder)


def train_sentencepiece(folder, **options):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(samples.PROSE_AND_CODE * 3),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=800,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"byte_fallback": True, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>"},
        {"add_dummy_prefix": False},
    ],
)
def test_tokenizer_model_alone_agrees_with_sentencepiece(tmp_path, algorithm, options):
    theirs, ours = train_sentencepiece(tmp_path, model_type=algorithm, **options), Tokenizer.load(tmp_path)
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_id(), theirs.eos_id())
    # Unigram scores "44|444" as it does "444|44". `tokenizers` drops the second of two accents as it normalizes.
    comparable = sorted if algorithm == "unigram" else list
    for text in [*samples.EVERYTHING, "", "  ", "a</s> <0x41>"]:
        text = text if "normalization_rule_name" in options else text.replace("\u0323", "")
        ids = theirs.encode(text, add_bos=True)
        assert comparable(ours.encode(text, add_special=True)) == comparable(ids)
        if theirs.unk_id() not in ids:
            assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("options", [{"model_type": "char"}, {"treat_whitespace_as_suffix": True}])
def test_other_sentencepiece_models_are_refused(tmp_path, options):
    train_sentencepiece(tmp_path, **options)
    with pytest.raises(UnsupportedError, match="not plain BPE or Unigram"):
        Tokenizer.load(tmp_path)


def test_a_space_is_added_only_at_the_start_when_the_file_says_so(tmp_path):
    """Here, encoding a chat stretch by stretch would put a space after each control token."""
    saved = tokenizers.Tokenizer(models.BPE({letter: index for index, letter in enumerate("▁ab<>/s")}, []))
    saved.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    saved.decoder = decoders.Metaspace(prepend_scheme="first")
    saved.add_special_tokens([AddedToken("</s>", rstrip=True)])
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.load(tmp_path)
    template = "a</s> {{ messages[0].content }}</s>b"
    ids = encode_chat(tokenizer, [{"role": "user", "content": "b</s> a"}], chat_template=template)
    assert "|".join(map(tokenizer.piece, ids)) == " |a|</s>|b|<|/|s|>| |a|</s>|b"
    assert tokenizer.decode(ids) == "ab</s> ab"


def test_a_folder_without_tokenizer_files_has_no_tokenizer(tmp_path):
    edit(tmp_path / "config.json", eos_token_id=2)
    assert load_tokenizer(tmp_path, Metadata({})) is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "", r"tokenizer\.json is not valid"),
        ("tokenizer.json", '{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}}', r"tokenizer\.json"),
        ("tokenizer.json", '{"model": {"type": "BPE", "vocab": {"a": 4000000000}, "merges": []}}', "not numbered"),
        ("tokenizer_config.json", '{"eos_token": "<none>"}', "eos_token, '<none>', is not in the vocabulary"),
        ("tokenizer_config.json", '{"add_bos_token": "no"}', "add_bos_token .* true or false"),
        ("tokenizer_config.json", '{"chat_template": 5}', "must be a string"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"999": {"content": "x"}}}', "cannot have the id 999"),
    ],
)
def test_damaged_files_are_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(ModelFileError, match=message):
        Tokenizer.load(folder)


def test_missing_or_misnamed_vocabulary_files(folder):
    shutil.move(folder / "tokenizer.json", folder / "tokenizer.model")
    with pytest.raises(ModelFileError, match=r"tokenizer\.model is not valid"):
        Tokenizer.load(folder)
    (folder / "tokenizer.model").unlink()
    with pytest.raises(ModelFileError, match=r"tokenizer\.json is missing"):
        Tokenizer.load(folder)
