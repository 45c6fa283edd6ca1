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
from pyllm.formats.adapter import ROWS_AT_ONCE, BaseModel, are_close, read_adapter
from pyllm.nn import Config
from pyllm.nn.adapters import Factors


def load_factors(path: Path, network: Network, settings: ContextSettings, backend_name: str) -> Factors:
    backend = Backend(backend_name, threads=1)  # What it packs is freed with it, so it is the adapter's alone.
    holds = functools.partial(_holds, network, backend)
    sites = network.adaptable(settings).sites
    shapes = {site: matrix.shape for site, matrix in sites.items()}
    base = BaseModel(
        network.architecture.table, complete_keys(network.config), shapes, holds, network.checkpoint.format == "gguf"
    )
    return Factors(path.name, read_adapter(path, base), sites, backend)


def complete_keys(config: Config) -> Metadata:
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
    plan = Plan(graph, backend, [gather(weight, graph.input([TOKENS], integer=True))], ROWS_AT_ONCE)
    sequence, theirs = Sequence(Cache(graph, F32.code, 1 << 20)), matrix.to_float32()
    for start in range(0, len(theirs), ROWS_AT_ONCE):
        rows = theirs[start : start + ROWS_AT_ONCE]
        (ours,) = plan.run([sequence], [len(rows)], [np.arange(start, start + len(rows), dtype=np.int32)])
        if not are_close(ours, rows):
            return False
    return True
