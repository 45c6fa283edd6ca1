"""What all built-in samplers share."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias, dataclass_transform

from pyllm import arguments
from pyllm.errors import ArgumentError
from pyllm.text import Tokenizer

Description: TypeAlias = dict[str, Any]
"""A sampler as the core takes it."""


class Vocabulary(NamedTuple):
    """What a chain chooses among."""

    size: int
    tokenizer: Tokenizer | None
    starts_text: bool = True
    """The chosen tokens do not continue a prompt's text, so a space at their start may be dropped."""

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ArgumentError(f"{what} needs a model with a vocabulary, or SamplerChain(tokenizer=...)")
        return self.tokenizer


def parameter(
    check: Callable[..., Any], *bounds: float, default: Any = dataclasses.MISSING, kw_only: bool = False
) -> Any:
    """A field that `check(name, value, *bounds)` vets and tidies."""
    metadata = {"check": lambda name, value: check(name, value, *bounds)}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def seed(name: str, value: object) -> int | None:
    return None if value is None else arguments.integer(name, value, 0, 2**64 - 1)


def count_or_all(name: str, value: object) -> int:
    """-1 stands for no limit."""
    return min(arguments.integer(name, value, -1, 2**63), arguments.LARGEST_LENGTH)


@dataclass_transform(frozen_default=True, field_specifiers=(parameter,))
class Sampler:
    """The parameters of a built-in sampler. They never change: a chain holds all the state."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _follows_history: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("pyllm."):
            raise ArgumentError("samplers cannot be subclassed: a sampler of your own is a function of the logits")
        dataclasses.dataclass(cls, frozen=True, repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["check"](f"{type(self).__name__}.{field.name}", getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = (f"{field.name}={reprlib.repr(value)}" for field, value in values if value != field.default)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _describe(self, vocabulary: Vocabulary) -> Description:
        raise ArgumentError(f"{type(self).__name__} is only a base class")
