"""Brings the weights that an architecture asked for into memory, one tensor at a time."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np

from pyllm._graph import CPU, Backend, memory_bytes
from pyllm.errors import CancelledError, OutOfMemoryError
from pyllm.formats.encoding import encode_tensor, require_finite
from pyllm.formats.state import fingerprint
from pyllm.nn.weights import Claim

Progress: TypeAlias = Callable[[int, int], bool | None]

# A packed copy cannot be paged out and read back as a mapped file can, so it must leave room for everything else.
_LARGEST_PACKED_SHARE = 0.75


def load_weights(
    claims: Collection[Claim], backend: Backend, *, repack: bool | None, check: bool, progress: Progress | None
) -> None:
    """Checks, converts and packs each claimed tensor, and lets go of the file's pages behind it."""
    total, done = sum(claim.stored.nbytes for claim in claims), 0
    memory = memory_bytes()
    if repack is None:
        leaves_room = sum(claim.nbytes for claim in claims if _is_on_host(claim)) <= _LARGEST_PACKED_SHARE * memory
        repack = leaves_room and _peak_bytes(claims, repack=True) <= memory
    _require_memory(claims, repack, memory)
    _report(progress, done, total)
    for claim in claims:
        _load(claim, backend, repack, check)
        done += claim.stored.nbytes
        _report(progress, done, total)


def _require_memory(claims: Collection[Claim], repack: bool, memory: int) -> None:
    """The system grants more memory than it has, and kills the process that goes on to use it."""
    if (needed := _peak_bytes(claims, repack)) <= memory:
        return
    advice = "a GGUF file can run where it lies, with mmap=True and without quantize"
    if repack and _peak_bytes(claims, repack=False) <= memory:
        advice = "with repack=False they can stay in the file"
    largest = max(claims, key=lambda claim: sum(_copies(claim, repack))).stored.name
    raise OutOfMemoryError(
        f"weights such as {largest!r} have to be copied, which takes {needed:,} bytes, "
        f"and the process may use {memory:,}; {advice}"
    )


def _peak_bytes(claims: Collection[Claim], repack: bool) -> int:
    """A tensor's last copy is kept unless a GPU takes it, and the others go before the next tensor is read."""
    held = peak = 0
    for claim in claims:
        if copies := _copies(claim, repack):
            peak, held = max(peak, held + sum(copies)), held + copies[-1] * _is_on_host(claim)
    return peak


def _copies(claim: Claim, repack: bool) -> list[int]:
    """The sizes of those that `_load` makes on the host, in order."""
    steps = [
        (not claim.stored.is_mapped, claim.stored.nbytes),
        (claim.type != claim.stored.type, claim.nbytes),
        ((claim.is_multiplied and repack and _is_on_host(claim)) or claim.is_floats, claim.nbytes),
    ]
    return [size for is_taken, size in steps if is_taken]


def _is_on_host(claim: Claim) -> bool:
    return claim.weight.device == CPU


def _load(claim: Claim, backend: Backend, repack: bool, check: bool) -> None:
    stored = claim.stored
    data = stored.read()
    claim.fingerprint = fingerprint(data)
    if check:
        require_finite(backend, stored, data)
    if claim.type != stored.type:
        data = encode_tensor(backend, stored, data, claim.type)

    if (claim.is_multiplied and repack) or not _is_on_host(claim):
        claim.weight.pack(backend, data)
    elif claim.is_floats:
        claim.weight.borrow(np.array(data))  # A copy is aligned, and does not map the pages around it again.
    else:
        claim.weight.borrow(data)
    stored.release()


def _report(progress: Progress | None, done: int, total: int) -> None:
    if progress is not None and (answer := progress(done, total)) is not None and not answer:
        raise CancelledError("the progress callback cancelled the load")
