"""What pyllm knows about a model's tokens, whichever format it came from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pyllm.errors import Error, ModelFileError

if TYPE_CHECKING:
    import tokenizers

    from pyllm.formats import Metadata

MOST_TOKENS = 1 << 22
LONGEST_TOKEN = 8192
_MOST_SQUARED_LENGTHS = 1 << 30

# Files often declare one end token and leave out the one that the chat template uses.
END_OF_TURN = frozenset(
    {
        *("<|im_end|>", "<|ifm|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<start_function_response>"),
        *("<eos>", "</s>", "<EOT>", "▁<EOT>", "[EOT]", "[EOS]", "[e~[", "<|eos|>", "<|role_end|>"),
    }
)
# These end a turn only in a vocabulary that has the token before the colon: GLM's and Grok-2's.
_END_OF_TURN_BESIDE = {"[gMASK]": ("<|user|>", "<|observation|>"), "<|eos|>": ("<|separator|>",)}

# A reply cannot be read without the tokens that mark its reasoning and its tool calls. Gemma 4's template looks for
# its markers in earlier replies, so they are ordinary added tokens. gpt-oss's also delimit turns, so they are controls.
_GEMMA_MARKERS = frozenset({"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'})
_HARMONY_MARKERS = frozenset({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"})

MASK_TEXTS = ("<|mask|>", "<|mdm_mask|>")
"""What models that unmask call their mask."""
IMAGE_PLACEHOLDER = "<image_soft_token>"
"""A text model's folder may keep this from a multimodal sibling, though the model has no row for it."""

ROLE_KEYS = {
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "eot": "tokenizer.ggml.eot_token_id",
    "eom": "tokenizer.ggml.eom_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",  # sic
    "pad": "tokenizer.ggml.padding_token_id",
    "mask": "tokenizer.ggml.mask_token_id",
}
_ADD_BOS_KEY = "tokenizer.ggml.add_bos_token"
_ADD_EOS_KEY = "tokenizer.ggml.add_eos_token"
_ADD_SEP_KEY = "tokenizer.ggml.add_sep_token"
TEMPLATE_KEY = "tokenizer.chat_template"

# What stands for the two texts among the token ids of a pair's template.
FIRST_TEXT, SECOND_TEXT = -1, -2


