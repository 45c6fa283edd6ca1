"""Stop strings, against a search of the whole text. An input is those and then the text, with NULs between."""

from pyllm.text.replies.reader import ReplyReader
from tests.text.replies import vocabulary


def seeds():
    cases = ["aab\0aaaab c", "é🦙\0🦙x\0a é🦙x", "abcd\0bc\0xabcd", "\n\n\0User:\0Hi\nUser\n", "[a\0^\0a[[\\a^"]
    return [case.encode() for case in cases]


def run(data):
    *stops, text = data.split(b"\0")
    stops = [stop.decode(errors="replace") for stop in stops]
    reader = ReplyReader(vocabulary("text"), stops, [])
    pieces = []
    for end, token in enumerate(text, 1):  # The first 256 tokens are the bytes.
        pieces.append(reader.push(token).text)
        if reader.stopped:
            text = text[:end]
            break
    pieces.append(reader.finish(is_cut=False).text)

    whole = text.decode(errors="replace")
    starts = [whole.index(stop) for stop in stops if stop in whole]
    assert reader.stopped == bool(starts)
    if "\ufffd" not in whole:  # Invalid bytes show a token late.
        assert "".join(pieces) == whole[: min(starts, default=None)]
        assert not any(stop in whole[:-1] for stop in stops)
