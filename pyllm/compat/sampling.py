"""From llama-cpp-python's sampling arguments to a chain."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pyllm import arguments
from pyllm.compat.forms import as_share
from pyllm.compat.grammar import LlamaGrammar
from pyllm.compat.hooks import Ids, Logits
from pyllm.errors import ArgumentError, UnsupportedError
from pyllm.samplers.chain import Link
from pyllm.samplers.recipe import samplers_from

_PENALTIES = ("repeat_penalty", "frequency_penalty", "presence_penalty")
_SHARES = ("typical_p", "top_p", "min_p")


def built_in_samplers(given: Mapping[str, Any], temperature: float, last_n: int, seed: int) -> list[Link]:
    """The chain for the arguments of a call, without its Python functions. The model's recommendations play no part."""
    if given["tfs_z"] not in (None, 1):
        raise UnsupportedError("tail-free sampling is gone from llama.cpp too: leave tfs_z at 1, and use min_p")
    if given.get("penalize_nl") is False:
        raise UnsupportedError("penalties cannot spare the line break: leave penalize_nl at True")
    if given["repeat_penalty"] == 0:
        raise ArgumentError("repeat_penalty divides the logits, so it cannot be 0: it is 1 that turns it off")
    names = [*_PENALTIES, "logit_bias"]
    options: dict[str, Any] = {"repeat_penalty": 1, "repeat_last_n": last_n, "temperature": 1}
    # As in llama-cpp-python, filters and the temperature count only for plain sampling.
    if (temperature := arguments.number("temperature", temperature, -3e38)) == 0:
        options["temperature"] = 0
    elif temperature > 0 and given["mirostat_mode"]:
        options["mirostat"] = arguments.integer("mirostat_mode", given["mirostat_mode"], 0, 2)
        names += ["mirostat_tau", "mirostat_eta"]
    elif temperature > 0:
        options["temperature"] = temperature
        names += ["top_k", *_SHARES]
    for name in names:
        if (value := given.get(name)) is not None:
            options[name] = as_share(value) if name in _SHARES else value
    *others, chooser = samplers_from(options, {})
    seeded = dataclasses.replace(chooser, **{"seed": seed} if hasattr(chooser, "seed") else {})
    return [*_grammar(given["grammar"]), *others, seeded]


def functions(name: str, given: object) -> list[Callable[[Ids, Logits], Any]]:
    """The members of a `LogitsProcessorList` or a `StoppingCriteriaList`. A lone function will do too."""
    members: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, members)):
        raise ArgumentError(f"{name} must be a list of functions of (input_ids, logits), not {reprlib.repr(given)}")
    return members


def after_prompt(prompt: Sequence[int], function: Callable[[Ids, Logits], Any]) -> Link:
    """A sampler whose function sees the prompt too, which the chain's history leaves out for its penalties."""
    start = np.array(prompt, np.intc)

    def sampler(generated: Ids, logits: Logits) -> Any:
        return function(np.concatenate([start, generated], dtype=np.intc), logits)

    sampler.__name__ = getattr(function, "__name__", type(function).__name__)
    return sampler


def _grammar(given: object) -> list[Link]:
    if not isinstance(given, LlamaGrammar | None):
        raise ArgumentError(f"grammar must come from LlamaGrammar.from_string or its kin, not {reprlib.repr(given)}")
    return [] if given is None else [given._sampler]
