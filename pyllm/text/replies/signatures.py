"""Describes a typed Python function as a tool."""

import dataclasses
import datetime
import enum
import functools
import inspect
import json
import pathlib
import sys
import types
import typing
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pyllm.arguments import signature_of
from pyllm.errors import ArgumentError
from pyllm.text.replies.docstrings import parse_docstring

_Schema: TypeAlias = dict[str, Any]

_ABSENT: Any = inspect.Parameter.empty
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
_FORMATS = {datetime.datetime: "date-time", datetime.date: "date", datetime.time: "time", uuid.UUID: "uuid"}
# The attributes of Pydantic's and annotated-types' constraints.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_KEYWORDS = _BOUNDS | {"multiple_of": "multipleOf", "pattern": "pattern", "description": "description"}


class _Field(NamedTuple):
    name: str
    annotation: Any
    is_required: bool
    default: Any = _ABSENT


def describe_function(function: Callable[..., Any], where: str) -> dict[str, Any]:
    """The flat definition of a tool. A class stands for its constructor."""
    target, bound = function, set[str]()
    while isinstance(target, functools.partial):
        bound.update(target.keywords)
        target = target.func
    name = getattr(target, "__name__", type(target).__name__)
    where = f"{where} ({name})"
    description, descriptions = parse_docstring(_docstring(target))
    converter = _Converter()
    if _has_fields(function):
        schema = converter.of_class(function, where)
    else:
        fields, extra = _parameters(function, target, where)
        schema = converter.of_fields([field for field in fields if field.name not in bound], descriptions, where)
        if extra is not None:
            schema["additionalProperties"] = converter.of_type(extra.annotation, f"{where}: **{extra.name}") or True
    schema = {key: value for key, value in converter.finished(schema).items() if key not in ("title", "description")}
    return {"name": name, "description": description, "parameters": schema}


def _parameters(function: Callable[..., Any], target: Any, where: str) -> tuple[list[_Field], _Field | None]:
    """The named parameters, and the one that takes any other keyword."""
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{where} has no signature to read: {error}") from error
    module = sys.modules.get(getattr(target, "__module__", ""))
    names = getattr(inspect.unwrap(target), "__globals__", vars(module) if module else {})
    fields, extra = [], None
    for parameter in parameters:
        # One at a time, because the return type may name something that exists only for a type checker.
        holder = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
        annotation = _hints(holder, where, names)[parameter.name]
        field = _Field(parameter.name, annotation, parameter.default is _ABSENT, parameter.default)
        if hasattr(parameter.default, "is_required") and hasattr(parameter.default, "metadata"):  # Pydantic's Field.
            info = parameter.default
            field = _Field(parameter.name, Annotated[annotation, info], info.is_required(), info.default)
        if parameter.kind is parameter.VAR_KEYWORD:
            extra = field
        elif parameter.kind is parameter.POSITIONAL_ONLY and field.is_required:
            raise ArgumentError(f"{where}: {parameter.name} is positional-only, but a call gives arguments by name")
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            fields.append(field)
    return fields, extra


