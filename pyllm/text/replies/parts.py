"""What a reply is made of."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    """A complete call of one of the tools on offer. The message with its result gives `id` as "tool_call_id"."""

    id: str
    name: str
    arguments: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """The call as OpenAI's API writes it, with the arguments as JSON text."""
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of the call numbered `index`. Only its first piece has the `id` and the `name`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    """The next piece of the arguments' JSON text."""


class Delta(NamedTuple):
    """What one token adds to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
