"""Writes a folder's vocabulary as GGUF metadata, and checks that it reads back as the same tokenizer."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import models

from pyllm.errors import ArgumentError, Error, ModelFileError, ModelWarning, UnsupportedError
from pyllm.formats import Metadata
from pyllm.formats.files import quoted
from pyllm.text import probes, spelling
from pyllm.text.encoder import Encoder
from pyllm.text.from_folder import read_folder_vocabulary
from pyllm.text.from_gguf import TokenType, read_gguf_vocabulary
from pyllm.text.gguf_kinds import Keys, descriptions
from pyllm.text.vocabulary import END_OF_TURN, IMAGE_PLACEHOLDER, MASK_TEXTS, ROLE_KEYS, TEMPLATE_KEY, Vocabulary

_PREFIX = "tokenizer.ggml."
_NO_TOKEN = 2**32 - 1
# With one of these overridden, the user has said how text is to be split.
_SPLITTING = ("pre", "add_space_prefix", "remove_extra_whitespaces", "normalizer.", "metaspace.")


def with_vocabulary(metadata: Metadata, folder: Path, rows: int) -> Metadata:
    """A model's metadata, with the keys of the tokenizer in its folder. It has a token for each of `rows`."""
    given = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    kind = metadata.string(_PREFIX + "model", None)
    if kind not in (None, "none", "no_vocab"):
        raise ArgumentError(f"{_PREFIX}model can only be overridden with 'none', which leaves the vocabulary out")
    source = None if kind else read_folder_vocabulary(folder)
    if source is None:
        if idle := [key for key in given if _is_about_splitting(key)]:
            raise ArgumentError(f"overriding {idle[0]} would have no effect on a file without a vocabulary")
        return Metadata({_PREFIX + "model": "none"} | dict(metadata.items()))
    source.configure(metadata)
    _check_size(source, rows, folder)

    is_chosen = any(map(_is_about_splitting, given))
    settings, problems = _roles(source, rows, folder) | _templates(source) | _name(source, metadata), []
    for keys in descriptions(source, metadata.string("general.architecture"), metadata.string(_PREFIX + "pre", None)):
        if "pre" not in keys and _PREFIX + "pre" in given:
            raise ArgumentError(f"overriding {_PREFIX}pre would have no effect on this tokenizer")
        keys = {_PREFIX + key: value for key, value in _fitted(keys, source, rows).items()}
        others = {key: value for key, value in metadata.items() if key not in given}
        result = Metadata(others | keys | settings).overridden(given)
        try:
            copy = _read_back(result)
        except Error as error:
            if is_chosen:
                raise
            problems.append(str(error))
            continue
        if problem := None if is_chosen else _difference(source, copy, rows):
            problems.append(problem)
            continue
        _warn_of_details(source, copy, rows)
        absent = {
            ROLE_KEYS[role]: _NO_TOKEN
            for role in ("bos", "eos")
            if ROLE_KEYS[role] not in result and role in copy.roles
        }
        return Metadata(dict(result.items()) | absent)  # Without a key, some kinds would have a default.
    raise _inexpressible(folder, source, problems[0] if problems else None)


def _is_about_splitting(key: str) -> bool:
    return key.removeprefix(_PREFIX).startswith(_SPLITTING)


def _inexpressible(folder: Path, source: Vocabulary, problem: str | None) -> UnsupportedError:
    advice = f"override {_PREFIX}model with 'none' for a file that works on token ids"
    if isinstance(source.pipeline.model, models.BPE) and source.spelling is spelling.byte_level:
        problem = problem or "no pre-tokenizer that GGUF can name splits text as it does"
        advice = f"to take the nearest, name it, as in --override-kv {_PREFIX}pre=llama-bpe, or {advice}"
    problem = problem or f"it is a {type(source.pipeline.model).__name__} model of a kind that GGUF does not have"
    return UnsupportedError(f"GGUF cannot hold the tokenizer of {quoted(folder)}: {problem}; {advice}")


