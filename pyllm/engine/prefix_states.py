"""Saves and restores the prefixes that `generate` and `chat` keep, in the format of a context's states."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from pyllm.engine import states
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.history import History
from pyllm.engine.identity import identify
from pyllm.engine.network import Network
from pyllm.engine.prefixes import Key, Prefixes, scope_of
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work
from pyllm.errors import ContextFullError, OutOfMemoryError, StateFileError, UnsupportedError
from pyllm.formats.files import StrPath

_Result = TypeVar("_Result")


class PrefixStates:
    """It may be used only between two steps."""

    def __init__(self, network: Network, runner: Runner, prefixes: Prefixes, adapters: AdapterMix) -> None:
        if runner.encoder or runner.block != 1:
            raise UnsupportedError("the model's tokens see an encoder or later tokens, so it has no prefixes to store")
        self._runner, self._prefixes, self._adapters = runner, prefixes, adapters
        self._scope = scope_of(adapters)
        self._identity = identify(network, runner.settings, adapters, exact=runner.is_exact)
        self._vocabulary_size = network.config.vocabulary_size

    def save(self, tokens: NDArray[np.int32], path: StrPath | None) -> bytes | None:
        if len(tokens) > (n_ctx := self._runner.settings.n_ctx):
            raise ContextFullError(f"the prefix has {len(tokens)} tokens, which exceeds n_ctx={n_ctx}")
        key = Key.of(self._scope, tokens.tolist())
        sequence, _ = self._prefixes.find(key)
        try:
            if len(rest := tokens[len(sequence) :]):
                self._with_room(lambda: self._runner.run([Work(sequence, rest, 0, adapters=self._adapters)]))
                self._prefixes.add(key, sequence)
            return states.save(History(sequence, tokens.tolist()), self._runner, self._identity, path)
        finally:
            sequence.clear()

    def restore(self, saved: states.Saved) -> list[int]:
        history = self._with_room(lambda: states.restore(saved, self._runner, self._identity, self._vocabulary_size))
        try:
            if min(tokens := history.entries, default=0) < 0:
                raise StateFileError("the state was shifted, changed by on_eval or fed embeddings, so it is no prefix")
            self._prefixes.add(key := Key.of(self._scope, tokens), history.sequence)
        finally:
            history.clear()
        kept, length = self._prefixes.find(key)
        kept.clear()
        if length < len(tokens):
            raise ContextFullError(f"prefix_cache_bytes leaves no room for the state's {len(tokens)} tokens")
        return tokens

    def _with_room(self, action: Callable[[], _Result]) -> _Result:
        """Older prefixes give way."""
        while True:
            try:
                return action()
            except (ContextFullError, OutOfMemoryError):
                if not self._prefixes.free_some():
                    raise
