"""The options of generation."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from pyllm import arguments
from pyllm._runtime import MAX_RANKED
from pyllm.engine.adapter import AdapterMix, Lora, parse_mix
from pyllm.engine.drafts import DraftSource
from pyllm.errors import ArgumentError
from pyllm.samplers import Grammar, SamplerChain
from pyllm.samplers.chain import Link
from pyllm.samplers.choosers import Chooser
from pyllm.samplers.recipe import SamplingOptions, samplers_from
from pyllm.text.replies.tools import ToolSource

if TYPE_CHECKING:
    from pyllm.engine.model import Model
    from pyllm.engine.observer import OnEval, Patterns
    from pyllm.text.grammar import Constraint

_DRAFT_TOKENS = 16


class UnmaskOptions(TypedDict, total=False):
    """The options that only models that unmask take. None means the default."""

    unmask_block: int | None
    """The tokens in a block."""
    unmask_steps: int | None
    """The most steps for a block. By default there is one for each token."""
    unmask_threshold: float | None
    """A step also keeps every proposal whose probability is above this."""


class ConstraintOptions(TypedDict, total=False):
    """The options that give the text a form. docs/structured.md describes each."""

    json_schema: Any
    json_whitespace: int | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None


class GenerateOptions(SamplingOptions, ConstraintOptions, UnmaskOptions, total=False):
    """The keyword options of `generate` and `chat`. None means the default. docs/generating.md describes each."""

    max_tokens: int | None
    sampler: SamplerChain | Sequence[Link] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    penalize_prompt: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    lora: Lora
    shift: bool | None
    shift_keep: int | None
    draft: Literal["ngram"] | Model | None
    draft_tokens: int | None
    progress: bool | None
    on_eval: OnEval | None
    eval_names: Patterns | None


class ReplyOptions(TypedDict, total=False):
    """The options that only `chat` takes. docs/text.md and docs/tools.md describe them."""

    chat_template: str | None
    template_args: Mapping[str, Any] | None
    continue_final_message: bool
    parse_special: bool
    tools: Sequence[ToolSource] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    tool_format: str | None
    reasoning_format: str | None


class ChatOptions(GenerateOptions, ReplyOptions, total=False):
    """The keyword options of `chat`."""


@dataclass(frozen=True)
class GenerateSettings:
    """Options, checked and with their defaults."""

    max_tokens: int
    samplers: Sequence[Link]
    """Up to the one that chooses. A constraint goes first, so that no filter can leave it nothing."""
    stop: str | Sequence[str]
    ignore_eos: bool
    penalizes_prompt: bool
    logprobs: int | None
    prompt_logprobs: int | None
    adapters: AdapterMix
    shifts: bool
    shift_keep: int | None
    draft: DraftSource | None
    draft_tokens: int
    progress: bool | None

    @staticmethod
    def parse(options: Mapping[str, Any], recommended: Mapping[str, Any]) -> GenerateSettings:
        for name in options.keys() - GenerateOptions.__annotations__.keys():
            raise ArgumentError(no_such_option(name))
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & UnmaskOptions.__annotations__.keys():
            raise ArgumentError(f"{name} is only for models that generate by unmasking")
        for name, switch in {"shift_keep": "shift", "draft_tokens": "draft"}.items():
            if name in given and given.get(switch, False) is False:
                raise ArgumentError(f"{name} would have no effect without {switch}")
        return GenerateSettings(
            max_tokens=min(
                arguments.integer("max_tokens", given.get("max_tokens", 2**63), 0, 2**63), arguments.LARGEST_LENGTH
            ),
            samplers=[*_grammar_of(given), *_seeded(_samplers(given, recommended), given.get("seed"))],
            stop=given.get("stop", ()),
            ignore_eos=arguments.flag("ignore_eos", given.get("ignore_eos", False)),
            penalizes_prompt=arguments.flag("penalize_prompt", given.get("penalize_prompt", True)),
            logprobs=_top_count("logprobs", given),
            prompt_logprobs=_top_count("prompt_logprobs", given),
            adapters=parse_mix(given.get("lora")),
            shifts=arguments.flag("shift", given.get("shift", False)),
            shift_keep=arguments.integer("shift_keep", given["shift_keep"]) if "shift_keep" in given else None,
            draft=given.get("draft"),
            draft_tokens=arguments.integer("draft_tokens", given.get("draft_tokens", _DRAFT_TOKENS)),
            progress=arguments.flag("progress", given["progress"]) if "progress" in given else None,
        )

    @property
    def constraints(self) -> list[Constraint]:
        return [link._constraint for link in self.samplers if isinstance(link, Grammar)]

    def links(self, constraints: Sequence[Constraint]) -> list[Link]:
        """The chain of one completion. The `constraints` take the places of its own, or go first if it has none."""
        grammars = map(Grammar, constraints)
        links = [next(grammars) if isinstance(link, Grammar) else link for link in self.samplers]
        if self.ignore_eos and constraints:
            raise ArgumentError("ignore_eos cannot go on past the end of a grammar")
        return [*grammars, *links]


def among(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a TypedDict has."""
    return {name: value for name, value in options.items() if name in kind.__annotations__}


def no_such_option(name: str) -> str:
    """What to say of an option that `generate` does not have."""
    if name in ReplyOptions.__annotations__:
        return f"{name} is an option of chat, and not of generate"
    near = difflib.get_close_matches(name, ChatOptions.__annotations__, 1)
    return f"there is no option named {name!r}" + (f"; the nearest is {near[0]}" if near else "")


def _grammar_of(given: Mapping[str, Any]) -> list[Link]:
    if not (options := among(ConstraintOptions, given)):
        return []
    from pyllm.text.grammar import Constraint

    return [Grammar(Constraint.of(**options))]


def _samplers(given: Mapping[str, Any], recommended: Mapping[str, Any]) -> Sequence[Link]:
    keywords = among(SamplingOptions, given)
    if "sampler" not in given:
        return samplers_from(keywords, recommended)
    for name in keywords:
        raise ArgumentError(f"{name} would have no effect, because sampler= gives the whole chain")
    if not isinstance(given["sampler"], SamplerChain | list | tuple):
        raise ArgumentError(f"sampler must be a SamplerChain or a list, not {reprlib.repr(given['sampler'])}")
    links = [slot.link for slot in SamplerChain(given["sampler"])._running()]
    if not links or not isinstance(links[-1], Chooser):
        raise ArgumentError("no sampler of the chain chooses a token: end it with Dist() or Greedy()")
    return links


def _seeded(links: Sequence[Any], seed: object) -> Sequence[Link]:
    """The call's seed goes to the random samplers that have none of their own."""
    if seed is None:
        return links
    seed = arguments.integer("seed", seed, 0, 2**64 - 1)
    seeds = {index: link.seed for index, link in enumerate(links) if not callable(link) and hasattr(link, "seed")}
    if seeds and not {None, seed} & {*seeds.values()}:
        raise ArgumentError("seed would have no effect, because the chain's samplers have seeds of their own")
    return [replace(link, seed=seed) if seeds.get(index, 0) is None else link for index, link in enumerate(links)]


def _top_count(name: str, given: Mapping[str, Any]) -> int | None:
    value = given.get(name, False)
    return (0 if value else None) if isinstance(value, bool) else arguments.integer(name, value, 0, MAX_RANKED)
