"""From what a user calls a model to a path on this machine."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from pyllm.errors import ArgumentError, ModelFileError
from pyllm.formats import hub
from pyllm.formats.files import StrPath, quoted

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<repo>\w[\w.-]*)(:(?P<tag>.+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")


def resolve(
    source: StrPath,
    *,
    weights: bool = True,
    adapter: bool | None = False,
    check: Callable[[Path], object] | None = None,
    check_architecture: Callable[[str], object] | None = None,
) -> Path:
    """The GGUF file or Hugging Face folder that `source` stands for, downloaded if need be.

    `source` is a path, "org/repo" or "org/repo:Q4_K_M". With `weights=False`, only what a tokenizer needs is fetched.
    A repository's PEFT adapter is fetched if it has no model or, with `adapter=True`, in place of its model.
    `check` gets a hub folder as soon as it has its config.json, and can raise to spare the download of the weights.
    `check_architecture` can do the same for a GGUF file on the hub, and gets its `general.architecture`.
    With a `check`, a repository that has only an adapter is refused, unless `adapter` is None or true.
    """
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a model's source must be a path or a hub name such as 'org/repo', not {source!r}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if path.is_dir():
            return _model_in(path)
        if path.exists():
            config = "adapter_config.json" if path.name.startswith("adapter_") else "config.json"
            is_folder_member = path.suffix in (".safetensors", ".json") and path.with_name(config).exists()
            return path.parent if is_folder_member else path
        # A mistyped path must not turn into the download of a stranger's model.
        match = _HUB_NAME.fullmatch(name) if isinstance(source, str) else None
        if match and not match["tag"] and name.lower().endswith(_FILE_SUFFIXES):
            match = None
        is_shadowed = match and not match["tag"] and Path(match["owner"]).is_dir()
    except OSError as error:
        raise ModelFileError(f"cannot read {quoted(path)}: {error.strerror}") from None
    if match and not is_shadowed:
        repository = f"{match['owner']}/{match['repo']}"
        return hub.download(
            repository,
            match["tag"],
            weights=weights,
            adapter=adapter,
            check=check,
            check_architecture=check_architecture,
        )
    is_bare_or_url = "://" in name or ("/" not in name and not name.lower().endswith(_FILE_SUFFIXES))
    hint = "; a model on the hub is named 'org/repo' or 'org/repo:Q4_K_M'" if is_bare_or_url else ""
    if is_shadowed:
        hint = "; the hub was not asked, because a local folder has the name of the owner"
    raise ModelFileError(f"file not found: {quoted(name if is_bare_or_url else path)}{hint}")


def _model_in(folder: Path) -> Path:
    names = [entry.name for entry in folder.iterdir()]
    models = hub.gguf_models(names)
    if hub.has_safetensors_model(names) or (not models and any(map(hub.is_description, names))):
        return folder
    if not models:
        raise ModelFileError(f"{quoted(folder)} holds no model: it has neither a config.json nor a .gguf file")
    if len(models) > 1:
        raise ModelFileError(f"{quoted(folder)} holds several models; name one of {', '.join(map(repr, models))}")
    return folder / models[0]
