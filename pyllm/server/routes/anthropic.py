"""Anthropic's messages."""

import contextlib
from collections.abc import AsyncGenerator, Iterator

from fastapi import APIRouter, Request, Response

from pyllm import Chunk, Completion, ToolCall
from pyllm.server.failures import Failure
from pyllm.server.routes.anthropic_requests import MessagesBody
from pyllm.server.service import Chunks, Service
from pyllm.server.wire import EventStream, Json, JsonResponse, dump, event, new_id

router = APIRouter()


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    service, body = Service.of(request), await MessagesBody.of(request)
    if body.max_tokens is None:
        raise Failure("max_tokens: this field is required")
    name, conversation, options = service.resolve(body.model), body.conversation(), body.options()
    chunks = await service.chat(name, conversation, options)
    writer = _Writer(name, body.max_tokens, shows_thinking=not body.thinking or body.thinking.display != "omitted")
    if body.stream:
        prompt_tokens = len((await service.prompt_of(conversation, options)).prompt)
        events = writer.events(prompt_tokens, chunks)
        return EventStream(events, lambda failure: event(failure.body("/v1/messages"), "error"))
    async for _ in writer.events(0, chunks):
        pass
    return JsonResponse(writer.message)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    service, body = Service.of(request), await MessagesBody.of(request)
    service.resolve(body.model)
    return JsonResponse({"input_tokens": len((await service.prompt_of(body.conversation(), body.options())).prompt)})


class _Writer:
    """Builds a message block by block, with an event for each change.

    Calls wait for the end of the turn: a block cannot be taken back, and a call that is cut off or malformed is text.
    """

    def __init__(self, name: str, max_tokens: int, *, shows_thinking: bool) -> None:
        self._max_tokens, self._shows_thinking = max_tokens, shows_thinking
        self._blocks: list[Json] = []
        self.message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def events(self, prompt_tokens: int, chunks: Chunks) -> AsyncGenerator[str]:
        async with contextlib.aclosing(chunks):
            usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
            yield _event("message_start", message=self.message | {"usage": usage})
            async for chunk in chunks:
                for text in self._add(chunk):
                    yield text

    def _add(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning and self._shows_thinking:
            yield from self._extend("thinking", chunk.reasoning, signature="")
        if chunk.text:
            yield from self._extend("text", chunk.text)
        if completion := chunk.completion:
            for call in completion.tool_calls:
                yield from self._call(call)
            yield from self._close()
            yield from self._finish(completion)

    def _extend(self, kind: str, text: str, **others: str) -> Iterator[str]:
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._open({"type": kind, kind: "", **others})
        self._blocks[-1][kind] += text
        yield _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": f"{kind}_delta", kind: text})

    def _call(self, call: ToolCall) -> Iterator[str]:
        yield from self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = call.arguments
        delta = {"type": "input_json_delta", "partial_json": dump(call.arguments)}
        yield _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _open(self, block: Json) -> Iterator[str]:
        yield from self._close()
        self._blocks.append(block)
        yield _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _close(self) -> Iterator[str]:
        if self._blocks:
            yield _event("content_block_stop", index=len(self._blocks) - 1)

    def _finish(self, completion: Completion) -> Iterator[str]:
        usage, reason = completion.usage, self._stop_reason(completion)
        ending = {"stop_reason": reason, "stop_sequence": completion.stop_string if reason == "stop_sequence" else None}
        counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
        self.message |= ending | {"usage": counts}
        yield _event("message_delta", delta=ending, usage=counts)
        yield _event("message_stop")

    def _stop_reason(self, completion: Completion) -> str:
        if completion.finish_reason == "length":
            is_own_limit = completion.usage.completion_tokens >= self._max_tokens
            return "max_tokens" if is_own_limit else "model_context_window_exceeded"
        return "tool_use" if completion.tool_calls else "stop_sequence" if completion.stop_string else "end_turn"


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, kind)
