"""How a server is set up."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pyllm import Adapter, arguments
from pyllm.errors import ArgumentError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The names that a server answers to, who may call it, and how much they may ask."""

    alias: str | None = None
    """The model's name. By default, that of its file, its folder or its place on the hub."""
    adapters: Mapping[str, str | os.PathLike[str] | Adapter] = field(default_factory=dict)
    """More model names, each for the model with that LoRA adapter."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Options of `Model.chat`, for the requests that do not give their own."""
    api_keys: Sequence[str] = field(default=(), repr=False)
    """If there are any, a request needs one of them."""
    allowed_hosts: Sequence[str] = ()
    """Names for the Host header, besides localhost and addresses. "*" allows all."""
    allowed_origins: Sequence[str] = ()
    """The sites whose pages may call the server, such as "https://example.org". "*" allows all."""
    max_body_bytes: int = 8 << 20
    """A larger request gets 413."""
    max_schema_bytes: int = 512 << 10
    """A request whose schema, grammar and tools are larger together gets 400."""
    max_requests: int = 256
    """With this many running or waiting, another gets 429."""

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_schema_bytes", "max_requests"):
            arguments.integer(name, getattr(self, name), 1, 2**63)
        for name in ("api_keys", "allowed_hosts", "allowed_origins"):
            values = getattr(self, name)
            if not isinstance(values, list | tuple) or not all(isinstance(each, str) and each for each in values):
                raise ArgumentError(f"{name} must be a list of strings, none of them empty")
        for name in ("adapters", "defaults"):
            if not isinstance(getattr(self, name), Mapping):
                raise ArgumentError(f"{name} must be a dict, not {type(getattr(self, name)).__name__}")
        for model_name in [*self.adapters, *([] if self.alias is None else [self.alias])]:
            if not isinstance(model_name, str) or not model_name or not model_name.isprintable():
                raise ArgumentError(f"a model's name must be printable text, not {model_name!r}")
        if not all(key.isascii() and key.isprintable() and " " not in key for key in self.api_keys):
            raise ArgumentError("an API key must be printable ASCII without spaces, or no client could send it")
        for origin in self.allowed_origins:
            if origin != "*" and not _is_origin(origin):
                raise ArgumentError(
                    f"an origin looks like https://example.org or http://localhost:3000, not {origin!r}"
                )


def _is_origin(text: str) -> bool:
    try:
        parts = urlsplit(text)
    except ValueError:
        return False
    return bool(parts.scheme and parts.netloc) and parts.path in ("", "/")