def _check_size(source: Vocabulary, rows: int, folder: Path) -> None:
    """A few added tokens may lie beyond the model's rows, where it can neither read nor write them."""
    beyond = range(rows, len(source.pieces))
    problem = f"the tokenizer of {quoted(folder)} has {len(source.pieces)} tokens, but the model only {rows}"
    if any(token_id not in source.added or token_id in source.prefix + source.suffix for token_id in beyond):
        raise ModelFileError(problem)
    if lost := [source.pieces[token_id] for token_id in beyond if source.pieces[token_id] != IMAGE_PLACEHOLDER]:
        warnings.warn(f"{problem}, so the file ends before {lost[0]!r}", ModelWarning, stacklevel=5)


def _fitted(keys: Keys, source: Vocabulary, rows: int) -> Keys:
    """With a token for each row, and no two alike, as llama.cpp demands. Unused ones fill the gaps."""
    padding = max(rows - len(source.pieces), 0)
    tokens, types = [*keys["tokens"][:rows], *[""] * padding], [*keys["token_type"][:rows], *[0] * padding]
    owners: dict[str, int] = {}
    for token_id, token in enumerate(tokens):
        if token and (token not in owners or source.pipeline.token_to_id(source.pieces[token_id]) == token_id):
            owners[token] = token_id
    for token_id, token in enumerate(tokens):
        if owners.get(token) != token_id:
            name = f"[PAD{token_id}]"
            while name in owners:
                name = f"[{name}]"
            tokens[token_id], types[token_id] = name, TokenType.UNUSED
    keys = keys | {"tokens": tokens, "token_type": np.array(types, np.int32)}
    if "scores" in keys:
        keys["scores"] = np.array([*keys["scores"][:rows], *[min(keys["scores"])] * padding], np.float32)
    return keys


def _roles(source: Vocabulary, rows: int, folder: Path) -> dict[str, Any]:
    """In GGUF, what comes before a text is BOS, and what comes after it is EOS."""
    roles = dict(source.roles)
    for text in source.controls.keys() & MASK_TEXTS:
        roles.setdefault("mask", source.controls[text])
    for role, frame in [("bos", source.prefix), ("eos", source.suffix)]:
        if len(frame) > 1:
            pieces = [source.pieces[token_id] for token_id in frame]
            raise UnsupportedError(
                f"GGUF cannot hold the tokenizer of {quoted(folder)}: it puts {pieces} beside a text, where there can "
                f"be one token; override {_PREFIX}add_{role}_token with false to put none"
            )
        if frame:
            roles[role] = frame[0]
    # BERT and RoBERTa part two texts with their last token, and their folders need not name it.
    pair = [entry for entry, _ in source.pair_template()]
    if source.prefix and source.suffix and pair.count(source.prefix[0]) == 1 and source.suffix[0] in pair:
        roles.setdefault("sep", source.suffix[0])

    # Readers know the usual end tokens by their text. There are two more keys for others.
    others = source.end_ids - {roles.get(role) for role in ("eos", "eot", "eom")}
    known = {each for each in others if each in source.added and source.pieces[each] in END_OF_TURN}
    ends = sorted(each for each in others - known if each < rows)
    # Without a key for EOT, llama.cpp takes a known token to end a turn with.
    free = [role for role in (("eos", "eom", "eot") if known else ("eos", "eot", "eom")) if role not in roles]
    if len(ends) > len(free):
        raise UnsupportedError(
            f"GGUF cannot hold the 'eos_token_id' of {quoted(folder)}: "
            f"it has no key left for {source.pieces[ends[-1]]!r} among the tokens that end a turn"
        )
    roles |= dict(zip(free, ends, strict=False))

    keys: dict[str, Any] = {key: roles[role] for role, key in ROLE_KEYS.items() if roles.get(role, rows) < rows}
    keys |= {_PREFIX + "add_bos_token": bool(source.prefix), _PREFIX + "add_eos_token": bool(source.suffix)}
    if "sep" in roles:
        keys[_PREFIX + "add_sep_token"] = pair.count(roles["sep"]) > 2 * source.suffix.count(roles["sep"])
    return keys


