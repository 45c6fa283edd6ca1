"""OpenAI's chat completions, and llama.cpp's look at their prompt."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pyllm import Chunk, Completion, Logprob, ToolCallDelta
from pyllm.server.bodies import Choosing, TopCount
from pyllm.server.failures import Failure
from pyllm.server.logprobs import Speller
from pyllm.server.routes.choices import Envelope
from pyllm.server.service import Service, completions_of
from pyllm.server.wire import Json, JsonResponse

router = APIRouter()

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatBody(Choosing):
    messages: Annotated[list[Json], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=-1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None

    def limits(self) -> dict[str, int | None]:
        return super().limits() | {"max_completion_tokens": self.max_completion_tokens}

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Failure("top_logprobs needs logprobs to be true", param="top_logprobs")
        return super().options() | {
            "logprobs": self.top_logprobs if self.logprobs else self.n_probs or None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "effort": self.reasoning_effort,
            "reasoning_format": "none" if self.reasoning_format == "none" else None,
            "template_args": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }

    def conversation(self) -> list[Json]:
        return [_message(message, f"messages[{index}]") for index, message in enumerate(self.messages)]


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat(request: Request) -> Response:
    service, body = Service.of(request), ChatBody.of(request)
    name, options, speller = service.resolve(body.model), body.options(), Speller(service.model)
    chunks = await service.chat(name, body.conversation(), options)

    def scores(logprobs: Sequence[Logprob] | None) -> Json | None:
        return None if options["logprobs"] is None else {"content": speller.entries(logprobs or ()), "refusal": None}

    def deltas(chunk: Chunk) -> Iterator[Json]:
        parts = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": _pieces(chunk.tool_calls)}
        if (delta := {key: value for key, value in parts.items() if value}) or chunk.logprobs:
            yield _choice(chunk.index, delta=delta, logprobs=scores(chunk.logprobs))
        if chunk.finish_reason:
            yield _choice(chunk.index, delta={}, finish_reason=chunk.finish_reason)

    if body.stream:
        opening = [_choice(index, delta={"role": "assistant", "content": ""}) for index in range(body.n)]
        return Envelope(body, name, "chatcmpl-", "chat.completion.chunk").stream(opening, chunks, deltas)
    completions = await completions_of(chunks)
    choices = [
        _choice(index, message=_answer(each), logprobs=scores(each.logprobs), finish_reason=each.finish_reason)
        for index, each in enumerate(completions)
    ]
    return Envelope(body, name, "chatcmpl-", "chat.completion").whole(choices, completions)


@router.post("/apply-template")
async def apply_template(request: Request) -> Response:
    body = ChatBody.of(request)
    reply = await Service.of(request).prompt_of(body.conversation(), body.options() | {"parse_special": True})
    return JsonResponse({"prompt": reply.text})


def _message(given: Json, place: str) -> Json:
    """The engine checks the rest. Templates know a developer as the system, and a refusal as text."""
    if (role := given.get("role")) not in _ROLES:
        raise Failure(f"{place}.role must be one of {', '.join(_ROLES)}", param=f"{place}.role")
    for field in ("audio", "function_call"):
        if given.get(field) is not None:
            raise Failure(f"{place}.{field}: this server does not support this field", param=f"{place}.{field}")
    content = given.get("content")
    if isinstance(content, list):
        content = [_as_text(part) for part in content]
    elif content is None and role == "assistant" and not given.get("tool_calls"):
        content = given.get("refusal") or ""
    return given | {"role": "system" if role == "developer" else role, "content": content}


def _as_text(part: Any) -> Any:
    return {"text": part.get("refusal")} if isinstance(part, dict) and part.get("type") == "refusal" else part


def _choice(index: int, **fields: Any) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | fields


def _answer(completion: Completion) -> Json:
    is_only_calls = completion.tool_calls and not completion.text
    return completion.message | {"refusal": None} | ({"content": None} if is_only_calls else {})


def _pieces(deltas: Sequence[ToolCallDelta]) -> list[Json]:
    return [
        {"index": each.index, "function": {"arguments": each.arguments}}
        if each.id is None
        else {
            "index": each.index,
            "id": each.id,
            "type": "function",
            "function": {"name": each.name, "arguments": each.arguments},
        }
        for each in deltas
    ]
