"""Reads the files that list a folder's tokens and leave the rest to the tokenizer's class."""

import ast
from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import AddedToken

from pyllm.errors import UnsupportedError
from pyllm.formats import read_json, read_text
from pyllm.formats.files import refuse_impostor
from pyllm.text import pipelines, spelling
from pyllm.text.vocabulary import Vocabulary

_KIMI_SPECIAL_COUNT = 256

# The first files of the tekken format do not list their control tokens. These are from mistral-common (Apache 2.0).
_TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_vocab_and_merges(path: Path, pre_tokenizer: str) -> Vocabulary:
    """GPT-2's vocab.json, with the merges.txt beside it."""
    ids = read_json(path)
    merges = [line for line in _lines(path.with_name("merges.txt")) if line and not line.startswith("#version")]
    pre = replace(pipelines.known_pre_tokenizers()[pre_tokenizer], nfc=pre_tokenizer == "qwen2")
    return Vocabulary(pipelines.merge_pipeline(ids, merges, pre), pipelines.pieces_in_order(ids), spelling.byte_level)


def read_wordpiece_list(path: Path, unknown: str) -> Vocabulary:
    """BERT's vocab.txt, which has a token on each line."""
    pieces = _lines(path)
    if unknown not in pieces:
        raise ValueError(f"it lacks the unknown token, {unknown!r}")
    # Of two equal tokens, BERT uses the later one.
    ids = {piece: token_id for token_id, piece in enumerate(pieces)}
    ids |= {
        pipelines.unreachable(token_id): token_id for token_id, piece in enumerate(pieces) if ids[piece] != token_id
    }
    return Vocabulary(pipelines.wordpiece_pipeline(ids, unknown), pieces, spelling.wordpiece, adds_space=True)


def read_rwkv_list(path: Path, end_of_text: str) -> Vocabulary:
    """RWKV's list, whose lines hold an id, a Python literal and a length. It leaves out id 0, which ends a text."""
    pieces = [end_of_text]
    for line in filter(None, _lines(path)):
        token_id, _, rest = line.partition(" ")
        literal, _, length = rest.rpartition(" ")
        token = ast.literal_eval(literal) if "\\" in literal or literal.startswith("b") else literal[1:-1]
        data = token.encode() if isinstance(token, str) else token
        if (int(token_id), int(length)) != (len(pieces), len(data)):
            raise ValueError(f"the line {line!r} has the wrong id or length")
        pieces.append(spelling.to_byte_level(data))
    pipeline = pipelines.longest_match_pipeline(pipelines.index_pieces(pieces), pieces[1:])
    return Vocabulary(
        pipeline, pieces, spelling.byte_level, added=_controls({0: end_of_text}), roles={"bos": 0, "eos": 0}
    )


def read_kimi_ranks(path: Path, listed: Mapping[int, AddedToken]) -> Vocabulary:
    """Kimi's tiktoken.model, whose lines hold a token in Base64 and its rank. `listed` names the special tokens."""
    rows = map(str.split, filter(None, _lines(path)))
    tokens = {int(rank): b64decode(token, validate=True) for token, rank in rows}
    special_ids = range(len(tokens), len(tokens) + _KIMI_SPECIAL_COUNT)
    reserved = _controls({token_id: f"<|reserved_token_{token_id}|>" for token_id in special_ids})
    added = {token_id: listed.get(token_id, token) for token_id, token in reserved.items()}
    return _ranked_vocabulary(tokens, added, pipelines.known_pre_tokenizers()["kimi-k2"].split)


def read_grok_ranks(path: Path) -> Vocabulary:
    """Grok-2's tokenizer.tok.json."""
    content = read_json(path)
    if "pat_str" not in content and content["word_split"] != "V1":
        raise UnsupportedError(f"{path} has the word_split {content['word_split']!r}, and only 'V1' is supported")
    split = [content["pat_str"]] if "pat_str" in content else pipelines.known_pre_tokenizers()["grok-2"].split
    tokens = {entry["token"]: bytes(entry["bytes"]) for entry in content["regular_tokens"]}
    controls = {entry["token"]: bytes(entry["bytes"]).decode() for entry in content["special_tokens"]}
    vocabulary = _ranked_vocabulary(tokens, _controls(controls), split)
    if (end := vocabulary.pipeline.token_to_id("<|eos|>")) is not None:
        vocabulary.roles["eos"] = end
    return vocabulary


def read_tekken_ranks(path: Path) -> Vocabulary:
    """Mistral's tekken.json. The control tokens come first, and the model uses only the start of the other list."""
    content = read_json(path)
    config = content["config"]
    count = config["default_num_special_tokens"]
    if not 3 <= count <= config["default_vocab_size"] <= 2 * len(content["vocab"]) + 1024:
        raise ValueError("its default_num_special_tokens or default_vocab_size does not fit its tokens")
    named = {entry["rank"]: entry["token_str"] for entry in content.get("special_tokens") or []}
    named = named or dict(enumerate(_TEKKEN_CONTROLS))
    controls = {token_id: named.get(token_id, f"<SPECIAL_{token_id}>") for token_id in range(count)}
    entries = content["vocab"][: config["default_vocab_size"] - count]
    tokens = {count + entry["rank"]: b64decode(entry["token_bytes"], validate=True) for entry in entries}
    vocabulary = _ranked_vocabulary(tokens, _controls(controls), [config["pattern"]])
    vocabulary.roles, vocabulary.prefix = {"unk": 0, "bos": 1, "eos": 2}, [1]
    return vocabulary


def _ranked_vocabulary(tokens: Mapping[int, bytes], added: dict[int, AddedToken], split: Sequence[str]) -> Vocabulary:
    if not tokens:
        raise ValueError("it holds no tokens")
    ranks = {spelling.to_byte_level(data): token_id for token_id, data in tokens.items()}
    ids = ranks | {token.content: token_id for token_id, token in added.items()}
    pipeline = pipelines.rank_pipeline(ids, ranks, split)
    return Vocabulary(pipeline, pipelines.pieces_in_order(ids), spelling.byte_level, added=added)


def _controls(texts: Mapping[int, str]) -> dict[int, AddedToken]:
    return {token_id: AddedToken(text, special=True, normalized=False) for token_id, text in texts.items()}


def _lines(path: Path) -> list[str]:
    """Not `splitlines`, since a token may hold U+2028. Blank lines at the end are no tokens."""
    refuse_impostor(path)
    return read_text(path).rstrip("\n").split("\n")
