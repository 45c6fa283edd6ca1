"""What a model's step loop has done and is doing."""

from typing import NamedTuple


class Tally(NamedTuple):
    tokens: int = 0
    seconds: float = 0.0

    def plus(self, tokens: int, seconds: float) -> "Tally":
        return Tally(self.tokens + tokens, self.seconds + seconds)


class Activity(NamedTuple):
    prompts: Tally = Tally()
    """The tokens that were read before a request's first choice."""
    decoding: Tally = Tally()
    """Those that were generated after it. A step of both kinds shares its time by the tokens that it read."""
    running: int = 0
    waiting: int = 0
    cache_used: int = 0
    cache_limit: int = 0
