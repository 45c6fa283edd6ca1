"""Checks the tools on offer, and what the caller demands of their use."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pyllm.errors import ArgumentError
from pyllm.text.messages import plain_data

ToolSource: TypeAlias = Mapping[str, Any] | Callable[..., Any]
Choice: TypeAlias = Literal["auto", "none", "required"]

NAME = re.compile(r"[\w.:/-]*")
"""The characters of a tool's name. Most formats write it without quotes."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments."""
    is_strict: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        """The form that chat templates expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @property
    def closed_parameters(self) -> dict[str, Any]:
        """The schema that a grammar enforces. A function takes no arguments but its own, unless it says so."""
        opening = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
        if (
            opening & self.parameters.keys()
            or self.parameters.get("required", set()) - self.parameters["properties"].keys()
        ):
            return self.parameters
        return self.parameters | {"additionalProperties": False}

    @property
    def where(self) -> str:
        """How errors name the schema."""
        return f"the parameters of the tool {self.name!r}"


def checked_tools(tools: Sequence[ToolSource] | None) -> dict[str, Tool]:
    """The tools by name."""
    if not isinstance(tools, list | tuple | None):
        raise ArgumentError(f"tools must be a list of functions or of their definitions, not {type(tools).__name__}")
    checked: dict[str, Tool] = {}
    for index, source in enumerate(tools or ()):
        tool = _checked_tool(source, f"tools[{index}]")
        if tool.name in checked:
            raise ArgumentError(f"tools[{index}] is the second tool named {tool.name!r}")
        checked[tool.name] = tool
    return checked


def checked_choice(tool_choice: object, tools: dict[str, Tool]) -> tuple[Choice, dict[str, Tool]]:
    """What `tool_choice` demands, and the tools that it leaves the model."""
    choice: Choice
    match tool_choice:
        case None | "auto":
            return "auto", tools
        case "none":
            return "none", tools
        case "required":
            choice, names = "required", list(tools)
        case {"type": "allowed_tools"}:
            match tool_choice.get("allowed_tools", tool_choice):  # type: ignore[attr-defined]
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}:
                    choice, names = mode, [_chosen_name(entry) for entry in allowed]
                case _:
                    raise ArgumentError('allowed_tools needs a "mode", "auto" or "required", and a list of "tools"')
        case _:
            choice, names = "required", [_chosen_name(tool_choice)]
    if not tools:
        raise ArgumentError(f"tool_choice is {reprlib.repr(tool_choice)}, but there are no tools")
    if unknown := [name for name in names if name not in tools]:
        raise ArgumentError(
            f"tool_choice names {unknown[0]!r}, which is not auto, none, required or a tool ({', '.join(tools)})"
        )
    return choice, {name: tools[name] for name in names}


def _chosen_name(choice: object) -> str:
    match choice:
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ArgumentError(
        'tool_choice must be "auto", "none", "required", a tool\'s name or {"type": "function", "function": '
        f'{{"name": ...}}}}, not {reprlib.repr(choice)}'
    )


def _checked_tool(source: object, where: str) -> Tool:
    if callable(source):
        from pyllm.text.replies.signatures import describe_function

        source = describe_function(source, where)
    if not isinstance(source, Mapping):
        raise ArgumentError(f"{where} must be a function or a dict that defines one, not {type(source).__name__}")
    if source.get("type", "function") != "function":
        raise ArgumentError(f"{where} has the type {reprlib.repr(source['type'])}, but only functions are supported")
    function = plain_data(source.get("function", source), where)
    if not isinstance(function, dict):
        raise ArgumentError(f"{where}['function'] must be a dict, not {type(function).__name__}")
    function = {key: value for key, value in function.items() if value is not None}

    name, description = function.get("name"), function.get("description", "")
    if not isinstance(name, str) or not name or not NAME.fullmatch(name):
        raise ArgumentError(f'{where} needs a "name" of letters, digits and _ - . : /, not {reprlib.repr(name)}')
    if not isinstance(description, str):
        raise ArgumentError(f"the description of {where} must be a string, not {type(description).__name__}")
    if misplaced := sorted(function.keys() & {"input_schema", "inputSchema", "properties"}):
        raise ArgumentError(f'{where} has "{misplaced[0]}", but its schema belongs under "parameters"')
    if not isinstance(is_strict := function.get("strict", False), bool):
        raise ArgumentError(f'"strict" in {where} must be True or False, not {reprlib.repr(is_strict)}')
    return Tool(name, description, _checked_parameters(function.get("parameters", {}), where), is_strict)


def _checked_parameters(schema: object, where: str) -> dict[str, Any]:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ArgumentError(f'the parameters of {where} must be a JSON Schema with "type": "object"')
    # Programs in Go write an empty list or map as null.
    schema = {key: value for key, value in schema.items() if value is not None or key not in ("properties", "required")}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not all(isinstance(entry, dict | bool) for entry in properties.values()):
        raise ArgumentError(f'"properties" in the parameters of {where} must map each name to a schema')
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ArgumentError(f'"required" in the parameters of {where} must be a list of names')
    # Templates take these two keys for granted.
    return ({} if "type" in schema else {"type": "object"}) | schema | {"properties": properties}
