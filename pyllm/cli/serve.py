"""`pyllm serve`."""

import contextlib
import ipaddress
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pyllm.cli.adapters import with_scales
from pyllm.cli.drafts import Drafts
from pyllm.cli.inputs import read_file
from pyllm.cli.options import Loading, Source
from pyllm.cli.sampling import Sampling
from pyllm.cli.template import Template
from pyllm.cli.terminal import note
from pyllm.errors import ArgumentError

_MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class Callers:
    """Who may call the server, and how much they may ask."""

    api_key: Annotated[
        list[str] | None, Option(metavar="KEY,...", help="Require one of these keys. Also from PYLLM_API_KEY.")
    ] = None
    api_key_file: Annotated[Path | None, Option(help="A file with a key on each line.")] = None
    allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name for the Host header, or *. Repeatable.")
    ] = None
    allowed_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the server, or *. Repeatable.")
    ] = None
    max_body_bytes: Annotated[int | None, Option(min=1, help="The largest request. Default: 8 MiB.")] = None
    max_schema_bytes: Annotated[int | None, Option(min=1, help="The largest schemas in one. Default: 512 KiB.")] = None
    max_requests: Annotated[int | None, Option(min=1, help="The most that run or wait. Default: 256.")] = None

    def read(self) -> dict[str, Any]:
        limits = {name: value for name, value in vars(self).items() if name.startswith("max_") and value}
        hosts, origins = self.allowed_host or (), self.allowed_origin or ()
        return {"api_keys": self._keys(), "allowed_hosts": hosts, "allowed_origins": origins, **limits}

    def _keys(self) -> list[str]:
        """A source that turns out empty is an error, or a slip would leave the server open."""
        variable = os.environ.get("PYLLM_API_KEY")
        sources = [("--api-key", text.split(",")) for text in self.api_key or []]
        sources += [] if variable is None else [("PYLLM_API_KEY", variable.split(","))]
        sources += [("--api-key-file", read_file(self.api_key_file).splitlines())] if self.api_key_file else []
        for name, keys in sources:
            if not any(map(str.strip, keys)):
                raise ArgumentError(f"{name} has no key")
        return [key.strip() for _, keys in sources for key in keys if key.strip()]


@dataclass(frozen=True)
class Names:
    """What clients can ask for as a model."""

    alias: Annotated[str | None, Option("--alias", "-a", help="The model's name. Default: that of its file.")] = None
    lora: Annotated[
        list[str] | None, Option(metavar="[NAME=]ADAPTER,...", help="Offer the model with this adapter. Repeatable.")
    ] = None
    lora_scaled: Annotated[
        list[str] | None, Option(metavar="[NAME=]ADAPTER:SCALE,...", help="The same, at another scale than 1.")
    ] = None

    def adapters(self) -> dict[str, tuple[str, float]]:
        found = {}
        for given, scale in with_scales("--lora-scaled", self.lora, self.lora_scaled):
            name, equals, source = given.partition("=")
            if not equals or os.path.exists(given):  # noqa: PTH110  # Path's own raises for a name that is too long.
                name, source = Path(given).name.removesuffix(".gguf"), given
            if name in found:
                raise ArgumentError(f"two adapters are named {name!r}; name them with NAME=ADAPTER")
            found[name] = source, scale
        return found


def serve(
    *,
    source: Source,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0: any that is free.")] = 8080,
    parallel: Annotated[int | None, Option("--parallel", "-np", min=1, help="The most requests in a step.")] = None,
    cache_size: Annotated[int | None, Option(min=1, metavar="MiB", help="The most memory for the cache.")] = None,
    cache_ram: Annotated[int | None, Option(min=0, metavar="MiB", help="The part of it for finished prompts.")] = None,
    drain_seconds: Annotated[int, Option(min=0, help="How long requests may go on after SIGTERM.")] = 120,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Do not log each request.")] = False,
    names: Names,
    callers: Callers,
    template: Template,
    tool_format: Annotated[str | None, Option(help="How the model writes calls, if its template does not say.")] = None,
    reasoning_format: Annotated[str | None, Option(help="How it marks its reasoning, or none.")] = None,
    sampling: Sampling,
    drafts: Drafts,
    loading: Loading,
) -> None:
    """Serve a model over HTTP. The options for generating are the defaults of its requests."""
    from pyllm.server import Settings, create_app, listening

    if template.system is not None:
        raise ArgumentError("a server takes no --system: each request brings its own messages")
    formats = {"tool_format": tool_format, "reasoning_format": reasoning_format}
    defaults: dict[str, Any] = {**sampling.read(), **template.read(), **formats}
    rules, sources = {"alias": names.alias, **callers.read()}, names.adapters()
    Settings(**rules)  # A slip should not wait for the model to load.
    sizes = {"cache_bytes": cache_size, "prefix_cache_bytes": cache_ram}
    sizes = {name: size * _MEBIBYTE for name, size in sizes.items() if size is not None}

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listening.listen(host, port))
        model = stack.enter_context(loading.load(source, parallel=parallel, **sizes))
        adapters = {name: model.load_lora(*given) for name, given in sources.items()}
        app = create_app(model, Settings(adapters=adapters, defaults=defaults | drafts.load(loading, stack), **rules))
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("pyllm.server").setLevel(logging.WARNING if quiet else logging.INFO)
        if not rules["api_keys"] and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note("warning: there is no API key, so anyone who can reach this address can use the model")
        news = f"serving {app.state.service.alias} at {listening.url_of(listener)}"
        listening.run(app, listener, drain_seconds, lambda: note(news))
