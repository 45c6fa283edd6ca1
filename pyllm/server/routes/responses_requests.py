"""From the items of OpenAI's responses to the engine's messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from pyllm.server.bodies import Fields, Generating, Many, NamedSchema, ObjectFormat, TextFormat, TopCount, agreed
from pyllm.server.failures import Failure
from pyllm.server.routes.chat import EffortLevel
from pyllm.server.thinking import Effort
from pyllm.server.wire import Json

_NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_LOGPROBS = "message.output_text.logprobs"


class Returned(Fields):
    """Clients send earlier output back as they hold it, with ids, statuses and fields of their own."""

    model_config = ConfigDict(extra="ignore")


class Text(Returned):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Returned):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Part = Annotated[Text | Refusal, Field(discriminator="type")]


class Message(Returned):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Many[Part]


class Reasoning(Returned):
    type: Literal["reasoning"]
    content: Many[Part] = Field([])
    summary: Many[Part] = Field([])


class Call(Returned):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str


class Result(Returned):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[Part]


Item = Annotated[
    Message | Reasoning | Call | Result,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class Function(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    defer_loading: Literal[False] = False
    allowed_callers: Many[Literal["direct"]] | None = None


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Many[Annotated[Function, Field(discriminator="type")]]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Fields):
    format: Annotated[TextFormat | ObjectFormat | SchemaFormat, Field(discriminator="type")] = TextFormat(type="text")
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Fields):
    effort: EffortLevel | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # The whole of the reasoning is sent in its place.
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponseBody(Generating):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Many[Annotated[Function | Namespace, Field(discriminator="type")]] = Field([])
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field([])
    top_logprobs: TopCount = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    context_management: Annotated[list[Any], Field(max_length=0)] | None = None
    max_tool_calls: int | None = None  # It counts only hosted tools.
    chat_template_kwargs: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_stateless(cls, data: Any) -> Any:
        for name in filter(data.get, _NEEDS_STORAGE):
            raise Failure(f"{name}: this server stores nothing, so send the whole conversation as input", param=name)
        return data

    def options(self) -> Json:
        return super().options() | {
            "max_tokens": self.max_output_tokens,
            "json_schema": agreed({"json_schema": self.json_schema, "text.format": self.text.format.enforced()}),
            "logprobs": self.top_logprobs if _LOGPROBS in self.include or self.top_logprobs else None,
            "tools": [_definition(*each) for each in self.functions()] or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "effort": Effort.named(self.reasoning.effort),
            "template_args": self.chat_template_kwargs,
        }

    def functions(self) -> list[tuple[Namespace | None, Function]]:
        return [
            (tool, function) if isinstance(tool, Namespace) else (None, function)
            for tool in self.tools
            for function in (tool.tools if isinstance(tool, Namespace) else [tool])
        ]

    def names_of(self, full_name: str) -> Json:
        """The fields with which a call names its function."""
        for space, function in self.functions():
            if space and _full_name(space.name, function.name) == full_name:
                return {"namespace": space.name, "name": function.name}
        return {"name": full_name}

    def conversation(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, Result):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif isinstance(item, Message) and item.role != "assistant":
                _add_message(messages, "user" if item.role == "user" else "system", _text(item.content))
            else:
                _add_to_turn(messages, item)
        return messages


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _definition(space: Namespace | None, function: Function) -> Json:
    description = " ".join(filter(None, [space.description if space else None, function.description]))
    name = _full_name(space.name if space else None, function.name)
    return {"name": name, "description": description, "parameters": function.parameters, "strict": function.strict}


def _text(content: str | Sequence[Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _add_message(messages: list[Json], role: str, text: str) -> None:
    """Many templates take one system message, and a developer's comes after the instructions."""
    if role == "system" and messages and messages[-1]["role"] == "system":
        messages[-1]["content"] += f"\n\n{text}"
    else:
        messages.append({"role": role, "content": text})


def _add_to_turn(messages: list[Json], item: Message | Reasoning | Call) -> None:
    """The reasoning, the words and the calls of one turn are separate items here, and one message to a template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    if isinstance(item, Call):
        function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
        turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        return
    key, text = (
        ("content", item.content) if isinstance(item, Message) else ("reasoning_content", item.content or item.summary)
    )
    turn[key] = "\n\n".join(filter(None, [turn.get(key), _text(text)]))
