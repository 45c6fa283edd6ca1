from collections.abc import Sequence
from typing import TypeAlias

from pyllm.engine.arguments import TokensOrEmbeddings

Texts: TypeAlias = str | Sequence[str | TokensOrEmbeddings]


class Embedder:
    def __init__(self, network, tokenizer, backend_name, options): ...
    def close(self): ...
