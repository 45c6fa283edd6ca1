"""The options of generation."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from pyllm import arguments
from pyllm.engine.adapter import Lora, Mix, parse_mix
from pyllm.errors import ArgumentError
from pyllm.formats import Metadata


class UnmaskOptions(TypedDict, total=False):
    """The options that only models that unmask take. None means the default."""

    unmask_block: int | None
    """The tokens in a block."""
    unmask_steps: int | None
    """The most steps for a block. By default there is one for each token."""
    unmask_threshold: float | None
    """A step also keeps every proposal whose probability is above this."""


class GenerateOptions(UnmaskOptions, total=False):
    """The keyword options of `generate` and `chat`. None means the default. docs/generating.md describes each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    lora: Lora


class ChatOptions(GenerateOptions, total=False):
    """The keyword options of `chat`: those of `generate`, and those of the template. docs/text.md describes these."""

    chat_template: str | None
    template_args: Mapping[str, Any] | None
    continue_final_message: bool
    parse_special: bool
    json_schema: None
    tools: None


# For models that recommend nothing, the settings that llama.cpp's users are used to.
_FALLBACK = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def recommended_sampling(metadata: Metadata, *, greedy: bool) -> dict[str, float]:
    """The model's own settings. If it gives any, the filters that it leaves out are off.

    If it gives none, `greedy` is for models that translate or summarize, where sampling only adds mistakes.
    """
    keys = metadata.scoped("general.sampling.")
    if not any(key in keys for key in ("temp", "top_k", "top_p", "min_p")):
        return _FALLBACK | ({"temperature": 0} if greedy else {})

    def share(key: str, default: float) -> float:
        if not 0 <= (value := keys.number(key, default)) <= 1:
            raise keys.invalid(key, "from 0 to 1")
        return value

    # Below zero, the first two mean what zero does.
    return {
        "temperature": max(keys.number("temp", 1.0), 0),
        "top_k": max(keys.integer("top_k", 0), 0),
        "top_p": share("top_p", 1.0),
        "min_p": share("min_p", 0.0),
    }


@dataclass(frozen=True)
class GenerateSettings:
    """Options, checked and with their defaults."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    adapters: Mix = ()

    @staticmethod
    def parse(options: Mapping[str, Any], recommended: Mapping[str, float]) -> "GenerateSettings":
        for name in options.keys() - GenerateOptions.__annotations__.keys():
            raise ArgumentError(f"there is no option named {name!r}")
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & UnmaskOptions.__annotations__.keys():
            raise ArgumentError(f"{name} is only for models that generate by unmasking")
        values: dict[str, Any] = {**recommended, **given}
        # A filter asks for sampling, even of a model that recommends none.
        if values["temperature"] == 0 and "temperature" not in given and given.keys() & _FALLBACK.keys():
            values["temperature"] = 1.0
        return GenerateSettings(
            max_tokens=min(
                arguments.integer("max_tokens", values.get("max_tokens", 2**63), 0, 2**63), arguments.LARGEST_LENGTH
            ),
            temperature=arguments.number("temperature", values["temperature"]),
            top_k=min(arguments.integer("top_k", values["top_k"], -1, 2**63), arguments.LARGEST_LENGTH),
            top_p=arguments.number("top_p", values["top_p"], 0, 1),
            min_p=arguments.number("min_p", values["min_p"], 0, 1),
            seed=arguments.integer("seed", values["seed"], 0, 2**64 - 1) if "seed" in values else None,
            stop=values.get("stop", ()),
            ignore_eos=arguments.flag("ignore_eos", values.get("ignore_eos", False)),
            adapters=parse_mix(values.get("lora")),
        )

    def choose_seed(self) -> int:
        return secrets.randbits(64) if self.seed is None else self.seed
