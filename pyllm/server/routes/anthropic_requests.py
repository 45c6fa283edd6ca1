"""From Anthropic's form of a conversation to the engine's."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from pyllm.server.bodies import Fields, Generating, Many, NamedSchema, Stops, agreed
from pyllm.server.failures import Failure
from pyllm.server.routes.chat import EffortLevel
from pyllm.server.thinking import Effort
from pyllm.server.wire import Json


class Cacheable(Fields):
    cache_control: Json | None = None  # Every prefix is cached anyway.


class Text(Cacheable):
    type: Literal["text"]
    text: str
    citations: Many[Json] | None = None


class Thinking(Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json | None = None


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[Text, Field(discriminator="type")]] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] | None = None


Block = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]


class Tool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False
    defer_loading: Literal[False] = False
    allowed_callers: Many[Literal["direct"]] | None = None
    eager_input_streaming: bool = False  # A matter of timing.


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @property
    def demand(self) -> str | Json:
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class ThinkingSwitch(Fields):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Fields):
    effort: EffortLevel | None = None
    format: OutputFormat | None = None


class KeepThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Fields):
    """Only as far as it asks to change nothing."""

    edits: Many[KeepThinking] | None = None


class MessagesBody(Generating):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: str | Many[Text] = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops | None = None
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json | None = None
    cache_control: Json | None = None
    context_management: ContextManagement | None = None
    speed: Literal["standard"] = "standard"
    thread: Any = None

    def options(self) -> Json:
        choice, config = self.tool_choice, self.output_config
        if self.thread is not None:  # By this code, Anthropic's client knows to send the whole conversation.
            raise Failure("thread: this server stores nothing", code="thread_unsupported_request")
        kind = self.thinking.type if self.thinking else None
        effort = Effort(kind != "disabled", config.effort, kind != "adaptive") if kind else None
        schema = config.format.shape if config.format else None
        return super().options() | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "json_schema": agreed({"json_schema": self.json_schema, "output_config.format": schema}),
            "tools": [_function(tool) for tool in self.tools or ()] or None,
            "tool_choice": choice and choice.demand,
            "parallel_tool_calls": choice and not choice.disable_parallel_tool_use,
            "effort": effort or (config.effort and Effort(None, config.effort, is_demand=False)),
            "template_args": self.chat_template_kwargs,
            "continue_final_message": self.messages[-1].role == "assistant",
        }

    def conversation(self) -> list[Json]:
        """Neighbours with one role are one turn, as Anthropic has it."""
        turns: list[tuple[str, list[Block]]] = [("system", _blocks(self.system))] if self.system else []
        for message in self.messages:
            if turns and turns[-1][0] == message.role:
                turns[-1][1].extend(_blocks(message.content))
            else:
                turns.append((message.role, _blocks(message.content)))
        return [message for role, blocks in turns for message in _messages(role, blocks)]


def _blocks(content: str | Sequence[Block]) -> list[Block]:
    return [Text(type="text", text=content)] if isinstance(content, str) else list(content)


def _text(blocks: Sequence[Block]) -> str:
    return "\n\n".join(block.text for block in blocks if isinstance(block, Text))


def _messages(role: str, blocks: list[Block]) -> Iterator[Json]:
    """Each result is a message of its own, before the user's words."""
    allowed = {"user": ("text", "tool_result"), "assistant": ("text", "thinking", "tool_use")}.get(role, ("text",))
    for kind in {block.type for block in blocks}.difference(allowed):
        raise Failure(f"a message of the {role} cannot have a {kind} block")
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        content = "Error: " * (result.is_error or result.status == "failed") + _text(_blocks(result.content))
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if not results or len(results) < len(blocks):
        calls = [block for block in blocks if isinstance(block, ToolUse)]
        yield {
            "role": role,
            "content": _text(blocks),
            "reasoning_content": "\n\n".join(block.thinking for block in blocks if isinstance(block, Thinking)) or None,
            "tool_calls": [{"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in calls]
            or None,
        }


def _function(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
