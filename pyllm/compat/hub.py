"""Finds the files of a hub repository by shell patterns, for `Llama.from_pretrained`."""

import fnmatch
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyllm.compat.errors import BadModelError
from pyllm.errors import ArgumentError
from pyllm.formats.gguf import part_names
from pyllm.formats.hub import gguf_models


def download(repo_id: str, pattern: str | None, others: Sequence[str], **folders: Any) -> str:
    """The path of the one model that matches, with its parts beside it. Without the hub, earlier downloads serve."""
    import huggingface_hub

    if isinstance(others, str) or not all(isinstance(each, str) for each in (repo_id, pattern or "", *others)):
        raise ArgumentError("repo_id and filename must be strings, and additional_files a list of them")
    folder: str | None = None
    try:
        names, where = huggingface_hub.list_repo_files(repo_id), repr(repo_id)
    except Exception as error:  # The client lets out the exceptions of whichever HTTP library it uses.
        folder, where = _downloaded(repo_id, error, folders), f"what is downloaded of {repo_id!r} ({_reason(error)})"
        names = [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]

    matches = fnmatch.filter(names, pattern or "*")
    parts = part_names(_only(gguf_models(matches), pattern, gguf_models(names), where))
    wanted = [*parts, *(_only(fnmatch.filter(names, other), other, names, where) for other in others)]
    if absent := sorted({*wanted} - {*names}):
        raise BadModelError(f"{absent[0]!r}, a part of the model, is missing from {where}")
    try:
        patterns = [glob.escape(name) for name in wanted]
        folder = folder or huggingface_hub.snapshot_download(repo_id, allow_patterns=patterns, **folders)
    except Exception as error:
        raise BadModelError(f"cannot download {repo_id!r}: {_reason(error)}") from error
    return os.fspath(Path(folder, wanted[0]))


def _downloaded(repo_id: str, failure: Exception, folders: dict[str, Any]) -> str:
    import huggingface_hub

    try:
        return str(huggingface_hub.snapshot_download(repo_id, local_files_only=True, ignore_patterns="*", **folders))
    except Exception:
        raise BadModelError(f"cannot list the files of {repo_id!r}: {_reason(failure)}") from failure


def _only(matches: list[str], pattern: str | None, choices: list[str], where: str) -> str:
    if len(matches) == 1:
        return matches[0]
    problem, listed = ("several files match", matches) if matches else ("no file matches", choices)
    raise BadModelError(f"{problem} {pattern or '*.gguf'!r} in {where}; there are {sorted(listed)}")


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]!r}"