def _hints(owner: Any, where: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    own_name = {owner.__name__: owner} if isinstance(owner, type) else None
    try:
        return typing.get_type_hints(owner, names, own_name, include_extras=True)
    except Exception as error:  # A string annotation is an expression, and can fail in any way.
        raise ArgumentError(f"{where} has an annotation that cannot be evaluated: {error}") from error


def _docstring(target: Any) -> str | None:
    if not isinstance(target, type):
        return inspect.getdoc(target)
    # `getdoc` would give a base's to a class without one. A dataclass is given its own signature.
    docstring = target.__doc__
    return None if not docstring or docstring.startswith(f"{target.__name__}(") else docstring


def _has_fields(kind: Any) -> bool:
    signs = ("model_json_schema", "__required_keys__", "__dataclass_fields__")
    return isinstance(kind, type) and any(hasattr(kind, sign) for sign in signs)


class _Converter:
    """Turns annotations into JSON Schema. Classes are first collected as definitions, since they may be recursive."""

    def __init__(self) -> None:
        self._definitions: dict[str, _Schema] = {}
        self._names: dict[Any, str] = {}

    def of_fields(self, fields: Iterable[_Field], descriptions: Mapping[str, str], where: str) -> _Schema:
        properties, required = {}, []
        for name, annotation, is_required, default in fields:
            schema = properties[name] = self.of_type(annotation, f"{where}: {name}")
            if name in descriptions:
                schema.setdefault("description", descriptions[name])
            if is_required:
                required.append(name)
            elif (default := _as_data(default)) is not _ABSENT:
                schema["default"] = default
        return {"type": "object", "properties": properties, "required": required}

    def of_class(self, kind: Any, where: str) -> _Schema:
        if hasattr(kind, "model_json_schema"):
            return self._of_model(kind, where)
        hints = _hints(kind, where)
        if dataclasses.is_dataclass(kind):
            fields = [
                _Field(field.name, hints[field.name], field.default is field.default_factory, field.default)
                for field in dataclasses.fields(kind)
                if field.init
            ]
        else:
            # `__required_keys__` overlooks these two in string annotations.
            marks = {typing.Required: True, typing.NotRequired: False}
            fields = [
                _Field(name, hint, marks.get(typing.get_origin(hint), name in kind.__required_keys__))
                for name, hint in hints.items()
            ]
        description, descriptions = parse_docstring(_docstring(kind))
        schema = self.of_fields(fields, descriptions, where) | {"additionalProperties": False}
        return schema | ({"description": description} if description else {})

    def of_type(self, annotation: Any, where: str) -> _Schema:
        origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if origin in (Any, object, _ABSENT):
            return {}
        if origin is Annotated:
            return functools.reduce(_annotated, arguments[1:], self.of_type(arguments[0], where))
        if origin in (typing.Required, typing.NotRequired):
            return self.of_type(arguments[0], where)
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": [self.of_type(argument, where) for argument in arguments]}
        if origin is Literal:
            return _listing(arguments, where)
        if isinstance(origin, typing.NewType):
            return self.of_type(origin.__supertype__, where)
        if type(origin).__name__ == "TypeAliasType" and not arguments:
            return self._reference(origin, lambda: self.of_type(origin.__value__, where))
        if _has_fields(origin):
            return self._reference(origin, lambda: self.of_class(origin, where))
        if origin is None or isinstance(origin, type):
            return self._of_builtin(origin or types.NoneType, arguments, where)
        raise _indescribable(annotation, where)

    def finished(self, schema: _Schema) -> _Schema:
        """The schema with only the references that recursion needs, because many templates do not follow them."""
        kept: dict[str, _Schema] = {}

        def expand(value: Any, within: tuple[str, ...]) -> Any:
            if isinstance(value, list):
                return [expand(item, within) for item in value]
            if not isinstance(value, dict):
                return value
            expanded = {key: expand(item, within) for key, item in value.items()}
            # Pydantic's titles repeat the names, and its discriminators point at definitions.
            for key, kind in (("title", str), ("discriminator", dict)):
                if isinstance(value.get(key), kind) and {"type", "anyOf", "oneOf", "$ref"} & value.keys():
                    del expanded[key]
            if not isinstance(value.get("$ref"), str) or (name := value["$ref"].rpartition("/")[2]) in kept:
                return expanded
            if name in within:
                kept[name] = {}
                kept[name] = expand(self._definitions[name], ())
                return expanded
            del expanded["$ref"]
            return expand(self._definitions[name], (*within, name)) | expanded

        finished: _Schema = expand(schema, ())
        return finished | ({"$defs": kept} if kept else {})

    def _of_builtin(self, kind: type, arguments: tuple[Any, ...], where: str) -> _Schema:
        if issubclass(kind, enum.Enum):
            return _listing(kind, where)
        if kind in _TYPE_NAMES:
            return {"type": _TYPE_NAMES[kind]}
        if kind in _FORMATS:
            return {"type": "string", "format": _FORMATS[kind]}
        if issubclass(kind, pathlib.PurePath):
            return {"type": "string"}
        if issubclass(kind, Mapping):
            values = self.of_type(arguments[-1], where) if len(arguments) == 2 else {}
            return {"type": "object"} | ({"additionalProperties": values} if values else {})
        if kind is tuple and arguments and arguments[-1] is not ...:
            items = [self.of_type(argument, where) for argument in arguments]
            return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
        if kind in (list, tuple, set, frozenset) or (
            kind.__module__ == "collections.abc" and issubclass(kind, Iterable)
        ):
            return {"type": "array", "items": self.of_type(arguments[0], where) if arguments else {}}
        raise _indescribable(kind, where)

    def _of_model(self, model: Any, where: str) -> _Schema:
        # Two models may each have a definition of one name.
        prefix = f"{self._name(model)}."
        try:
            schema: _Schema = model.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        except Exception as error:  # Pydantic's own errors, which cannot be named without importing it.
            raise ArgumentError(f"{where}: {model.__name__} has no JSON Schema: {error}") from error
        self._definitions |= {prefix + name: definition for name, definition in schema.pop("$defs", {}).items()}
        return schema

    def _reference(self, kind: Any, define: Callable[[], _Schema]) -> _Schema:
        name = self._name(kind)
        if name not in self._definitions:
            self._definitions[name] = {}
            self._definitions[name] = define()
        return {"$ref": f"#/$defs/{name}"}

    def _name(self, kind: Any) -> str:
        is_taken = kind.__name__ in self._names.values()
        return self._names.setdefault(kind, f"{kind.__name__}{len(self._names) if is_taken else ''}")


def _annotated(schema: _Schema, note: Any) -> _Schema:
    """The schema with what one of `Annotated`'s extras says: a description, or bounds."""
    if isinstance(note, str):
        return schema | {"description": note}
    schema = functools.reduce(_annotated, getattr(note, "metadata", ()), schema)
    kinds = [branch.get("type") for branch in schema.get("anyOf", [schema])]
    unit = "Items" if "array" in kinds else "Properties" if "object" in kinds else "Length"
    keywords = _KEYWORDS | {"min_length": f"min{unit}", "max_length": f"max{unit}", "documentation": "description"}
    values = {keyword: getattr(note, attribute, None) for attribute, keyword in keywords.items()}
    return schema | {keyword: value for keyword, value in values.items() if isinstance(value, str | int | float)}


def _listing(members: Iterable[Any], where: str) -> _Schema:
    values = list(map(_as_data, members))
    if _ABSENT in values:
        raise ArgumentError(f"{where} lists a value that is not JSON data")
    kinds = {_TYPE_NAMES.get(type(value)) for value in values}
    return ({"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}) | {"enum": values}


def _as_data(value: Any) -> Any:
    """The value in JSON's types, or `_ABSENT`."""
    try:
        return json.loads(json.dumps(value.value if isinstance(value, enum.Enum) else value, allow_nan=False))
    except (TypeError, ValueError):
        return _ABSENT


def _indescribable(annotation: Any, where: str) -> ArgumentError:
    name = getattr(annotation, "__name__", annotation)
    return ArgumentError(f"{where} has the type {name}, which JSON cannot express; define this tool with a dict")
