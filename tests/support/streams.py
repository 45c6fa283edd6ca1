"""Simpler forms of what generation streams."""

from pyllm.text.replies import ReplyReader


class TextStream(ReplyReader):
    """The reader of plain generations, giving strings."""

    def __init__(self, tokenizer, *, stop=(), prompt=()):
        super().__init__(tokenizer, stop, prompt)

    def push(self, token):
        return super().push(token).text

    def finish(self):
        return super().finish(is_cut=False).text


def joined(chunks):
    return [token for chunk in chunks for token in chunk.tokens]
