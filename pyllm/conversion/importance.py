"""`pyllm.imatrix`: adds up what goes into each matrix, through the eval callback."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import OUTPUTS, TOKENS, Graph, Tensor
from pyllm.conversion.chunks import Text, cut, name_of, read, using
from pyllm.conversion.paths import check_output, files_of
from pyllm.conversion.progress import Progress, advancing
from pyllm.engine.context import Context
from pyllm.engine.model import Model
from pyllm.engine.observer import Activation, Observer, Watch
from pyllm.engine.quantization import quantizable
from pyllm.errors import ModelFileError, ModelWarning
from pyllm.formats import StoredTensor
from pyllm.formats.files import StrPath
from pyllm.formats.imatrix import Imatrix, Inputs
from pyllm.nn import EncoderDecoder

_ROWS_AT_ONCE = 512  # of logits, which take up to a megabyte each
_OPERAND = "operand"


def imatrix(
    model: Model | StrPath,
    text: Text,
    output: StrPath | None = None,
    *,
    n_ctx: int = 512,
    chunks: int | None = None,
    progress: Progress = None,
) -> Imatrix:
    """Collect an importance matrix for `quantize`. A `ModelWarning` tells of experts that the text never reached.

    Args:
        model: A loaded model, or what `load` takes.
        text: The text itself, the `Path` of a file, or token ids.
        output: A GGUF file to write it to.
        n_ctx: The tokens in a chunk. Each starts from an empty context.
        chunks: The most chunks to use. By default, all.
        progress: False for no bar, or a function of the chunks done and the total, which can return False to cancel.
    """
    content = read(text)
    with using(model) as loaded:
        network, ids = loaded._open_network(), cut(loaded, content, n_ctx, chunks)
        if output is not None:
            texts = [Path(text).expanduser()] if isinstance(text, os.PathLike) else []
            check_output(arguments.file_path("output", output), [*files_of(network.checkpoint), *texts])
        collector = _Collector(quantizable(network.checkpoint.tensors, network.weights))
        with (
            loaded.context(n_ctx=n_ctx, on_eval=collector) as context,
            advancing(progress, "Reading", len(ids)) as advance,
        ):
            for chunk in ids:
                _run(loaded, context, chunk)
                advance(1)

    result = Imatrix(collector.entries(), name_of(text), len(ids), n_ctx)
    if output is not None:
        result.save(output)
    if unreached := {name.rpartition(".ffn")[0] or name: experts for name, experts in result.unreached.items()}:
        listed = "; ".join(f"{', '.join(map(str, experts))} of {name}" for name, experts in list(unreached.items())[:8])
        message = (
            f"the text never reached {sum(map(len, unreached.values()))} experts, which will be quantized without "
            f"importance: {listed}{' and more' if len(unreached) > 8 else ''}. A longer or more varied text would help"
        )
        warnings.warn(message, ModelWarning, stacklevel=2)
    return result


def _run(model: Model, context: Context, chunk: NDArray[np.int32]) -> None:
    """Every row is asked for, or the last block would skip most of them."""
    architecture = model._open_network().architecture
    context.remove(0)
    if isinstance(architecture, EncoderDecoder):
        context.encode(chunk)
        chunk = np.insert(chunk[:-1], 0, architecture.start_token)
    step = _ROWS_AT_ONCE if model._generates and not architecture.unmasks else len(chunk)
    for start in range(0, len(chunk), step):
        context._append({0: chunk[start : start + step]}, "all")


class _Collector(Observer):
    """Finds the products with some matrices in each graph, and watches their operands."""

    def __init__(self, matrices: Iterable[StoredTensor]) -> None:
        super().__init__(self._add, f"{_OPERAND}.*")
        self._shapes = {matrix.name: (int(np.prod(matrix.shape[:-2])), matrix.shape[-1]) for matrix in matrices}
        self._squares: dict[str, NDArray[np.float64]] = {}
        self._counts: dict[str, NDArray[np.float64]] = {}
        self._readers: dict[str, dict[tuple[str, ...], None]] = defaultdict(dict)
        """For each watched tensor, the products that read it: each a matrix, its input, and any choices."""
        self._waiting: dict[tuple[str, ...], dict[str, NDArray[Any]]] = defaultdict(dict)

    def check(self, graphs: Iterable[Graph]) -> None:
        """Its names exist only once it watches."""

    def watch(self, graph: Graph) -> Watch:
        products = [each for each in graph.names.values() if each._op in ("matmul", "expert_matmul")]
        for matrix, *operands in (product._operands for product in products):
            if matrix._name in self._shapes and operands[0].shape[0] in (TOKENS, OUTPUTS):
                names = [_watched(each, f"{matrix._name}.{index}") for index, each in enumerate(operands)]
                for name in names:
                    self._readers[name][matrix._name, *names] = None
        return super().watch(graph)

    def entries(self) -> dict[str, Inputs]:
        with np.errstate(over="ignore"):
            entries = {
                name: Inputs(each.astype(np.float32), self._counts[name].astype(np.float32))
                for name, each in self._squares.items()
            }
        for name, inputs in entries.items():
            if not np.isfinite(inputs.squares).all():
                raise ModelFileError(f"the input of {name!r} is not finite; `pyllm trace --check-nan` finds the cause")
        return entries

    def _add(self, activation: Activation) -> None:
        for product in self._readers[activation.name]:
            matrix, *names = product
            self._waiting[product][activation.name] = activation.values
            if len(self._waiting[product]) == len(names):
                operands = self._waiting.pop(product)
                with np.errstate(all="ignore"):
                    self._add_product(matrix, *(operands[name] for name in names))

    def _add_product(self, matrix: str, x: NDArray[np.float32], choices: NDArray[np.int32] | None = None) -> None:
        count, columns = self._shapes[matrix]
        if matrix not in self._squares:
            self._squares[matrix], self._counts[matrix] = np.zeros((count, columns)), np.zeros(count)
        if choices is None:
            x = x.reshape(-1, count, columns)
            self._squares[matrix] += np.einsum("rmc,rmc->mc", x, x)
            self._counts[matrix] += len(x)
            return
        x = np.broadcast_to(x.reshape(len(x), -1, columns), (*choices.shape, columns)) if len(x) else x
        for expert in np.unique(choices):
            own = x[choices == expert]
            self._squares[matrix][expert] += np.einsum("rc,rc->c", own, own)
            self._counts[matrix][expert] += len(own)


def _watched(tensor: Tensor, label: str) -> str:
    """A name for a tensor that the collector's pattern matches. An operand may be a view, which has none."""
    if (tensor._name or "").startswith(f"{_OPERAND}."):
        return str(tensor._name)
    tensor.named(name := f"{_OPERAND}.{label}")
    return name
