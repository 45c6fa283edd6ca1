"""Reads an adapter for one network."""

import contextlib
import functools
from pathlib import Path

import numpy as np

from pyllm._graph import TOKENS, Backend, Graph, Weight, gather
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.engine.network import Network
from pyllm.engine.options import ContextSettings
from pyllm.errors import ModelFileError
from pyllm.formats import F32, Metadata, StoredTensor
from pyllm.formats.adapter import BaseModel, read_adapter
from pyllm.nn import Config
from pyllm.nn.adapters import Factors

_ROWS_AT_ONCE = 1024
# Rounding to 4 bits moves a row by a tenth of its length. Another token's row is more than its length away.
_ROUNDING = 0.3


def load_factors(path: Path, network: Network, settings: ContextSettings, backend_name: str) -> Factors:
    backend = Backend(backend_name, threads=1)  # What it packs is freed with it, so it is the adapter's alone.
    holds = functools.partial(_holds, network, backend)
    sites = network.adaptable(settings).sites
    shapes = {site: matrix.shape for site, matrix in sites.items()}
    base = BaseModel(network.architecture.table, _complete_keys(network.config), shapes, holds)
    return Factors(path.name, read_adapter(path, base), sites, backend)


def _complete_keys(config: Config) -> Metadata:
    """A table's rules count on keys that GGUF files may leave out."""
    defaults = {}
    with contextlib.suppress(ModelFileError):  # Not every model has attention.
        defaults = {
            "attention.head_count_kv": config.kv_heads.first,
            "attention.key_length": config.key_size,
            "attention.value_length": config.value_size,
            "attention.value_length_mla": config.value_size,
            "rope.dimension_count": config.key_size,
        }
    return Metadata(defaults | dict(config.keys.items()))


def _holds(network: Network, backend: Backend, name: str, matrix: StoredTensor) -> bool:
    """Whether the embedding or the output matrix is this one, but for rounding."""
    claims = network.weights.claims
    weight = claims.get(f"{name}.weight", claims["token_embd.weight"]).weight
    return weight.shape == matrix.shape and _is_close(weight, matrix, backend)


def _is_close(weight: Weight, matrix: StoredTensor, backend: Backend) -> bool:
    graph = Graph()
    plan = Plan(graph, backend, [gather(weight, graph.input([TOKENS], integer=True))], _ROWS_AT_ONCE)
    sequence, theirs = Sequence(Cache(graph, F32.code, 1 << 20)), matrix.to_float32()
    for start in range(0, len(theirs), _ROWS_AT_ONCE):
        rows = theirs[start : start + _ROWS_AT_ONCE]
        (ours,) = plan.run([sequence], [len(rows)], [np.arange(start, start + len(rows), dtype=np.int32)])
        # The rows of unused tokens can be so small that they round to nothing.
        with np.errstate(all="ignore"):
            if not (np.linalg.norm(ours - rows, axis=1) <= _ROUNDING * np.linalg.norm(rows, axis=1) + 1e-3).all():
                return False
    return True
