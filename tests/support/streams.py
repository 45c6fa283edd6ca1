"""The reader of plain generations, giving strings."""

from pyllm.text.replies import ReplyReader


class TextStream(ReplyReader):
    def __init__(self, tokenizer, *, stop=(), prompt=()):
        super().__init__(tokenizer, stop, prompt)

    def push(self, token):
        return super().push(token).text

    def finish(self):
        return super().finish(is_cut=False).text
