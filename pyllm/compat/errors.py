"""pyllm's errors for the cases in which llama-cpp-python's programs catch a `ValueError`."""

from pyllm.errors import ContextFullError, ModelFileError


class BadModelError(ModelFileError, ValueError):
    """A model cannot be found or read."""


class PromptTooLongError(ContextFullError, ValueError):
    """A prompt or a text to embed does not fit in the context."""

    @classmethod
    def of(cls, length: int, n_ctx: int) -> "PromptTooLongError":
        """In the words that programs search for."""
        return cls(f"Requested tokens ({length}) exceed context window of {n_ctx}")
