import dataclasses
import datetime
import enum
import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NewType, NotRequired, Optional, TypedDict

import jsonschema
import pydantic
import pytest

from pyllm.errors import ArgumentError
from pyllm.text.replies.docstrings import parse_docstring
from pyllm.text.replies.signatures import describe_function
from tests.text.replies import prepare


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


class Place(TypedDict):
    city: str
    floor: "NotRequired[int]"


@dataclasses.dataclass
class Node:
    size: int
    children: "list[Node]" = dataclasses.field(default_factory=list)


class Guest(pydantic.BaseModel):
    """Someone who stays."""

    title: Unit = Unit.KELVIN
    age: int = pydantic.Field(ge=0, description="In years.")
    friend: Optional["Guest"] = None


def parameters(function):
    return describe_function(function, "tools[0]")["parameters"]


def taking(annotation):
    def function(value): ...

    function.__annotations__ = {"value": annotation}
    return function


VALUES = [
    *(None, True, 0, 7, -1, 1.5, "", "c", "long text", [], [1], ["c"], [1, "c"], [1, 2, 3], {}, {"a": 1}, {"a": "c"}),
    *({"city": "Rome"}, {"city": "Rome", "floor": "c"}, {"size": 1, "children": [{"size": 2}]}),
    *({"size": 1, "children": [{}]}, {"age": 3, "title": "c"}, {"age": 3, "title": "x"}),
    *({"age": 3, "friend": {"age": 2}}, {"age": 3, "friend": {"age": -2}}),
]


@pytest.mark.parametrize(
    "annotation",
    [
        *(str, int, float, bool, None, Any, list, dict, Unit, Node, Guest, NewType("Name", str)),
        *(int | None, str | list[int], Literal["c", 7], Sequence[Unit], dict[str, int], tuple[int, str]),
        *(tuple[int, ...], list[Node] | Guest, Annotated[int, pydantic.Field(gt=0)]),
        *(Annotated[str | None, pydantic.Field(max_length=1)], Annotated[list[int], pydantic.Field(min_length=2)]),
    ],
    ids=str,
)
def test_a_schema_allows_what_pydantic_does(annotation):
    function = taking(annotation)
    validator, adapter = jsonschema.Draft202012Validator(parameters(function)), pydantic.TypeAdapter(annotation)
    for value in VALUES:
        try:
            adapter.validate_json(json.dumps(value), strict=True)
        except pydantic.ValidationError:
            assert not validator.is_valid({"value": value}), value
        else:
            assert validator.is_valid({"value": value}), value
    for format in ("hermes", "qwen-xml", "gemma-4"):
        assert prepare(tools=[function], tool_format=format, tool_choice="required").constraint


def test_a_whole_definition():
    def weather(
        place: "Place",
        day: Annotated[datetime.date, "Which day."],
        *others,
        unit: Unit = Unit.CELSIUS,
        hours: int = pydantic.Field(3, le=24),
        client=print,
    ) -> "Undefined":  # noqa: F821
        """Tells the weather.

        Args:
            place: Where.
        """

    place = {
        "type": "object",
        "properties": {"city": {"type": "string"}, "floor": {"type": "integer"}},
        "required": ["city"],
        "additionalProperties": False,
        "description": "Where.",
    }
    properties = {
        "place": place,
        "day": {"type": "string", "format": "date", "description": "Which day."},
        "unit": {"type": "string", "enum": ["c", "k"], "default": "c"},
        "hours": {"type": "integer", "maximum": 24, "default": 3},
    }
    assert describe_function(functools.partial(weather, client=None), "tools[0]") == {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {"type": "object", "properties": properties, "required": ["place", "day"]},
    }


def test_only_the_annotations_of_parameters_have_to_exist():
    missing, functions = "Missing" if sys.version_info >= (3, 14) else "'Missing'", {}
    exec(f"def returns(a: int) -> {missing}: ...\ndef takes(a: {missing}): ...", functions)
    assert parameters(functions["returns"])["properties"] == {"a": {"type": "integer"}}
    with pytest.raises(ArgumentError, match=r"cannot be evaluated.*Missing"):
        parameters(functions["takes"])


def test_methods_classes_and_open_keywords():
    class Store:
        def put(self, key: "Unit", **values: int): ...

    assert parameters(Store().put)["required"] == ["key"]
    assert parameters(Store().put)["additionalProperties"] == {"type": "integer"}
    guest = describe_function(Guest, "tools[0]")
    assert (guest["name"], guest["description"]) == ("Guest", "Someone who stays.")
    assert list(guest["parameters"]["properties"]) == ["title", "age", "friend"]
    assert not jsonschema.Draft202012Validator(guest["parameters"]).is_valid({"age": 1, "friend": {"age": -1}})
    assert describe_function(Node, "tools[0]")["description"] == ""


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    city (str): Where to go:\n        any town.\n    days: How long.\n\nReturns:\n    days: No.",
        "Parameters\n----------\ncity : str\n    Where to go:\n    any town.\ndays\n    How long.\n\n"
        "Returns\n-------\ndays : int\n    No.",
        ":param str city: Where to go:\n    any town.\n:type city: str\n:param days: How long.\n:returns: No.",
    ],
)
def test_docstring_styles(sections):
    expected = {"city": "Where to go: any town.", "days": "How long."}
    assert parse_docstring(f"Books.\n\nNote: slowly.\n\n{sections}") == ("Books.\n\nNote: slowly.", expected)
    indented = "\n".join(f"    {line}" for line in sections.splitlines())
    assert parse_docstring(f"\n{indented}") == ("", expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (taking(bytes), r"tools\[0\] \(function\): value has the type bytes"),
        (taking(list[Callable[[], int]]), "has the type Callable"),
        (taking("Missing"), "cannot be evaluated.*Missing"),
        (taking(Literal[b"a"]), "not JSON data"),
        (len, "positional-only"),
    ],
)
def test_what_cannot_be_described(function, message):
    with pytest.raises(ArgumentError, match=message):
        parameters(function)
