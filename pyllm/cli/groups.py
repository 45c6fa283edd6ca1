"""Lets commands share options, by taking dataclasses of them as parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs to see it: with each dataclass parameter replaced by its fields."""

    def call(**values: Any) -> None:
        _assemble(command, values)

    parameters = list(_leaves(command))
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call.__dict__["__signature__"] = inspect.Signature(parameters)
    return call


def _leaves(target: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(target).parameters.values():
        if _is_group(parameter):
            yield from _leaves(parameter.annotation)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _assemble(target: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(target).parameters.values()
    return target(
        **{
            parameter.name: _assemble(parameter.annotation, values) if _is_group(parameter) else values[parameter.name]
            for parameter in parameters
        }
    )


def _is_group(parameter: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(parameter.annotation)
