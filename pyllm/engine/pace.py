"""How long steps take on this machine, learnt from those that ran. Only timing depends on it, and never a token."""

_MEMORY = 0.98
# Until steps of different sizes have been seen, one more token is taken to add this share of a step.
_FIRST_SHARE = 0.15
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.8
_TRUST = 20.0  # The weight of the slope so far, against the spread of the sizes.

_PAUSE_SECONDS = 0.25
_FEWEST_PROMPT_TOKENS = 32


class Pace:
    """Fits a line to the seconds of recent decoding steps, by their number of tokens."""

    def __init__(self) -> None:
        self._weight = self._tokens = self._spread = self._covariance = 0.0
        self._seconds = 0.0
        self.seconds_per_token = 0.0
        """What one more adds to a step."""
        self._prompt_rate = 0.0

    @property
    def is_known(self) -> bool:
        return self._weight > 0

    @property
    def prompt_room(self) -> int:
        """The tokens of prompts that make a stream pause for no longer than a reader would mind."""
        return max(int(self._prompt_rate * _PAUSE_SECONDS), _FEWEST_PROMPT_TOKENS)

    def seconds(self, tokens: int) -> float:
        line = self._seconds + (tokens - self._tokens) * self.seconds_per_token
        return max(line, tokens * self.seconds_per_token / _MOST_SHARE)

    def note_prompt(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_PROMPT_TOKENS and seconds > 0:
            self._prompt_rate = tokens / seconds

    def note_decoding(self, tokens: int, seconds: float) -> None:
        if self.is_known:
            seconds = min(seconds, 2 * self.seconds(tokens))  # The rest is some other program's.
        else:
            self.seconds_per_token = _FIRST_SHARE * seconds / (1 + _FIRST_SHARE * (tokens - 1))
        self._weight = self._weight * _MEMORY + 1
        excess = tokens - self._tokens
        self._tokens += excess / self._weight
        self._seconds += (seconds - self._seconds) / self._weight
        self._spread = self._spread * _MEMORY + excess * (tokens - self._tokens)
        self._covariance = self._covariance * _MEMORY + excess * (seconds - self._seconds)
        slope = (self._covariance + _TRUST * self.seconds_per_token) / (self._spread + _TRUST)
        average = self._seconds / self._tokens
        self.seconds_per_token = min(max(slope, _LEAST_SHARE * average), _MOST_SHARE * average)
