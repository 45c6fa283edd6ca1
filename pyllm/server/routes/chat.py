"""OpenAI's chat completions, and llama.cpp's look at their prompt."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pyllm import Chunk, Completion, Logprob, ToolCallDelta
from pyllm.server.bodies import Choosing, Many, TopCount
from pyllm.server.failures import Failure
from pyllm.server.logprobs import Speller
from pyllm.server.routes.choices import Envelope
from pyllm.server.service import Service, completions_of
from pyllm.server.thinking import Effort
from pyllm.server.wire import Json, JsonResponse

router = APIRouter()

EffortLevel = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_FUNCTION_FIELDS = {"name", "description", "parameters", "strict"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatBody(Choosing):
    messages: Annotated[Many[Json], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=-1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: EffortLevel | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    parse_tool_calls: Literal[True] = True
    modalities: Many[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None

    def limits(self) -> dict[str, int | None]:
        return super().limits() | {"max_completion_tokens": self.max_completion_tokens}

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Failure("top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.add_generation_prompt == self.continue_final_message:
            raise Failure("add_generation_prompt must be the opposite of continue_final_message")
        for index, tool in enumerate(self.tools or ()):
            function = tool["function"] if isinstance(tool.get("function"), dict) else {}
            for name in function.keys() - _FUNCTION_FIELDS:
                raise Failure(f"tools[{index}].function.{name[:100]}: this server does not support this field")
        return super().options() | {
            "logprobs": self.top_logprobs if self.logprobs else self.n_probs or None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "effort": Effort.named(self.reasoning_effort),
            "reasoning_format": "auto" if self.reasoning_format == "deepseek" else self.reasoning_format,
            "template_args": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }

    def conversation(self) -> list[Json]:
        return [_message(message, f"messages[{index}]") for index, message in enumerate(self.messages)]


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat(request: Request) -> Response:
    service, body = Service.of(request), await ChatBody.of(request)
    name, options, speller = service.resolve(body.model), body.options(), Speller(service.model)
    chunks = await service.chat(name, body.conversation(), options)

    begun = [0] * body.n

    def scores(logprobs: Sequence[Logprob] | None) -> Json | None:
        return None if options["logprobs"] is None else {"content": speller.entries(logprobs or ()), "refusal": None}

    def deltas(chunk: Chunk) -> Iterator[Json]:
        begun[chunk.index] += sum(piece.id is not None for piece in chunk.tool_calls)
        # The last text of a turn that ends within a call is that call, whose pieces have already gone out.
        is_repeat = (
            chunk.completion
            and begun[chunk.index] > len(chunk.completion.tool_calls)
            and chunk.finish_reason == "length"
        )
        parts = {
            "content": "" if is_repeat else chunk.text,
            "reasoning_content": chunk.reasoning,
            "tool_calls": _pieces(chunk.tool_calls),
        }
        if (delta := {key: value for key, value in parts.items() if value}) or chunk.logprobs:
            yield _choice(chunk.index, delta=delta, logprobs=scores(chunk.logprobs))
        if chunk.finish_reason:
            yield _choice(chunk.index, delta={}, finish_reason=chunk.finish_reason)

    if body.stream:
        opening = [_choice(index, delta={"role": "assistant", "content": ""}) for index in range(body.n)]
        return Envelope(body, name, "chatcmpl-", "chat.completion.chunk").stream(opening, chunks, deltas)
    completions = await completions_of(chunks)
    choices = (
        _choice(index, message=_answer(each), logprobs=scores(each.logprobs), finish_reason=each.finish_reason)
        for index, each in enumerate(completions)
    )
    return await Envelope(body, name, "chatcmpl-", "chat.completion").whole(choices, completions)


@router.post("/apply-template")
async def apply_template(request: Request) -> Response:
    body = await ChatBody.of(request)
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
    elif content is None and role in ("assistant", "tool") and not given.get("tool_calls"):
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
