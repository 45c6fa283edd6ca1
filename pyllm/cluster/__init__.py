"""Batch jobs and replicas of the server, on Ray. docs/cluster.md describes them."""

from pyllm.cluster import extra as _extra  # noqa: F401  # It goes first, to say what is missing.
from pyllm.cluster.datasets import embed, generate
from pyllm.cluster.jobs import Summary, embed_file, generate_file
from pyllm.cluster.local import start
from pyllm.cluster.serving import application
from pyllm.cluster.workers import WorkerError, Workers

__all__ = [
    "Summary",
    "WorkerError",
    "Workers",
    "application",
    "embed",
    "embed_file",
    "generate",
    "generate_file",
    "start",
]
