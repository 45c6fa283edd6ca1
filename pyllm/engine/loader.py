"""Brings the weights that an architecture asked for into memory, one tensor at a time."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np

from pyllm._graph import Backend, memory_bytes
from pyllm.errors import CancelledError, ModelFileError
from pyllm.nn.weights import Claim

Progress: TypeAlias = Callable[[int, int], bool | None]

# A packed copy cannot be paged out and read back as a mapped file can, so it must leave room for everything else.
_LARGEST_PACKED_SHARE = 0.75


def load_weights(
    claims: Collection[Claim], backend: Backend, *, repack: bool | None, check: bool, progress: Progress | None
) -> None:
    """Checks, converts and packs each claimed tensor, and lets go of the file's pages behind it."""
    total, done = sum(claim.stored.nbytes for claim in claims), 0
    if repack is None:
        repack = sum(claim.nbytes for claim in claims) <= _LARGEST_PACKED_SHARE * memory_bytes()
    _report(progress, done, total)
    for claim in claims:
        _load(claim, backend, repack, check)
        done += claim.stored.nbytes
        _report(progress, done, total)


def _load(claim: Claim, backend: Backend, repack: bool, check: bool) -> None:
    stored, columns = claim.stored, claim.stored.shape[-1]
    data = stored.read()
    if check and (row := backend.find_non_finite_row(data, stored.type.code, columns)) is not None:
        raise ModelFileError(f"tensor {stored.name!r} holds a NaN or an infinity, in row {row}")
    if claim.type != stored.type:
        data = backend.convert(data, stored.type.code, claim.type.code, columns)

    if claim.is_multiplied and repack:
        claim.weight.pack(backend, data)
    elif claim.is_floats:
        claim.weight.borrow(np.array(data))  # A copy is aligned, and does not map the pages around it again.
    else:
        claim.weight.borrow(data)
    stored.release()


def _report(progress: Progress | None, done: int, total: int) -> None:
    if progress is not None and (answer := progress(done, total)) is not None and not answer:
        raise CancelledError("the progress callback cancelled the load")