@dataclass
class Vocabulary:
    """A reader fills this in and calls `configure`. After that it does not change."""

    pipeline: tokenizers.Tokenizer
    """Its normalizer, pre-tokenizer and model turn ordinary text into ids."""
    pieces: Sequence[str]
    spelling: Callable[[str], bytes]
    adds_space: bool = False
    """Whether encoding puts a space before the text, which decoding then has to remove."""
    added: dict[int, tokenizers.AddedToken] = field(default_factory=dict)
    """The tokens that are matched whole, before the pipeline runs. The `special` ones are the control tokens."""
    roles: dict[str, int] = field(default_factory=dict)
    """Ids by what they are for: "bos", "eos", "unk" and so on."""
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    fixed_frame: bool = False
    """Whether the model needs its prefix and suffix whatever the file says, so that only an override changes them."""
    pair: list[tuple[int, int]] | None = None
    """The entries of the template for two texts, each with its segment, if the file spells it out."""
    doubles_separator: bool | None = None
    """Whether a "sep" token follows the first text's suffix, as in RoBERTa. By default it does if there is one."""
    segment_count: int = 1
    end_ids: set[int] = field(default_factory=set)
    templates: dict[str, str] = field(default_factory=dict)
    controls: dict[str, int] = field(default_factory=dict)

    def configure(self, metadata: Metadata) -> None:
        """Apply the metadata's settings over the reader's, then settle which tokens are control and end tokens."""
        old_roles, old_frame = dict(self.roles), (self.prefix, self.suffix)
        heeded = metadata.unused_overrides() if self.fixed_frame else metadata
        for role, key in ROLE_KEYS.items():
            if key not in metadata:
                continue
            token_id = metadata.integer(key)
            if 0 <= token_id < len(self.pieces):
                self.roles[role] = token_id
            elif token_id in (-1, 2**32 - 1) or role not in ("bos", "eos"):
                self.roles.pop(role, None)
            else:
                raise ModelFileError(f"{key} is {token_id}, but the vocabulary has {len(self.pieces)} tokens")

        def framing(ids: list[int], key: str, role: str) -> list[int]:
            if key in heeded and not metadata.flag(key):
                return []
            return self.ids_of(role) if ids == [old_roles.get(role)] or (key in heeded and not ids) else ids

        self.prefix, self.suffix = framing(self.prefix, _ADD_BOS_KEY, "bos"), framing(self.suffix, _ADD_EOS_KEY, "eos")
        if _ADD_SEP_KEY in metadata:
            self.doubles_separator = metadata.flag(_ADD_SEP_KEY)
        if _ADD_SEP_KEY in metadata or old_frame != (self.prefix, self.suffix):
            self.pair = None
        for key in metadata:
            if key == TEMPLATE_KEY or key.startswith(TEMPLATE_KEY + "."):
                self.templates[key[len(TEMPLATE_KEY) + 1 :] or "default"] = metadata.string(key)

        self.end_ids.update(self.ids_of("eos", "eot", "eom"), self._well_known_ends())
        self._mark_controls()

    def ids_of(self, *roles: str) -> list[int]:
        """The ids of those of the roles that the model has."""
        return [self.roles[role] for role in roles if role in self.roles]

    def hidden_ids(self) -> frozenset[int]:
        """The control tokens that have no text in the output."""
        shown = _HARMONY_MARKERS if {"<|channel|>", "<|return|>"} <= self.controls.keys() else frozenset()
        return frozenset(token_id for text, token_id in self.controls.items() if text not in shown)

    def pair_template(self) -> list[tuple[int, int]]:
        """The token ids around and between two texts, with `FIRST_TEXT` and `SECOND_TEXT`, and each one's segment."""
        if self.pair is not None:
            return self.pair
        separator = self.ids_of("sep")
        opening = self.prefix if not separator else [] if self.doubles_separator is False else separator
        segment = int(self.segment_count > 1 and not (self.suffix and opening))
        first, second = [*self.prefix, FIRST_TEXT, *self.suffix], [*opening, SECOND_TEXT, *self.suffix]
        return [(entry, 0) for entry in first] + [(entry, segment) for entry in second]

    def _well_known_ends(self) -> Iterator[int]:
        ids = {token.content: token_id for token_id, token in self.added.items()}
        ends = END_OF_TURN.union(*(texts for sign, texts in _END_OF_TURN_BESIDE.items() if sign in ids))
        found = {text: ids[text] for text in ends & ids.keys()}
        if "<|return|>" in found or "<|calls|>" in found:
            found.pop("<|end|>", None)  # In these formats it ends one message of a turn that goes on.
        if "</s>" in found and not self.added[found["</s>"]].special and self.ids_of("bos") != [found["</s>"] - 1]:
            del found["</s>"]  # An HTML tag, not the partner of a BOS token.
        yield from found.values()

    def _mark_controls(self) -> None:
        """Many files fail to mark their turn delimiters as control tokens, which would let a message forge them."""
        from tokenizers import AddedToken

        structural = self.end_ids.union(self.ids_of("bos"))
        for token_id in structural - self.added.keys():
            piece = self.pieces[token_id]
            is_bracketed = len(piece) > 2 and piece[0] + piece[-1] in ("<>", "[]")
            if is_bracketed and piece.isprintable() and not piece.startswith("<0x"):
                self.added[token_id] = AddedToken(piece, normalized=False)
        for token_id, token in self.added.items():
            text = token.content
            if text in _GEMMA_MARKERS and token_id not in structural:
                token.special = False
            elif token_id in structural or text[:2] + text[-2:] in ("<||>", "<｜｜>") or text == "<start_of_turn>":
                token.special = True
            if token.special:
                self.controls[text] = token_id


def check_pieces(pieces: Collection[str]) -> None:
    """Finding a token's merges is quadratic in its length, and `tokenizers` recurses on each of its characters."""
    if len(pieces) > MOST_TOKENS:
        raise ValueError(f"it has {len(pieces):,} tokens, and the limit is {MOST_TOKENS:,}")
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    if (longest := lengths.max(initial=0)) > LONGEST_TOKEN:
        raise ValueError(f"it has a token of {longest:,} characters, and the limit is {LONGEST_TOKEN:,}")
    if lengths @ lengths > _MOST_SQUARED_LENGTHS:
        raise ValueError("it has more long tokens than the limit allows")


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Report the `tokenizers` library's complaints, which are bare exceptions and panics, as faults of a file."""
    try:
        yield
    except (Error, MemoryError, Warning, KeyboardInterrupt, SystemExit):
        raise
    except KeyError as error:
        raise ModelFileError(f"{source} is not valid: it lacks {error}") from error
    except BaseException as error:  # As a cause, a traceback would show its quotes of the file as they are.
        raise ModelFileError(f"{source} is not valid: {' '.join(str(error).split())}") from None
