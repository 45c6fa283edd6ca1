"""What a command line gave."""

from typing import NamedTuple


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a command that failed as it should: with one line, and no output."""
        assert (self.status, self.out, self.err.count("\n")) == (1, "", 1), self
        assert self.err.startswith("error: "), self
        return self.err
