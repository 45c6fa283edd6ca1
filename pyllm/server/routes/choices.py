"""What the answers of OpenAI's two kinds of completion share."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

from starlette.responses import Response

from pyllm import Chunk, Completion, Usage
from pyllm.server.bodies import Choosing
from pyllm.server.service import Chunks
from pyllm.server.wire import EventStream, Json, JsonResponse, event, new_id


class Envelope:
    """All of an answer but its choices."""

    def __init__(self, body: Choosing, name: str, id_prefix: str, kind: str) -> None:
        self._body = body
        self._head = {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": name}

    async def whole(self, choices: Iterable[Json], completions: Sequence[Completion]) -> Response:
        """With log-probabilities, making the choices can take seconds."""
        usages = {index: each.usage for index, each in enumerate(completions)}
        counts = {"usage": self._usage(usages), "timings": _timings(usages[0])}
        return await asyncio.to_thread(lambda: JsonResponse(self._head | {"choices": list(choices)} | counts))

    def stream(self, opening: Iterable[Json], chunks: Chunks, choices: Callable[[Chunk], Iterable[Json]]) -> Response:
        """`opening` is the choices that need no token."""
        wants_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if wants_usage else {})

        async def events() -> AsyncGenerator[str]:
            usages: dict[int, Usage] = {}
            async with contextlib.aclosing(chunks):
                for choice in opening:
                    yield event(head | {"choices": [choice]})
                async for chunk in chunks:
                    if chunk.usage:
                        usages[chunk.index] = chunk.usage
                    for choice in choices(chunk):
                        timings = {"timings": _timings(chunk.usage)} if chunk.usage else {}
                        yield event(head | {"choices": [choice]} | (timings if choice["finish_reason"] else {}))
            if wants_usage:
                yield event(head | {"choices": [], "usage": self._usage(usages)})
            yield "data: [DONE]\n\n"

        return EventStream(events(), lambda failure: event(failure.body("")))

    def _usage(self, usages: dict[int, Usage]) -> Json:
        """A prompt counts once, however many completions it has."""
        prompts = [usage for index, usage in usages.items() if index % self._body.n == 0]
        read = sum(each.prompt_tokens for each in prompts)
        written = sum(each.completion_tokens for each in usages.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in usages.values())},
        }


def _timings(usage: Usage) -> Json:
    """As llama.cpp has them. The first token comes with the prompt, so it has no part in the rate."""
    computed, later = usage.prompt_tokens - usage.cached_tokens, max(usage.completion_tokens - 1, 0)
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * usage.prompt_seconds,
        "prompt_per_second": computed / usage.prompt_seconds if usage.prompt_seconds else 0,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * usage.completion_seconds,
        "predicted_per_second": later / usage.completion_seconds if usage.completion_seconds else 0,
    }
