"""Reads a vocabulary from a Hugging Face folder."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats import read_json, read_text
from pyllm.formats.files import refuse_impostor
from pyllm.text import from_lists, spelling
from pyllm.text.from_sentencepiece import read_sentencepiece_model
from pyllm.text.from_tokenizer_json import read_tokenizer_json
from pyllm.text.vocabulary import Vocabulary, blaming

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# In order of preference.
_VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model"),
    *("tokenizer.tok.json", "rwkv_vocab_v20230424.txt", "vocab.json", "vocab.txt", "*.tiktoken"),
)

# What the files leave to the tokenizer's class. Classes are named as `_class_of` gives them.
_PRE_TOKENIZER_OF_CLASS = {"": "gpt-2", "gpt2": "gpt-2", "roberta": "roberta-bpe", "qwen2": "qwen2"}
_ALIASES_OF_CLASSES = {"distilbert": "bert", "electra": "bert", "mt5": "t5", "kimik2": "tiktoken"}
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
_ROBERTA_TOKENS = {
    "bos_token": "<s>",
    "cls_token": "<s>",
    "eos_token": "</s>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "mask_token": {"content": "<mask>", "lstrip": True},
}


def read_folder_vocabulary(folder: Path) -> Vocabulary | None:
    """The vocabulary in the folder, or None if it has no tokenizer files."""
    config = _read_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older folders keep the special tokens in a file of their own.
        config |= _read_object(folder / "special_tokens_map.json")
    path = next((path for name in _VOCABULARY_FILES for path in folder.glob(name)), None)
    if path is None:
        if config:
            raise ModelFileError(f"{folder} has a tokenizer's settings, but its tokenizer.json is missing")
        return None

    name, listed = _class_of(folder, config), _listed_tokens(folder, config)
    is_bare = path.name != "tokenizer.json"
    if is_bare and (name == "bert" or path.name == "vocab.txt"):
        config = _BERT_TOKENS | config
    elif is_bare and name in ("roberta", "xlmroberta"):
        config = _ROBERTA_TOKENS | config
    refuse_impostor(path)
    with blaming(str(path)):
        vocabulary = _read_file(path, name, config, listed)
        _apply_class_settings(vocabulary.pipeline, name, config)

    _add_listed_tokens(vocabulary, folder, listed)
    _assign_roles(vocabulary, folder, config)
    if is_bare:
        _assign_frame(vocabulary, name)
    _apply_frame_settings(vocabulary, folder, config)
    vocabulary.templates = _read_templates(folder, config)
    return vocabulary


def _class_of(folder: Path, config: dict[str, Any]) -> str:
    """A short name for the tokenizer's class: "xlmroberta" for XLMRobertaTokenizerFast or the type xlm-roberta."""
    model = _read_object(folder / "config.json")
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type") or ""
    name = re.sub(r"tokenizer(fast)?$|[-_]", "", str(name).lower())
    return _ALIASES_OF_CLASSES.get(name, name)


def _read_file(path: Path, name: str, config: dict[str, Any], listed: dict[int, AddedToken]) -> Vocabulary:
    match path.name, name:
        case "tokenizer.json", _:
            return read_tokenizer_json(path)
        case "tokenizer.model" | "spiece.model", "t5":
            return _with_sentinels(read_sentencepiece_model(path), config.get("extra_ids", 100))
        case ("tokenizer.model", _) | ("spiece.model", ""):
            return read_sentencepiece_model(path)
        case "sentencepiece.bpe.model", "xlmroberta":
            return read_sentencepiece_model(path, fairseq_ids=True)
        case "tekken.json", _:
            return from_lists.read_tekken_ranks(path)
        case "tiktoken.model", "tiktoken":
            return from_lists.read_kimi_ranks(path, listed)
        case "tokenizer.tok.json", _:
            return from_lists.read_grok_ranks(path)
        case "rwkv_vocab_v20230424.txt", _:
            first = listed[0].content if 0 in listed else _text_of(config.get("bos_token")) or "<s>"
            return from_lists.read_rwkv_list(path, first)
        case "vocab.json", _ if name in _PRE_TOKENIZER_OF_CLASS and not config.get("add_prefix_space"):
            return from_lists.read_vocab_and_merges(path, _PRE_TOKENIZER_OF_CLASS[name])
        case "vocab.txt", "bert" | "" if config.get("do_basic_tokenize", True) and not config.get("never_split"):
            return from_lists.read_wordpiece_list(path, _text_of(config["unk_token"]))
    kind = config.get("tokenizer_class") or "tokenizer"
    raise UnsupportedError(f"this {kind} cannot be built from {path}; put the model's tokenizer.json beside it")


def _with_sentinels(vocabulary: Vocabulary, count: int) -> Vocabulary:
    """Add the tokens with which T5 marks the gaps in a text. They are numbered from the end."""
    if not 0 <= count <= len(vocabulary.pieces):
        raise ValueError(f"extra_ids cannot be {count}")
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(count))]
    for token_id, text in enumerate(sentinels, len(vocabulary.pieces)):
        vocabulary.added[token_id] = AddedToken(text, special=True, normalized=False)
    vocabulary.pieces = [*vocabulary.pieces, *sentinels]
    return vocabulary


