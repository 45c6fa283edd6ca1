"""Makes an error in a user's own architecture point at their line."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator

from pyllm.errors import Error


@contextlib.contextmanager
def blaming(family: type) -> Iterator[None]:
    """Puts the innermost of the user's lines before the message. If only inherited code ran, that is the class's."""
    try:
        yield
    except Error as error:
        if not _is_ours(family.__module__):
            frames = list(traceback.walk_tb(error.__traceback__))[1:]
            own = [(frame, line) for frame, line in frames if not _is_ours(frame.f_globals.get("__name__", ""))]
            place = f"{own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else _definition(family)
            error.args = (f"{place}: {error}",)
        raise


def _is_ours(module: str) -> bool:
    """Cached properties put functools among our frames."""
    return module.partition(".")[0] in ("pyllm", "functools")


def _definition(family: type) -> str:
    try:
        return f"{inspect.getsourcefile(family)}:{inspect.getsourcelines(family)[1]}"
    except (OSError, TypeError):
        return family.__qualname__
