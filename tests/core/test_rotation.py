"""How far the core looks for the rotation of a graph's keys, which a shift has to undo."""

import numpy as np
import pytest

from pyllm import _graph as ops
from pyllm.errors import UnsupportedError


def graph_with(joins=0, divisions=0):
    graph = ops.Graph()
    x, frequencies = graph.input((ops.TOKENS, 1, 2)), graph.constant(np.ones(1))
    for _ in range(divisions):
        frequencies = frequencies / frequencies
    keys = ops.rope(x, ops.rope_table(frequencies), interleaved=False)
    for _ in range(joins):
        keys = ops.concat(keys, x, -1)
    ops.remember(keys, x)
    return graph


@pytest.mark.parametrize("nested", ["joins", "divisions"])
def test_a_rotation_that_is_nested_too_deeply_is_refused(nested):
    graph_with(**{nested: 8}).check_shift()
    for depth in (9, 300_000):  # The second could overflow the stack.
        with pytest.raises(UnsupportedError, match="cannot shift"):
            graph_with(**{nested: depth}).check_shift()
