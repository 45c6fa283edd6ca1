"""A forked child lacks the parent's other threads, so nothing there would release their locks or finish their work."""

import os
import weakref
from typing import Protocol


class _Mendable(Protocol):
    def _after_fork(self) -> None: ...


_living: weakref.WeakSet[_Mendable] = weakref.WeakSet()


def mend_after_forks(owner: _Mendable) -> None:
    """Has its `_after_fork` called in each child, before any other thread runs there."""
    _living.add(owner)


def _mend_all() -> None:
    for owner in list(_living):
        owner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mend_all)
