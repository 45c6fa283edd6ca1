"""What a graph is given for each token."""

import functools

from pyllm._graph import CPU, TOKENS, Graph, Tensor


class Batch:
    """A new graph and its inputs, each of which is added when it is first asked for. It starts on `device`."""

    def __init__(self, device: int = CPU) -> None:
        self.graph = Graph()
        self.graph.continue_on(device)
        self.inputs: dict[str, Tensor] = {}
        self.tokens = self.input("tokens", integer=True)

    def input(self, name: str, *shape: int, integer: bool = False) -> Tensor:
        """[tokens, *shape], which the engine supplies by name. It is zeros for work that brings none."""
        if name not in self.inputs:
            self.inputs[name] = self.graph.input([TOKENS, *shape], integer=integer)
        return self.inputs[name]

    @functools.cached_property
    def positions(self) -> Tensor:
        """Integers [tokens]: where each is in its sequence."""
        return self.graph.positions()
