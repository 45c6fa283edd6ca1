"""Between text and token ids: tokenizers, chat templates and streaming.

`tokenizers` and `jinja2` are slow to import, so the modules that need them are imported where they are used.
"""

from pyllm.text.batches import encode_pairs, encode_texts
from pyllm.text.chat import encode_chat, render_chat
from pyllm.text.tokenizer import Tokenizer, encode_continuation, encode_prompt, load_tokenizer

__all__ = [
    "Tokenizer",
    "encode_chat",
    "encode_continuation",
    "encode_pairs",
    "encode_prompt",
    "encode_texts",
    "load_tokenizer",
    "render_chat",
]
