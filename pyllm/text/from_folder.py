"""Reads a vocabulary from a Hugging Face folder."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats import read_json, read_text
from pyllm.text import pipelines, spelling
from pyllm.text.from_sentencepiece import read_sentencepiece_model
from pyllm.text.vocabulary import FIRST_TEXT, SECOND_TEXT, Vocabulary, blaming

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# vocab.json and merges.txt do not say how text is split: the tokenizer's class does.
_PRE_TOKENIZER_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
_UNREADABLE_FILES = ("vocab.json", "vocab.txt", "spiece.model", "tekken.json", "*.tiktoken", "tiktoken.model")


def read_folder_vocabulary(folder: Path) -> Vocabulary | None:
    """The vocabulary in the folder, or None if it has no tokenizer files."""
    config = _read_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older folders keep the special tokens in a file of their own.
        config |= _read_object(folder / "special_tokens_map.json")

    if (folder / "tokenizer.json").exists():
        vocabulary = _read_tokenizer_json(folder / "tokenizer.json")
    elif (folder / "tokenizer.model").exists():
        vocabulary = read_sentencepiece_model(folder / "tokenizer.model")
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        vocabulary = _read_vocab_and_merges(folder, config)
    elif other := next((path for name in _UNREADABLE_FILES for path in folder.glob(name)), None):
        raise UnsupportedError(f"{other} cannot be used by itself; put the model's tokenizer.json beside it")
    elif config:
        raise ModelFileError(f"{folder} has a tokenizer's settings, but its tokenizer.json is missing")
    else:
        return None

    _add_listed_tokens(vocabulary, folder, config)
    _assign_roles(vocabulary, folder, config)
    vocabulary.templates = _read_templates(folder, config)
    return vocabulary


def _read_object(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_tokenizer_json(path: Path) -> Vocabulary:
    with blaming(str(path)):
        pipeline = Tokenizer.from_str(read_text(path))
        # Left over from training, these would cut, pad or randomize the prompt.
        pipeline.no_truncation()
        pipeline.no_padding()
        if isinstance(pipeline.model, models.BPE):
            pipeline.model.dropout = None

        pieces = _pieces_in_order(pipeline.get_vocab())
        spell, adds_space = _spelling_of(pipeline, path)
        vocabulary = Vocabulary(pipeline, pieces, spell, adds_space, pipeline.get_added_tokens_decoder())
        # The post-processor comes in many forms, so see what it does to a text of one token.
        probe = Tokenizer(models.WordLevel({"text": 0}, "text"))
        probe.post_processor = pipeline.post_processor
        framed = probe.encode("text")
        place = framed.special_tokens_mask.index(0)
        vocabulary.prefix, vocabulary.suffix = framed.ids[:place], framed.ids[place + 1 :]
        pair = probe.encode("text", "text")
        texts = iter((FIRST_TEXT, SECOND_TEXT))
        entries = zip(pair.ids, pair.special_tokens_mask, pair.type_ids, strict=True)
        vocabulary.pair = [(token_id if special else next(texts), segment) for token_id, special, segment in entries]
        if any(token_id >= len(vocabulary.pieces) for token_id in framed.ids + pair.ids):
            raise ValueError("its post-processor adds a token that is not in the vocabulary")
    return vocabulary


def _pieces_in_order(ids: dict[str, int]) -> list[str]:
    size = max(ids.values(), default=-1) + 1
    if not 0 < size <= 2 * len(ids) + 1024 or min(ids.values()) < 0:
        raise ValueError(f"its {len(ids)} tokens are not numbered from 0 up")
    pieces = [""] * size
    for piece, token_id in ids.items():
        pieces[token_id] = piece
    return pieces


def _steps(component: Any) -> Iterator[dict[str, Any]]:
    """The settings of a pipeline component, or of each of its parts if it is a sequence."""
    pending = [json.loads(component.__getstate__())] if component is not None else []
    while pending:
        step = pending.pop()
        pending += step.get("decoders", []) + step.get("pretokenizers", [])
        yield step


def _spelling_of(pipeline: Tokenizer, path: Path) -> tuple[Callable[[str], bytes], bool]:
    """How tokens are spelled and whether a space is added. The file's decoder cannot stream, so it is not run."""
    steps = {step["type"]: step for step in _steps(pipeline.decoder or pipeline.pre_tokenizer)}
    if "ByteLevel" in steps:
        return spelling.byte_level, False
    if "Metaspace" in steps:
        return spelling.sentencepiece, steps["Metaspace"]["prepend_scheme"] != "never"
    if "ByteFallback" in steps or "Replace" in steps:
        return spelling.sentencepiece, "Strip" in steps
    if "WordPiece" in steps or pipeline.decoder is None:
        return spelling.wordpiece, True
    if "Fuse" in steps:
        return spelling.literal, False
    raise UnsupportedError(f"{path} has a decoder that is not supported: {', '.join(steps)}")


