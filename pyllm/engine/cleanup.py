"""Keeps an exception from holding on to a GPU's memory."""

import contextlib
import traceback


def clear_frames(error: BaseException | None) -> None:
    """Drops the variables of pyllm's finished calls from a traceback, which lives while the caller tries again."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("pyllm."):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        error = error.__context__
