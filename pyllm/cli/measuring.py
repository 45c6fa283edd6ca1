"""`pyllm imatrix` and `pyllm perplexity`."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import pyllm
from pyllm.cli.options import AsJson, Loading, Source
from pyllm.cli.terminal import write_facts, write_json
from pyllm.conversion.chunks import read

_CHUNK = 512


@dataclass(frozen=True)
class Corpus:
    """The text to measure on. Its chunks are as long as the context."""

    file: Annotated[
        Path, Option("--file", "-f", help="A text file. It is cut into chunks of -c tokens, by default 512.")
    ]
    chunks: Annotated[int, Option(min=-1, help="The most chunks to use. 0 or -1: all.")] = -1

    def sizes(self, loading: Loading) -> tuple[int, int | None]:
        read(self.file)  # A bad file is reported before a model is loaded.
        return loading.memory.context_size or _CHUNK, max(self.chunks, 0) or None


def imatrix(
    *,
    source: Source,
    corpus: Corpus,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("imatrix.gguf"),
    as_json: AsJson = False,
    loading: Loading,
) -> None:
    """Collect an importance matrix, for quantize."""
    n_ctx, chunks = corpus.sizes(loading)
    with loading.load(source) as model:
        result = pyllm.imatrix(model, corpus.file, output, n_ctx=n_ctx, chunks=chunks)
    facts = {"wrote": str(output), "matrices": len(result.entries), "tokens": result.chunk_count * result.chunk_size}
    if as_json:
        write_json(facts | {"unreached": result.unreached})
    else:
        write_facts(facts)


def perplexity(
    *,
    source: Source,
    corpus: Corpus,
    base: Annotated[str | None, Option(metavar="MODEL", help="Also measure the divergence from this model.")] = None,
    as_json: AsJson = False,
    loading: Loading,
) -> None:
    """Measure how well a model predicts a text."""
    n_ctx, chunks = corpus.sizes(loading)
    # The base is what is compared with, so it gets nothing that rounds.
    memory = dataclasses.replace(loading.memory, cache_type=None, key_type=None, value_type=None)
    unrounded = dataclasses.replace(loading, memory=memory, quantize=None, no_exact=False)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(loading.load(source))
        other = None if base is None else stack.enter_context(unrounded.load(Source(base)))
        result = pyllm.perplexity(model, corpus.file, base=other, n_ctx=n_ctx, chunks=chunks)
    if as_json:
        write_json(dataclasses.asdict(result))
        return
    facts = {
        "scored": f"{result.tokens} tokens, in {result.chunks} chunks of {n_ctx}",
        "perplexity": f"{result.perplexity:.4f} ± {result.perplexity_error:.4f}",
    }
    if base is not None:
        facts |= {
            "base's perplexity": f"{result.base_perplexity:.4f}",
            "KL divergence": f"{result.divergence:.6f} ± {result.divergence_error:.6f}",
            "same top token": f"{result.agreement:.2%} ± {result.agreement_error:.2%}",
        }
    write_facts(facts)