def _read_vocab_and_merges(folder: Path, config: dict[str, Any]) -> Vocabulary:
    name = str(config.get("tokenizer_class", "GPT2Tokenizer")).removesuffix("Fast")
    if name not in _PRE_TOKENIZER_OF_CLASS or config.get("add_prefix_space"):
        raise UnsupportedError(f"this {name} cannot be built from vocab.json; put its tokenizer.json in {folder}")
    ids = _read_object(folder / "vocab.json")
    merges = [
        line for line in read_text(folder / "merges.txt").splitlines() if line and not line.startswith("#version")
    ]
    pre = pipelines.known_pre_tokenizers()[_PRE_TOKENIZER_OF_CLASS[name]]
    with blaming(f"{folder / 'vocab.json'} with its merges.txt"):
        pipeline = pipelines.merge_pipeline(ids, merges, replace(pre, nfc=name == "Qwen2Tokenizer"))
        return Vocabulary(pipeline, _pieces_in_order(ids), spelling.byte_level)


def _add_listed_tokens(vocabulary: Vocabulary, folder: Path, config: dict[str, Any]) -> None:
    """Add the tokens that only the side files list."""
    with blaming(f"the list of added tokens in {folder}"):
        older = _read_object(folder / "added_tokens.json")
        listed = {int(token_id): AddedToken(text, normalized=False) for text, token_id in older.items()}
        for token_id, entry in (config.get("added_tokens_decoder") or {}).items():
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            listed[int(token_id)] = AddedToken(entry["content"], **flags)
        pieces = vocabulary.pieces = list(vocabulary.pieces)
        for token_id, token in sorted(listed.items()):
            if token_id == len(pieces):
                pieces.append(token.content)
            if 0 <= token_id < len(pieces) and pieces[token_id] == token.content:
                vocabulary.added.setdefault(token_id, token)
            elif token_id not in vocabulary.added:
                raise ValueError(f"{token.content!r} cannot have the id {token_id}")


def _assign_roles(vocabulary: Vocabulary, folder: Path, config: dict[str, Any]) -> None:
    added_ids = {token.content: token_id for token_id, token in vocabulary.added.items()}

    def declare(entry: Any) -> int | None:
        """Make a token that the settings name a control token, and give its id."""
        text = entry.get("content") if isinstance(entry, dict) else entry
        if not isinstance(text, str) or not text:
            return None
        token_id = added_ids.get(text, vocabulary.pipeline.token_to_id(text))
        if token_id is not None:
            vocabulary.added.setdefault(token_id, AddedToken(text, normalized=False)).special = True
        return token_id

    with blaming(str(folder / "tokenizer_config.json")):
        extras = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
        named = {key: entry for key, entry in config.items() if key.endswith("_token")}
        for entry in extras if isinstance(extras, list) else []:
            declare(entry)
        for key, entry in (named | (extras if isinstance(extras, dict) else {})).items():
            if (token_id := declare(entry)) is not None:
                vocabulary.roles[key.removesuffix("_token")] = token_id
            elif entry and key in ("bos_token", "eos_token"):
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
    if paths:
        return {name: read_text(path) for name, path in paths.items()}

    stored = config.get("chat_template") or _read_object(folder / "chat_template.json").get("chat_template") or {}
    with blaming(f"the chat_template setting in {folder}"):
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        templates = stored if isinstance(stored, dict) else {"default": stored}
        if not all(isinstance(source, str) for source in templates.values()):
            raise ValueError("a template must be a string")
    return templates
