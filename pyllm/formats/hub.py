"""Choosing and downloading the files of a repository on the Hugging Face hub."""

import glob
import logging
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.gguf import SPLIT_SUFFIX, leading_architecture, part_names
from pyllm.formats.peft import PICKLED_ADAPTER
from pyllm.formats.safetensors import INDEX_NAME, has_weights, weight_names

# Only types that have kernels: any other would be downloaded and then refused.
DEFAULT_TAGS = ["Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "BF16", "F16", "F32"]

_DESCRIPTION = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(tekken|tokenizer\.tok)\.json"
    r"|(merges|vocab|rwkv_vocab\w*)\.txt|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model"
    r"|(additional_chat_templates/[^/]+|chat_template)\.jinja"
    r"|(adapter_config|modules|sentence_[\w-]+_config|config_sentence_transformers|\d+_\w+/config)\.json"
)
_MODULE_WEIGHTS = re.compile(r"\d+_\w+/model\.safetensors")
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_TAG = re.compile(r"(?<![a-z0-9])([it]?q\d\w*|b?fp?(16|32)|(mx|nv)fp4\w*)(?=[-.])", re.IGNORECASE)


def download(
    name: str,
    tag: str | None,
    *,
    weights: bool,
    adapter: bool | None = False,
    check: Callable[[Path], object] | None = None,
    check_architecture: Callable[[str], object] | None = None,
) -> Path:
    """The cached folder or GGUF file of the repository `name`, after fetching what it lacks."""
    repository = _Repository(name)
    files = repository.files
    models = gguf_models(files)
    has_model = bool(models) or has_safetensors_model(files)
    try:
        if weights and not tag and _ADAPTER_FILES[0] in files and (adapter or not has_model):
            if check and adapter is False:
                raise ModelFileError(f"{name!r} is a LoRA adapter; load its base model, and give it to load_lora()")
            if _ADAPTER_FILES[1] not in files and "adapter_model.bin" in files:
                raise UnsupportedError(f"{name!r} {PICKLED_ADAPTER}")
            return repository.fetch(_ADAPTER_FILES)
        if tag or (models and not has_safetensors_model(files)):
            parts = part_names(_choose(name, models, tag))
            if check_architecture and (architecture := leading_architecture(repository.peek(parts[0]))):
                check_architecture(architecture)
            return repository.fetch(parts if weights else parts[:1]) / parts[0]
        wanted = [file for file in files if is_description(file)]
        if weights:
            wanted += weight_names(files, lambda: repository.fetch([INDEX_NAME]) / INDEX_NAME, repr(name))
            wanted += filter(_MODULE_WEIGHTS.fullmatch, files)
        if not wanted or (weights and "config.json" not in wanted):
            raise ModelFileError(f"{name!r} holds no model: it has neither a config.json nor a .gguf file")
        if check:
            check(repository.fetch(["config.json"]))
        return repository.fetch(wanted)
    except ModelFileError as error:
        if repository.failure:
            raise ModelFileError(f"{repository.failure}; in the cache, {error}") from None
        raise


def is_description(name: str) -> bool:
    """Whether this file of a Hugging Face folder describes the model or its tokenizer."""
    return _DESCRIPTION.fullmatch(name) is not None


