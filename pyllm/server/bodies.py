"""The fields that requests share. A field either has its effect or is refused, and null means that it is absent."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request

from pyllm.engine.generate_options import among
from pyllm.samplers.recipe import SamplingOptions
from pyllm.server import wire
from pyllm.server.complaints import explained
from pyllm.server.failures import Failure
from pyllm.server.wire import Json

MOST_COMPLETIONS = 2048
"""In one request, and also the most texts to embed or rank."""

_MOST_FIELDS = 256
_QUICK_BYTES = 64 << 10  # A larger body is read on a thread.

_Item = TypeVar("_Item")
Many: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
"""A list that is checked only up to its first fault. Describing a million faults would hold up every other request."""

TopCount = Annotated[int, Field(ge=0, le=100)]
_Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[Many[_Stop], Field(max_length=64)]


class Fields(BaseModel):
    """A JSON object."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_FIELDS:
            raise Failure(f"an object of the body has {len(data)} fields, and the limit is {_MOST_FIELDS}")
        return {name: value for name, value in data.items() if value is not None}

    @classmethod
    async def of(cls, request: Request) -> Self:
        data = request.scope["pyllm.body"]
        return cls._read(data) if len(data) < _QUICK_BYTES else await asyncio.to_thread(cls._read, data)

    @classmethod
    def _read(cls, data: bytes) -> Self:
        value = wire.parse(data)
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise explained(error, value) from None


class Body(Fields):
    model: str | None = None
    # These say who calls, or steer a provider's billing, storage and caches. No result depends on them.
    user: str | None = None
    metadata: Json | None = None
    client_metadata: Json | None = None
    inference_geo: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool = False
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None
    cache_prompt: bool = True
    id_slot: int = -1


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Body):
    """With llama.cpp's fields for sampling, whose values the engine checks."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: Json | Many[list[Any]] | None = None
    ignore_eos: bool | None = None
    json_schema: Json | None = None
    grammar: str | None = None
    regex: str | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    min_keep: int | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Stops | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None

    # What llama.cpp's clients send with the values that ask for nothing.
    n_keep: Literal[0] = 0
    lora: Annotated[list[Any], Field(max_length=0)] | None = None
    post_sampling_probs: Literal[False] = False
    return_progress: Literal[False] = False
    return_tokens: Literal[False] = False
    timings_per_token: Literal[False] = False

    def options(self) -> Json:
        """Those of `Model.generate`. None leaves one at its default."""
        return among(SamplingOptions, vars(self)) | {
            "logit_bias": _biases(self.logit_bias) if self.logit_bias else None,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,
            "ignore_eos": self.ignore_eos,
            "json_schema": self.json_schema,
            "grammar": self.grammar or None,
            "regex": self.regex,
        }


class TextFormat(Fields):
    type: Literal["text"]

    def enforced(self) -> Json | None:
        return None


class ObjectFormat(Fields):
    type: Literal["json_object"]
    shape: Json = Field({"type": "object"}, alias="schema")

    def enforced(self) -> Json | None:
        return self.shape


class NamedSchema(Fields):
    """It is enforced whether it is strict or not."""

    shape: Json = Field({}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def enforced(self) -> Json | None:
        return self.shape


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def enforced(self) -> Json | None:
        return self.json_schema.shape


class Choosing(Generating):
    """What OpenAI's two kinds of completion share."""

    n: Annotated[int, Field(ge=1, le=MOST_COMPLETIONS)] = 1
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    n_predict: Annotated[int, Field(ge=-1)] | None = None
    n_probs: TopCount = 0
    stop: _Stop | Stops | None = None
    response_format: Annotated[TextFormat | ObjectFormat | SchemaFormat, Field(discriminator="type")] | None = None

    def options(self) -> Json:
        limit, stops = agreed(self.limits()), [self.stop] if isinstance(self.stop, str) else self.stop
        asked = self.response_format.enforced() if self.response_format else None
        return super().options() | {
            "n": self.n,
            "max_tokens": 2**63 if limit == -1 else limit,
            "stop": None if stops is None else [text for text in stops if text],
            "json_schema": agreed({"json_schema": self.json_schema, "response_format": asked}),
        }

    def limits(self) -> dict[str, int | None]:
        return {"max_tokens": self.max_tokens, "n_predict": self.n_predict}


def agreed(synonyms: Mapping[str, Any]) -> Any:
    """The value of whichever of some fields with one meaning are given."""
    given = {name: value for name, value in synonyms.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        raise Failure(f"{' and '.join(given)} contradict each other", param=next(iter(given)))
    return first


def _biases(given: dict[str, Any] | list[list[Any]]) -> dict[int, float]:
    """llama.cpp also takes a list of pairs, and false for a token that must not appear."""
    biases: dict[int, float] = {}
    for pair in given.items() if isinstance(given, dict) else given:
        token = str(pair[0]).removesuffix(".0") if len(pair) == 2 else ""
        if not token.isdecimal() or len(token) > 10:
            raise Failure('logit_bias must map token ids to numbers, such as {"42": -5}', param="logit_bias")
        biases[int(token)] = float("-inf") if pair[1] is False else pair[1]
    return biases