def _templates(source: Vocabulary) -> dict[str, Any]:
    named = {name: text for name, text in source.templates.items() if name != "default"}
    keys: dict[str, Any] = {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
    keys |= {f"{TEMPLATE_KEY}s": list(named)} if named else {}
    return keys | ({TEMPLATE_KEY: source.templates["default"]} if "default" in source.templates else {})


def _name(source: Vocabulary, metadata: Metadata) -> dict[str, str]:
    """Readers know by a model's name that its added tokens swallow blanks, as Phi-3's do.

    llama.cpp refuses a file of such a name that has another vocabulary.
    """
    if metadata.is_overridden("general.name"):
        return {}
    name, added = metadata.string("general.name", ""), {token.content: token for token in source.added.values()}
    if not (added.keys() >= {"<unk>", "<s>", "</s>", "<|endoftext|>"} and added["</s>"].rstrip):
        return {"general.name": re.sub(r"(phi)[-_ ]?3", r"\1.3", name, flags=re.IGNORECASE)}
    return {"general.name": name if re.search("phi-?3", name, re.IGNORECASE) else f"{name} (Phi-3)"}


def _read_back(metadata: Metadata) -> Vocabulary:
    metadata = Metadata(dict(metadata.items()))  # In the file, nothing is an override.
    vocabulary = read_gguf_vocabulary(metadata)
    assert vocabulary is not None
    vocabulary.configure(metadata)
    return vocabulary


def _difference(source: Vocabulary, copy: Vocabulary, rows: int) -> str | None:
    if (source.prefix, source.suffix) != (copy.prefix, copy.suffix):
        return "the file would put other tokens around a text"
    pairs = [[entry for entry, _ in each.pair_template()] for each in (source, copy)]
    if source.prefix and source.suffix and "sep" in copy.roles and pairs[0] != pairs[1]:
        return "the file would put other tokens around a pair of texts"
    texts = [*probes.TEXTS]
    if source.spelling is not spelling.byte_level or not _takes_whole_words(source, copy):
        texts += probes.texts_from(source)
    if source.adds_space:
        # Some tokenizer.json files add no space to a text that starts with one. GGUF does as SentencePiece does.
        texts = [text.lstrip() for text in texts]
    texts += [token.content for token_id, token in source.added.items() if token_id < rows and token_id in copy.added]
    # Unigram's ties, as of "4|44" and "44|4", are decided by rounding.
    comparable = sorted if isinstance(source.pipeline.model, models.Unigram) else list
    ours, theirs = Encoder(copy), Encoder(source)
    for text in texts:
        found, expected = (each.encode(text, parse_special=True) for each in (ours, theirs))
        if comparable(found) != comparable(expected):
            return f"the file would give other token ids for {text!r}"
    return None


def _takes_whole_words(source: Vocabulary, copy: Vocabulary) -> bool:
    """Whether only one of the two takes a word that is a token as it is, whatever the merges say."""
    first, second = (getattr(each.pipeline.model, "ignore_merges", False) for each in (source, copy))
    return first != second


def _warn_of_details(source: Vocabulary, copy: Vocabulary, rows: int) -> None:
    """Published models have these. They change the ids of a few texts, and GGUF has no key for either."""
    ours, theirs = Encoder(copy), Encoder(source)

    def differs(text: str) -> bool:
        return ours.encode(text, parse_special=True) != theirs.encode(text, parse_special=True)

    stripping = [
        token for token_id, token in source.added.items() if token_id < rows and (token.lstrip or token.rstrip)
    ]
    if token := next((token for token in stripping if differs(f"a  {token.content}  b")), None):
        message = (
            f"GGUF cannot say that the token {token.content!r} swallows the blanks beside it, so they will be tokens"
        )
        warnings.warn(message, ModelWarning, stacklevel=5)
    if source.spelling is spelling.byte_level and _takes_whole_words(source, copy):
        merging = (copy if source.pipeline.model.ignore_merges else source).pipeline.model
        unmerged = (piece for piece in source.pieces[:rows] if len(merging.tokenize(piece)) > 1)
        words = [text for piece in unmerged if differs(text := spelling.byte_level(piece).decode(errors="ignore"))]
        if words:
            message = f"the pre-tokenizer that GGUF names gives other ids for {len(words)} words, such as {words[0]!r}"
            warnings.warn(message, ModelWarning, stacklevel=5)
