"""OpenAI's responses, without their storage."""

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Iterator

from fastapi import APIRouter, Request, Response

from pyllm import Chunk, Completion, ToolCall
from pyllm.server.failures import Failure
from pyllm.server.logprobs import Speller
from pyllm.server.routes.responses_requests import ResponseBody
from pyllm.server.service import Chunks, Service
from pyllm.server.wire import EventStream, Json, JsonResponse, event, new_id

router = APIRouter()

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text"}
_ECHOED |= {"tool_choice", "tools", "top_logprobs", "top_p", "truncation", "user", "background"}


@router.post("/v1/responses")
@router.post("/responses")
async def responses(request: Request) -> Response:
    service, body = Service.of(request), await ResponseBody.of(request)
    name = service.resolve(body.model)
    chunks = await service.chat(name, body.conversation(), body.options())
    writer = _Writer(name, body, Speller(service.model))
    if body.stream:
        return EventStream(writer.events(chunks), writer.failed)
    async for _ in writer.events(chunks):
        pass
    return JsonResponse(writer.response)


class _Writer:
    """Builds a response item by item, with an event for each change.

    Calls wait for the end of the turn: an item cannot be taken back, and a call that is cut off or malformed is text.
    """

    def __init__(self, name: str, body: ResponseBody, speller: Speller) -> None:
        self._body, self._speller, self._numbers = body, speller, itertools.count()
        self._items: list[Json] = []
        self._part: Json | None = None
        self._scores: list[Json] = []  # Of the tokens whose text is still held back.
        self.response: Json = body.model_dump(include=_ECHOED, by_alias=True) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            "store": False,
            "output": self._items,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    async def events(self, chunks: Chunks) -> AsyncGenerator[str]:
        async with contextlib.aclosing(chunks):
            yield self._event("created", response=self.response)
            yield self._event("in_progress", response=self.response)
            async for chunk in chunks:
                for text in self._add(chunk):
                    yield text

    def failed(self, failure: Failure) -> str:
        error = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": str(failure)}
        return self._event("failed", response=self.response | {"status": "failed", "error": error})

    def _add(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
            yield from self._extend(item, {"type": "reasoning_text"}, chunk.reasoning)
        is_other = not chunk.text and (chunk.reasoning or chunk.tool_calls)
        self._scores = [] if is_other else self._scores + self._speller.entries(chunk.logprobs)
        if chunk.text:
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            part = {"type": "output_text", "annotations": [], "logprobs": []}
            yield from self._extend(item, part, chunk.text, logprobs=self._scores)
            self._items[-1]["content"][0]["logprobs"] += self._scores
            self._scores = []
        if chunk.completion:
            yield from self._finish(chunk.completion)

    def _extend(self, item: Json, part: Json, text: str, **others: object) -> Iterator[str]:
        """Adds text to the open item if that is of this kind, and else opens this one."""
        if not self._part or self._part["type"] != part["type"]:
            yield from self._close_text("completed")
            yield self._open(item | {"content": []})
            self._part = part | {"text": ""}
            self._items[-1]["content"].append(self._part)
            yield self._in_item("content_part.added", content_index=0, part=self._part)
        self._part["text"] += text
        yield self._in_item(f"{part['type']}.delta", content_index=0, delta=text, **others)

    def _close_text(self, status: str) -> Iterator[str]:
        if part := self._part:
            self._part = None
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._in_item(f"{part['type']}.done", content_index=0, **whole)
            yield self._in_item("content_part.done", content_index=0, part=part)
            yield self._close(status)

    def _call(self, call: ToolCall) -> Iterator[str]:
        arguments = call.to_dict()["function"]["arguments"]
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "arguments": ""}
        yield self._open(item | self._body.names_of(call.name))
        self._items[-1]["arguments"] = arguments
        yield self._in_item("function_call_arguments.delta", delta=arguments)
        yield self._in_item("function_call_arguments.done", name=self._items[-1]["name"], arguments=arguments)
        yield self._close("completed")

    def _finish(self, completion: Completion) -> Iterator[str]:
        usage, is_cut = completion.usage, completion.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        yield from self._close_text(status)
        for call in completion.tool_calls:
            yield from self._call(call)
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }
        yield self._event(status, response=self.response)

    def _open(self, item: Json) -> str:
        self._items.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str) -> str:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _in_item(self, kind: str, **fields: object) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        kind = f"response.{kind}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)
