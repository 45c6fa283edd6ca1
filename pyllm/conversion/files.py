"""`pyllm.quantize` and `pyllm.convert`."""

from collections.abc import Mapping
from typing import Any, Unpack

from pyllm.conversion.common import files_of
from pyllm.conversion.plan import Options
from pyllm.conversion.writing import Contents, Job, Written
from pyllm.engine.network import Network
from pyllm.engine.opening import open_checkpoint
from pyllm.engine.quantization import quantizable
from pyllm.errors import ArgumentError
from pyllm.formats import Checkpoint
from pyllm.formats.files import StrPath


def quantize(
    source: StrPath,
    output: StrPath,
    mix: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Written:
    """Write a model as a quantized GGUF file.

    Args:
        source: A GGUF file, or a Hugging Face folder or hub name, which is converted on the way.
        mix: A name such as "Q4_K_M". Either this, `size` or `tensor_types` is needed.
        overrides: Metadata values to replace or add, by GGUF key.
        options: `size`, `imatrix`, `tensor_types`, `allow_requantize`, `allow_no_imatrix`, `split_size`, `threads`,
            `dry_run` and `progress`.
    """
    job = Job(output, "mix", mix, options)
    if not (job.recipe.mix or job.recipe.size or job.recipe.overrides):
        raise ArgumentError('name a mix such as "Q4_K_M", or a size')
    return job.run(_contents(open_checkpoint(source, overrides=overrides)))


def _contents(checkpoint: Checkpoint) -> Contents:
    weights = Network(checkpoint).weights
    matrices = quantizable(checkpoint.tensors, weights)
    multiplied = [
        each.name for each in matrices if each.name in weights.claims and weights.claims[each.name].is_multiplied
    ]
    return Contents(checkpoint.typed_values(), checkpoint.tensors, matrices, multiplied, files_of(checkpoint))