def _apply_class_settings(pipeline: Tokenizer, name: str, config: dict[str, Any]) -> None:
    """Where the class has the last word in transformers, even over tokenizer.json."""
    if isinstance(normalizer := pipeline.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = config.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = config.get("strip_accents", normalizer.strip_accents)
        normalizer.handle_chinese_chars = config.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
    # Many of these files keep the blanks at the end of a text, which SentencePiece dropped in training.
    marks_words = getattr(pipeline.pre_tokenizer, "prepend_scheme", "never") != "never"
    if name in ("t5", "xlmroberta") and marks_words:
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def _read_object(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _text_of(entry: Any) -> str:
    """The text of a token that the settings name, or nothing."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else ""


def _listed_tokens(folder: Path, config: dict[str, Any]) -> dict[int, AddedToken]:
    """The added tokens that the side files list."""
    with blaming(f"the list of added tokens in {folder}"):
        older = _read_object(folder / "added_tokens.json")
        listed = {int(token_id): AddedToken(text, normalized=False) for text, token_id in older.items()}
        for token_id, entry in (config.get("added_tokens_decoder") or {}).items():
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            listed[int(token_id)] = AddedToken(entry["content"], **flags)
    return listed


def _add_listed_tokens(vocabulary: Vocabulary, folder: Path, listed: dict[int, AddedToken]) -> None:
    with blaming(f"the list of added tokens in {folder}"):
        pieces = vocabulary.pieces = list(vocabulary.pieces)
        for token_id, token in sorted(listed.items()):
            if token_id == len(pieces):
                pieces.append(token.content)
            if 0 <= token_id < len(pieces) and pieces[token_id] == token.content:
                vocabulary.added.setdefault(token_id, token)
            elif token_id not in vocabulary.added:
                raise ValueError(f"{token.content!r} cannot have the id {token_id}")


def _assign_roles(vocabulary: Vocabulary, folder: Path, config: dict[str, Any]) -> None:
    needed = ("cls_token", "sep_token") if vocabulary.spelling is spelling.wordpiece and not vocabulary.pair else ()
    added_ids = {token.content: token_id for token_id, token in vocabulary.added.items()}

    def declare(entry: Any) -> int | None:
        """Make a token that the settings name a control token, and give its id."""
        if not (text := _text_of(entry)):
            return None
        token_id = added_ids.get(text, vocabulary.pipeline.token_to_id(text))
        if token_id is not None:
            flags = {flag: entry[flag] for flag in ("lstrip", "rstrip") if isinstance(entry, dict) and flag in entry}
            vocabulary.added.setdefault(token_id, AddedToken(text, normalized=False, **flags)).special = True
        elif vocabulary.spelling is spelling.byte_level:  # Ordinary text, such as the blank line that ends RWKV's turn.
            token_id = vocabulary.pipeline.token_to_id(spelling.to_byte_level(text.encode()))
        return token_id

    with blaming(str(folder / "tokenizer_config.json")):
        extras = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
        named = {key: entry for key, entry in config.items() if key.endswith("_token")}
        for entry in extras if isinstance(extras, list) else []:
            declare(entry)
        for key, entry in (named | (extras if isinstance(extras, dict) else {})).items():
            if (token_id := declare(entry)) is not None:
                vocabulary.roles[key.removesuffix("_token")] = token_id
            elif entry and key in ("bos_token", "eos_token", *needed):
                raise ValueError(f"its {key}, {entry!r}, is not in the vocabulary")

    for name in ("generation_config.json", "config.json"):
        settings = _read_object(folder / name)
        if isinstance(settings.get("text_config"), dict):
            settings = settings["text_config"] | settings
        for role in ("bos", "eos"):
            value = settings.get(f"{role}_token_id")
            for token_id in value if isinstance(value, list) else [value]:
                # config.json often keeps its class's default ids, which are ordinary words in this vocabulary.
                trusted = name == "generation_config.json" or role not in vocabulary.roles
                if type(token_id) is not int or not 0 <= token_id < len(vocabulary.pieces):
                    continue
                if trusted or token_id in vocabulary.added:
                    vocabulary.roles.setdefault(role, token_id)
                    vocabulary.end_ids.update([token_id] if role == "eos" else [])


def _assign_frame(vocabulary: Vocabulary, name: str) -> None:
    """Set the tokens around a text, which only tokenizer.json records."""
    if name == "t5":
        vocabulary.prefix, vocabulary.suffix = [], vocabulary.ids_of("eos")
    elif vocabulary.spelling is spelling.wordpiece or name in ("roberta", "xlmroberta"):
        vocabulary.prefix, vocabulary.suffix = vocabulary.ids_of("cls"), vocabulary.ids_of("sep")
        if vocabulary.spelling is spelling.wordpiece:
            vocabulary.doubles_separator, vocabulary.segment_count = False, 2
    elif vocabulary.prefix:
        vocabulary.prefix = vocabulary.ids_of("bos")


def _apply_frame_settings(vocabulary: Vocabulary, folder: Path, config: dict[str, Any]) -> None:
    for key, role, frame in [("add_bos_token", "bos", vocabulary.prefix), ("add_eos_token", "eos", vocabulary.suffix)]:
        wanted = config.get(key)
        if not isinstance(wanted, bool | None):
            raise ModelFileError(f"{key} in {folder / 'tokenizer_config.json'} must be true or false, not {wanted!r}")
        if wanted is not None and wanted != bool(frame):
            frame[:] = vocabulary.ids_of(role) if wanted else []
            vocabulary.pair = None


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Templates by name. Files of their own take precedence, as in transformers."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    for path in paths.values():
        refuse_impostor(path)
    if paths:
        return {name: read_text(path) for name, path in paths.items()}

    stored = config.get("chat_template") or _read_object(folder / "chat_template.json").get("chat_template") or {}
    with blaming(f"the chat_template setting in {folder}"):
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        templates = stored if isinstance(stored, dict) else {"default": stored}
        if not all(isinstance(part, str) for entry in templates.items() for part in entry):
            raise ValueError("a template must be a string, and so must its name")
    return templates
