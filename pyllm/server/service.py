"""The model as the routes see it: under its names, with the server's defaults and limits, and counted."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from starlette.requests import Request

from pyllm import Adapter, Chunk, Completion, Model
from pyllm.engine.calls import AsyncChunks
from pyllm.engine.generate_options import ConstraintOptions, ReplyOptions, among
from pyllm.errors import ArgumentError
from pyllm.server.failures import Failure
from pyllm.server.metrics import Metrics
from pyllm.server.settings import Settings
from pyllm.server.thinking import template_arguments
from pyllm.server.wire import Json, dump
from pyllm.text.replies.reply import Reply, prepare_reply

Chunks: TypeAlias = AsyncGenerator[Chunk]


class Service:
    """One for each application."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.metrics = model, settings, Metrics(model)
        self.started = int(time.time())
        self.embedding_thread = ThreadPoolExecutor(1, "pyllm embeddings")
        """Their batches take turns on it, and so hold none of the threads that other requests need."""
        self.alias = settings.alias or name_of(model._checkpoint.path)
        if self.alias in settings.adapters:
            raise ArgumentError(f"the model and an adapter are both named {self.alias!r}")
        self.adapters: dict[str, Adapter | None] = {self.alias: None}
        for name, source in settings.adapters.items():
            self.adapters[name] = source if isinstance(source, Adapter) else model.load_lora(source)
        self._check_defaults()

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    def resolve(self, name: str | None) -> str:
        """Many clients send a name of their own. It stands for the model, unless it could be a slip for an adapter."""
        if name is not None and name in self.adapters:
            return name
        if name and len(self.adapters) > 1:
            message = f"there is no model named {name[:100]!r}; this server has {', '.join(self.adapters)}"
            raise Failure(message, 404, param="model", code="model_not_found")
        return self.alias

    async def complete(self, name: str, prompts: Sequence[Any], options: Json) -> Chunks:
        """What is wrong with the request is raised here, before the first chunk."""
        return await self._start(self.model.agenerate, prompts, name, self._for_completion(options))

    async def chat(self, name: str, messages: list[Json], options: Json) -> Chunks:
        """`options` may also have "effort", which goes to the template."""
        return await self._start(self.model.achat, messages, name, await asyncio.to_thread(self._for_chat, options))

    async def prompt_of(self, messages: list[Json], options: Json) -> Reply:
        """What `chat` would give the model."""

        def prepare() -> Reply:
            return prepare_reply(self.model.tokenizer, messages, **among(ReplyOptions, self._for_chat(options)))

        return await asyncio.to_thread(prepare)

    def _check_defaults(self) -> None:
        """A slip in them should stop the start, and not each request."""
        if self.model._generates:
            self.model.generate([0], **self._for_completion({"max_tokens": 0}))
        if any(among(ReplyOptions, self.settings.defaults).values()):
            self.model.chat([{"role": "user", "content": "a"}], **self._for_chat({"max_tokens": 0}))

    def _with_defaults(self, options: Json) -> Json:
        given = {name: value for name, value in options.items() if value is not None}
        forms = {**among(ConstraintOptions, given), "tools": given.get("tools")}
        size, limit = sum(len(dump(each)) for each in forms.values() if each), self.settings.max_schema_bytes
        if size > limit:
            raise Failure(f"the schema, the grammar and the tools have {size} bytes, and the limit is {limit}")
        defaults = {name: value for name, value in self.settings.defaults.items() if value is not None}
        if "repetition_penalty" in given or "repeat_penalty" in given:
            defaults = _without(defaults, {"repetition_penalty", "repeat_penalty"})
        if among(ConstraintOptions, given):
            defaults = _without(defaults, {*ConstraintOptions.__annotations__, "ignore_eos"})
        return defaults | given | {"template_args": defaults.get("template_args", {}) | given.get("template_args", {})}

    def _for_completion(self, options: Json) -> Json:
        return _without(self._with_defaults(options), ReplyOptions.__annotations__)

    def _for_chat(self, options: Json) -> Json:
        asked, options = options.get("template_args") or {}, self._with_defaults(options)
        effort = options.pop("effort", None)
        variables = template_arguments(self.model.tokenizer, options, effort)
        for name in (name for name, value in asked.items() if variables.get(name, value) != value):
            raise Failure(f"chat_template_kwargs.{name} contradicts the effort", param="chat_template_kwargs")
        return options | {"template_args": variables}

    async def _start(self, call: Callable[..., Any], given: object, name: str, options: Json) -> Chunks:
        started = time.perf_counter()
        options = options | ({"lora": adapter} if (adapter := self.adapters[name]) else {})
        return self._counted(await call(given, stream=True, **options), started)

    async def _counted(self, stream: AsyncChunks, started: float) -> Chunks:
        is_first = True
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                if is_first:
                    self.metrics.first_token.observe(time.perf_counter() - started)
                    is_first = False
                if chunk.usage:
                    self.metrics.cached_tokens.inc(chunk.usage.cached_tokens)
                yield chunk


async def completions_of(chunks: Chunks) -> list[Completion]:
    async with contextlib.aclosing(chunks):
        found = {chunk.index: chunk.completion async for chunk in chunks if chunk.completion}
    return [found[index] for index in sorted(found)]


def name_of(path: Path) -> str:
    """The hub keeps a model in models--org--repo/snapshots/revision."""
    path = path.absolute()
    if path.is_dir() and path.parent.name == "snapshots" and path.parents[1].name.startswith("models--"):
        return path.parents[1].name.removeprefix("models--").replace("--", "/", 1)
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name)


def _without(options: Json, names: Any) -> Json:
    return {name: value for name, value in options.items() if name not in names}