def has_safetensors_model(names: Collection[str]) -> bool:
    """Whether these files make a Hugging Face folder. Many GGUF repositories have a config.json too."""
    return "config.json" in names and has_weights(names)


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first part of each GGUF model among these files, leaving out projectors and importance matrices."""
    companion = re.compile(r"mmproj|(^|/)(\.|imatrix[^/]*$)|\.imatrix\.gguf$", re.IGNORECASE)
    models = (name for name in names if name.lower().endswith(".gguf") and not companion.search(name))
    return sorted({part_names(name, 1)[0] for name in models})


def _choose(name: str, models: list[str], tag: str | None) -> str:
    if not models:
        raise ModelFileError(f"{name!r} has no GGUF files; leave out {f':{tag}'!r}, and quantize it as it loads")
    if not tag and len(models) == 1:
        return models[0]
    for wanted in [tag] if tag else DEFAULT_TAGS:
        # Q4_K must not match Q4_K_M, nor F16 BF16.
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        matches = [model for model in models if model == wanted] or list(filter(pattern.search, models))
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(map(repr, matches))
            raise ModelFileError(f"{name!r} has several files for {wanted!r}; put one of {choices} after the colon")
    tags = {match[0] if (match := _TAG.search(model)) else SPLIT_SUFFIX.sub("", model) for model in models}
    problem = f"has no {tag!r}" if tag else "needs a tag after a colon"
    raise ModelFileError(f"{name!r} {problem}; it has {', '.join(map(repr, sorted(tags)))}")


class _Repository:
    """The files of a repository: those on the hub or, if the hub cannot say, those in the cache."""

    def __init__(self, name: str) -> None:
        import huggingface_hub.constants

        self.name = name
        self.failure: str | None = None
        self._cache = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        # The client passes on the hub's advice about tokens, which is noise when nothing needs downloading.
        logger = logging.getLogger("huggingface_hub")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            listing = huggingface_hub.model_info(name, timeout=10)
            self._commit = listing.sha
            self.files = list(filter(_is_plain, (sibling.rfilename for sibling in listing.siblings or [])))
        except Exception as error:  # The client lets out the exceptions of whichever HTTP library it uses.
            self.failure = _explain(name, error)
            self._commit = self._cached_commit()
            cached = filter(Path.is_file, self._snapshot.rglob("*")) if self._commit else []
            self.files = [path.relative_to(self._snapshot).as_posix() for path in cached]
            if not self.files:
                raise ModelFileError(f"{name!r} was not found on this machine, and {self.failure}") from error
        finally:
            logger.setLevel(level)

    def fetch(self, files: list[str]) -> Path:
        """The folder in the cache, once it has `files`."""
        import huggingface_hub

        listed = set(self.files)
        if absent := [file for file in files if file not in listed]:
            raise ModelFileError(f"{self.name!r} lacks the file {absent[0]!r}")
        # The client would draw its bars even with nothing to fetch.
        if all(map(self._is_cached, files)):
            return self._snapshot
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=list(map(glob.escape, files))))
        except Exception as error:
            raise ModelFileError(f"cannot download {self.name!r}: {_explain(self.name, error)}") from error

    def peek(self, file: str, size: int = 256) -> bytes:
        """The first bytes of a file that is yet to be downloaded, or nothing."""
        import huggingface_hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        if self.failure or self._is_cached(file):
            return b""
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        try:
            # Streamed, because a mirror may ignore the range.
            with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=10) as response:
                return next(response.iter_bytes(size), b"") if response.is_success else b""
        except Exception:  # The download will meet the same trouble, and explain it.
            return b""

    def _is_cached(self, file: str) -> bool:
        return self._commit == self._cached_commit() and (self._snapshot / file).exists()

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / str(self._commit)

    def _cached_commit(self) -> str | None:
        try:
            return (self._cache / "refs" / "main").read_text().strip()
        except OSError:
            return None


def _is_plain(name: str) -> bool:
    """Whether a name stays within its folder, and is safe for the client's progress bars to show."""
    return name.isprintable() and "\\" not in name and not {"", ".", ".."}.intersection(name.split("/"))


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _explain(name, cause)
        case errors.GatedRepoError():
            return f"the repository is gated: accept its terms at https://huggingface.co/{name} and run `hf auth login`"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "the hub has no such repository (for a private one, run `hf auth login`)"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE forbids asking the hub"
        case errors.HfHubHTTPError():
            return f"the hub answered with HTTP status {error.response.status_code}"
        case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError):
            return f"the cache cannot be written: {reason}"
    return f"the hub cannot be reached ({type(error).__name__}: {str(error)[:200]!r})"
