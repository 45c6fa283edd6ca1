"""`pyllm.load`: from a source to a model that is ready to run."""

import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

from pyllm import arguments
from pyllm._graph import Backend
from pyllm.engine.cleanup import clear_frames
from pyllm.engine.devices import DeviceRequest, TensorDevices
from pyllm.engine.fitting import fit
from pyllm.engine.gpus import find_gpus
from pyllm.engine.model import Model
from pyllm.engine.network import Entry, Network
from pyllm.engine.opening import open_checkpoint
from pyllm.engine.options import Batching, ContextSettings, DetailedOptions, default_backend, given
from pyllm.engine.weight_loader import Progress, load_weights
from pyllm.errors import ArgumentError, ModelWarning
from pyllm.formats.files import some_of
from pyllm.formats.mixes import named_mix
from pyllm.text import Tokenizer, load_tokenizer
from pyllm.text.vocabulary import IMAGE_PLACEHOLDER


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    n_ctx: int | None = None,
    exact: bool = True,
    *,
    n_gpu_layers: int | None = None,
    tensor_split: Sequence[float] | None = None,
    tensor_devices: TensorDevices | None = None,
    instruction_set: str | None = None,
    mmap: bool = True,
    repack: bool | None = None,
    check_tensors: bool = False,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    parallel: int | None = None,
    prefix_cache_bytes: int | None = None,
    **options: Unpack[DetailedOptions],
) -> Model:
    """Load a .gguf file, a Hugging Face folder, "org/repo" or "org/repo:Q4_K_M".

    Args:
        quantize: A mix such as "q8_0" or "q4_k_m", to quantize a model's matrices as they load.
        device: "auto" puts as much on GPUs as fits, and "cuda" or "cuda:N" all of it. Or "cpu".
        threads: By default, one for each core that the process may use.
        n_ctx: The most tokens in one sequence. By default, the length that the model was trained on.
        exact: False permits faster paths that round differently. DeepSeek has one, for long prompts.
        n_gpu_layers: How many of the last layers go to GPUs. The output counts as one, and -1 means all.
        tensor_split: Each GPU's proportion of those layers. By default, that of its free memory.
        tensor_devices: Devices by shell-style patterns of tensor names, such as `{"*_exps.*": "cpu"}`.
        instruction_set: The CPU kernels, such as "avx2", or "reference". By default, the best.
        mmap: False reads the weights into memory, so that the file is not needed afterwards.
        repack: False multiplies with weights where they lie in the file: slower, with the same results, and the system
            can page them out. By default that happens only if they would take most of the memory.
        check_tensors: Refuse weights that hold a NaN or an infinity.
        overrides: Metadata values to replace or add, by GGUF key.
        progress: Called with the bytes done and the total as weights load. It can return False to cancel.
        parallel: The most requests of `generate` and `chat` that share a step. By default 32.
        prefix_cache_bytes: The most that finished requests may leave in the cache for later ones. 0 keeps nothing.
        options: The other options of `Model.context`, as defaults and for `generate` and `chat`.
    """
    request = DeviceRequest.parse(device, n_gpu_layers, tensor_split, tensor_devices)
    arguments.function("progress", progress)
    for name, value in {"exact": exact, "mmap": mmap, "check_tensors": check_tensors}.items():
        arguments.flag(name, value)
    if repack is not None:
        arguments.flag("repack", repack)
    if quantize is not None:
        named_mix("quantize", quantize)
    batching = Batching.parse(parallel, prefix_cache_bytes)
    defaults = given({"threads": threads, "n_ctx": n_ctx, **options})
    # These fail before any download.
    backend = default_backend(ContextSettings.parse(defaults, trained_length=1).threads, instruction_set)
    gpus = find_gpus(request)

    checkpoint = open_checkpoint(source, mmap=mmap, overrides=overrides)
    network = Network(checkpoint, quantize, exact=exact)
    settings = ContextSettings.parse(defaults, network.config.context_length)
    network.trace(settings, Entry(logits=network.has_logits))
    settings.warn_beyond(network.config.context_length)
    _warn_about("the architecture does not use", sorted(network.weights.unused))
    _warn_about("rows that are not whole blocks keep quantize from", network.quantization.skipped)
    _warn_about("rows that are not whole blocks of 256 make quantize use IQ4_NL for", network.quantization.enlarged)
    fitted = fit(network, defaults, request, gpus)
    for message in (*gpus.warnings, *fitted.warnings):
        warnings.warn(message, ModelWarning, stacklevel=2)
    if fitted.cache_bytes:
        defaults["cache_bytes"] = fitted.cache_bytes

    try:
        loading = {"repack": repack, "check": check_tensors, "progress": progress}
        return _filled(network, backend, defaults, batching, fitted.reason, **loading)
    except BaseException as error:
        if network.layout.gpus:
            del network, backend
            clear_frames(error)
            gc.collect()  # Layers may refer to each other.
        raise


def _filled(
    network: Network, backend: Backend, defaults: Mapping[str, Any], batching: Batching, reason: str, **loading: Any
) -> Model:
    checkpoint = network.checkpoint
    # Packing runs without the GIL, so the tokenizer is built meanwhile.
    with ThreadPoolExecutor(1) as background:
        build: Callable[[], Tokenizer | None]
        build = functools.partial(load_tokenizer, checkpoint.path, checkpoint.metadata)
        with contextlib.suppress(RuntimeError):  # The process is ending, or has no threads left.
            build = background.submit(build).result
        load_weights(network.weights.claims.values(), backend, **loading)
        tokenizer = build()
    if tokenizer and tokenizer.vocab_size > network.config.vocabulary_size + _ends_in_placeholder(tokenizer):
        message = (
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model only {network.config.vocabulary_size}"
        )
        warnings.warn(message, ModelWarning, stacklevel=3)

    model = Model(network, tokenizer, backend, defaults, batching, reason)
    if unused := checkpoint.metadata.unused_overrides():
        raise ArgumentError(f"overriding {', '.join(map(repr, unused))} would have no effect on this model")
    return model


def _ends_in_placeholder(tokenizer: Tokenizer) -> bool:
    return tokenizer.piece(tokenizer.vocab_size - 1) == IMAGE_PLACEHOLDER


def _warn_about(problem: str, names: Sequence[str]) -> None:
    if names:
        warnings.warn(f"{problem} these tensors: {some_of(names, 3)}", ModelWarning, stacklevel=3)
