"""The four calls of a model that generate, and the forms that their results take."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping, Sequence
from collections.abc import Generator as Yields
from typing import Any, Literal, NamedTuple, Self, TypeAlias, Unpack, overload

from pyllm import arguments
from pyllm.arguments import TokensOrEmbeddings
from pyllm.engine.generate_options import ChatOptions, GenerateOptions
from pyllm.engine.generator import Generator, Shape
from pyllm.engine.job import Job
from pyllm.engine.results import Chunk, Completion

Prompt: TypeAlias = str | TokensOrEmbeddings
Messages: TypeAlias = Sequence[Mapping[str, Any]]

_MOST_COMPLETIONS = 1 << 24  # Each has random numbers of its own.


class Call(NamedTuple):
    job: Job
    generator: Generator
    is_list: bool


_Prepare: TypeAlias = Callable[[Any, Shape, Mapping[str, Any]], Call]


class Calls(ABC):
    """A part of `Model`."""

    @overload
    def generate(  # type: ignore[overload-overlap]  # A str is also a sequence of them.
        self, prompt: Prompt, *, n: None = None, stream: Literal[False] = False, **options: Unpack[GenerateOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        n: int | None = None,
        stream: Literal[False] = False,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]: ...
    @overload
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        n: int | None = None,
        stream: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> Iterator[Chunk]: ...
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        n: int | None = None,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Completion | list[Completion] | Iterator[Chunk]:
        """Continue a text, token ids or embeddings. A list of prompts, or `n` completions of each, gives a list."""
        return _run(self._prepare_completion, prompt, n, stream, options)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Messages, *, n: None = None, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @overload
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        stream: Literal[True],
        **options: Unpack[ChatOptions],
    ) -> Iterator[Chunk]: ...
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        stream: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Completion | list[Completion] | Iterator[Chunk]:
        """Reply to messages such as `[{"role": "user", "content": "Hi"}]`. A list of conversations gives a list."""
        return _run(self._prepare_reply, messages, n, stream, options)

    @overload
    def agenerate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: None = None, stream: Literal[False] = False, **options: Unpack[GenerateOptions]
    ) -> Coroutine[Any, Any, Completion]: ...
    @overload
    def agenerate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        n: int | None = None,
        stream: Literal[False] = False,
        **options: Unpack[GenerateOptions],
    ) -> Coroutine[Any, Any, list[Completion]]: ...
    @overload
    def agenerate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        n: int | None = None,
        stream: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> AsyncChunks: ...
    def agenerate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        n: int | None = None,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Coroutine[Any, Any, Completion | list[Completion]] | AsyncChunks:
        """`generate` for asyncio: await it, or with `stream=True` read it with `async for`."""
        return _run_async(self._prepare_completion, prompt, n, stream, options)

    @overload
    def achat(  # type: ignore[overload-overlap]
        self, messages: Messages, *, n: None = None, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Coroutine[Any, Any, Completion]: ...
    @overload
    def achat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Coroutine[Any, Any, list[Completion]]: ...
    @overload
    def achat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        stream: Literal[True],
        **options: Unpack[ChatOptions],
    ) -> AsyncChunks: ...
    def achat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        n: int | None = None,
        stream: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Coroutine[Any, Any, Completion | list[Completion]] | AsyncChunks:
        """`chat` for asyncio: await it, or with `stream=True` read it with `async for`."""
        return _run_async(self._prepare_reply, messages, n, stream, options)

    @abstractmethod
    def _prepare_completion(self, prompt: Any, shape: Shape, options: Mapping[str, Any]) -> Call: ...

    @abstractmethod
    def _prepare_reply(self, messages: Any, shape: Shape, options: Mapping[str, Any]) -> Call: ...


class AsyncChunks:
    """A stream for `async for`. Awaiting it first is optional, and raises what is wrong with the arguments."""

    def __init__(self, prepare: Callable[[], Coroutine[Any, Any, Call]]) -> None:
        self._prepare: Callable[[], Coroutine[Any, Any, Call]] | None = prepare
        self._chunks: AsyncGenerator[Chunk] | None = None

    def __await__(self) -> Yields[Any, None, Self]:
        return self._opened().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self._opened()
        if self._chunks is None:
            raise StopAsyncIteration
        return await anext(self._chunks)

    async def aclose(self) -> None:
        """Stop the work now. Dropping the stream does that too."""
        self._prepare = None
        if self._chunks:
            await self._chunks.aclose()

    async def _opened(self) -> Self:
        if prepare := self._prepare:
            self._prepare = None
            self._chunks = _stream_async(await prepare())
        return self


def _shape(n: object, stream: object) -> Shape:
    return Shape(1 if n is None else arguments.integer("n", n, 1, _MOST_COMPLETIONS), arguments.flag("stream", stream))


def _run(
    prepare: _Prepare, given: object, n: object, stream: object, options: Mapping[str, Any]
) -> Completion | list[Completion] | Iterator[Chunk]:
    job, generator, is_list = prepare(given, _shape(n, stream), options)
    if job.streams:
        return generator.loop().stream(job)
    completions = generator.loop().complete(job)
    return completions if is_list or n is not None else completions[0]


def _run_async(
    prepare: _Prepare, given: object, n: object, stream: object, options: Mapping[str, Any]
) -> Coroutine[Any, Any, Completion | list[Completion]] | AsyncChunks:
    import asyncio

    shape = _shape(n, stream)

    def prepare_aside() -> Call:
        call = prepare(given, shape, options)
        call.generator.driver()
        return call

    async def complete() -> Completion | list[Completion]:
        job, generator, is_list = await asyncio.to_thread(prepare_aside)
        async for _ in generator.driver().read(job):
            pass
        completions = job.conclude()
        return completions if is_list or n is not None else completions[0]

    # Templates, tokenizers, grammars and the first call's plans all take too long for an event loop.
    return AsyncChunks(lambda: asyncio.to_thread(prepare_aside)) if shape.streams else complete()


async def _stream_async(call: Call) -> AsyncGenerator[Chunk]:
    async with contextlib.aclosing(call.generator.driver().read(call.job)) as chunks:
        async for chunk in chunks:
            yield chunk
    call.job.conclude()
