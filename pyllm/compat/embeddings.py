"""`Llama.embed` and `Llama.create_embedding`."""

from collections.abc import Sequence
from typing import Any

from pyllm.compat import constants
from pyllm.compat.base import Base
from pyllm.compat.errors import PromptTooLongError
from pyllm.compat.forms import listed
from pyllm.compat.shapes import Result
from pyllm.errors import UnsupportedError
from pyllm.text import encode_texts


class Embeddings(Base):
    """A part of `Llama`."""

    _pooling_type: int

    def pooling_type(self) -> int:
        """One of the `LLAMA_POOLING_TYPE` numbers. A model that names none gives an embedding for each token."""
        is_given = self._pooling_type != constants.UNSPECIFIED
        return self._pooling_type if is_given else self._keys.integer("pooling_type", 0)

    def embed(
        self, input: str | Sequence[str], normalize: bool = False, truncate: bool = True, return_count: bool = False
    ) -> Any:
        """A text's embedding as a list, or a list of those for several. `return_count` adds the number of tokens."""
        model, pooling = self._memory.model, constants.POOLINGS[self.pooling_type()]
        if pooling == "rank":
            raise UnsupportedError("the model scores pairs of texts, which pyllm.load(...).rerank does")
        # Models that see the whole text have learned their positions, or were never meant for more.
        is_causal = self._keys.flag("attention.causal", True)
        limit = model.n_ctx if is_causal else min(model.n_ctx, self._keys.integer("context_length"))
        texts = [input] if isinstance(input, str) else listed(input)
        encoded = encode_texts(self._tokenizer, texts, limit=limit if truncate else None)
        if (longest := max(map(len, encoded), default=0)) > limit:
            raise PromptTooLongError.of(longest, limit)
        pooling = "first" if pooling == "cls" else pooling
        rows = [
            row.tolist() for row in model.embed(encoded, bool(normalize), pooling=pooling, lora=self._memory.adapter)
        ]
        result = rows[0] if isinstance(input, str) else rows
        return (result, sum(map(len, encoded))) if return_count else result

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Result:
        """`embed`, with a result in OpenAI's shape."""
        rows, count = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [{"object": "embedding", "embedding": row, "index": index} for index, row in enumerate(rows)],
            "model": self._name(model),
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }
