"""Turns text into ids, deciding for each control string whether it is a token or just text."""

import functools
import math
import re
import secrets
from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer

from pyllm.errors import ModelFileError
from pyllm.text.growth import check_normalized
from pyllm.text.vocabulary import Vocabulary, blaming

_LONG_TEXT = 10_000  # Characters: about 10 ms of work.


def random_tag() -> str:
    """A string that occurs in no text, and that a template's escaping and case changes leave alone."""
    return str(10**29 + secrets.randbelow(9 * 10**29))


class Encoder:
    """Safe to share between threads: each way of encoding has a pipeline of its own, and all share one model."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._shield = random_tag()
        with blaming("the tokenizer"):
            normalized = [token.content for token in vocabulary.added.values() if token.normalized]
            check_normalized(normalized, vocabulary.pipeline.normalizer)
        self._parsing = self._new_pipeline(parse_special=True)
        self._plain = self._new_pipeline(parse_special=False)
        for token_id, token in vocabulary.added.items():
            if self._plain.token_to_id(token.content) != token_id:
                raise ModelFileError(f"the tokenizer's added token {token.content!r} cannot have the id {token_id}")
        # The unknown token stands for text that has no other, so it is the one control token that text may yield.
        self._forbidden = set(vocabulary.controls.values()) - (set(vocabulary.ids_of("unk")) - vocabulary.end_ids)

    def __reduce__(self) -> tuple[type["Encoder"], tuple[Vocabulary]]:
        """A pickled pipeline forgets that it must take control strings as text, so a copy builds its own."""
        return Encoder, (self._vocabulary,)

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        """The ids of a text whose control strings are all tokens, or all text."""
        if parse_special:
            return self._run(self._parsing, [text])[0]
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, whose control strings are text."""
        return [self._without_controls(ids) for ids in self._run(self._plain, texts)]

    def shield(self, text: str) -> str:
        """Break the text's control strings with a tag, so that `encode_shielded` takes them as text."""
        for opener, controls in self._controls_by_opener.items():
            if opener not in text:
                continue
            rests = [re.escape(control[1:]) for control in controls if control in text]
            # A template may join this text to another, which could complete a control string that it only begins.
            tail = text[text.rindex(opener) :].rstrip()
            if tail and not opener.isalnum() and any(control.startswith(tail) for control in controls):
                rests.append(re.escape(tail[1:]) + r"\s*\Z")
            if rests:
                text = re.sub(f"({re.escape(opener)})(?={'|'.join(rests)})", rf"\g<1>{self._shield}", text)
        return text

    def unshield(self, text: str) -> str:
        """Undo `shield`."""
        return text.replace(self._shield, "")

    def encode_shielded(self, text: str) -> list[int]:
        """The ids of a text whose control strings are tokens, except those that `shield` broke.

        Encoding the stretches between the tokens one by one would give other ids with SentencePiece. So the real
        control strings become aliases that are always matched, and the text is encoded once, with parsing off.
        """
        if self._shield not in text:
            return self.encode(text, parse_special=True)
        pipeline, pattern, aliases, real_ids = self._aliased
        text = self.unshield(pattern.sub(lambda match: aliases[match[0]], text))
        (ids,) = self._run(pipeline, [text])
        return [real_ids.get(token_id, token_id) for token_id in self._without_controls(ids)]

    @functools.cached_property
    def _controls_by_opener(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for control in self._vocabulary.controls:
            groups.setdefault(control[0], []).append(control)
        return groups

    @functools.cached_property
    def _aliased(self) -> tuple[Tokenizer, re.Pattern[str], dict[str, str], dict[int, int]]:
        controls, tag = self._vocabulary.controls, random_tag()
        pipeline = self._new_pipeline(parse_special=False)
        # New ids count up from the number of tokens, which is below the highest id if the numbering has gaps.
        gaps = len(self._vocabulary.pieces) - pipeline.get_vocab_size(with_added_tokens=False)
        tokens = [AddedToken(f"<{tag}-{gap}>", normalized=False) for gap in range(gaps)]
        aliases = {control: f"<{tag}+{token_id}>" for control, token_id in controls.items()}
        for control, alias in aliases.items():
            real = self._vocabulary.added[controls[control]]
            tokens.append(AddedToken(alias, lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized))
        pipeline.add_tokens(tokens)
        alias_ids = {token.content: token_id for token_id, token in pipeline.get_added_tokens_decoder().items()}
        real_ids = {alias_ids[alias]: controls[control] for control, alias in aliases.items()}
        longest_first = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        return pipeline, re.compile(f"(?:{longest_first})(?!{self._shield})"), aliases, real_ids

    def _new_pipeline(self, *, parse_special: bool) -> Tokenizer:
        original = self._vocabulary.pipeline
        with blaming("the tokenizer's list of added tokens"):
            pipeline = Tokenizer(original.model)
            pipeline.normalizer, pipeline.pre_tokenizer = original.normalizer, original.pre_tokenizer
            pipeline.add_tokens([token for _, token in sorted(self._vocabulary.added.items())])
        pipeline.encode_special_tokens = not parse_special
        return pipeline

    def _without_controls(self, ids: list[int]) -> list[int]:
        """Some models can reach a control token from its letters. Split those after their first letter."""
        if self._forbidden.isdisjoint(ids):
            return ids
        spelled = []
        pending = [(token_id, math.inf) for token_id in reversed(ids)]  # Each with the length of what it is a part of.
        while pending:
            token_id, whole = pending.pop()
            if token_id not in self._forbidden or len(piece := self._vocabulary.pieces[token_id]) <= 1:
                spelled.append(token_id)
            elif len(piece) < whole:
                with blaming("the model's tokenizer"):
                    parts = [token for part in (piece[0], piece[1:]) for token in self._plain.model.tokenize(part)]
                pending += [(token.id, len(piece)) for token in reversed(parts)]
            else:
                raise ModelFileError(f"the tokenizer has only the control token {piece!r} for a part of this text")
        return spelled

    @staticmethod
    def _run(pipeline: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
        with blaming("the model's tokenizer"):
            # The batch call is faster and releases the GIL, but it starts a thread for every core.
            is_long = sum(map(len, texts)) > _LONG_TEXT
            encodings = pipeline.encode_batch_fast(list(texts)) if is_long else map(pipeline.encode, texts)
            return [encoding.ids for encoding in encodings]
