"""Constraints, reasoning and tools in generation."""

import json
import re

import pydantic
import pytest

from pyllm.engine import program
from pyllm.errors import GrammarError
from pyllm.samplers import Dist, Grammar, MirostatV2, Penalties

ASK = [{"role": "user", "content": "Describe a city."}]


class City(pydantic.BaseModel):
    model_config = {"extra": "forbid"}
    name: str = pydantic.Field(max_length=5)
    is_capital: bool


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"[a-c]{3}-é\d"}, r"[a-c]{3}-é\d"),
        ({"choices": ["yes", "yes!", "😀"]}, "yes|yes!|😀"),
        ({"grammar": 'root ::= "(" [xy]{1,4} ")"'}, r"\([xy]{1,4}\)"),
        ({"grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
    ],
)
def test_the_text_matches_on_every_route(model, options, pattern):
    for seed in range(5):
        results = [model.generate("a", seed=seed, **options), model.chat(ASK, seed=seed, top_k=1, **options)]
        results += model.generate(["a", "b"], sampler=[Grammar(**options), Dist(seed)])
        for result in results:
            assert re.fullmatch(pattern, result.text) and (result.finish_reason, result.parsed) == ("stop", None)


def test_parsed_is_the_value_or_the_instance(model):
    result = model.chat(ASK, json_schema=City, seed=1)
    assert result.parsed == City(**json.loads(result.text))
    *_, last = model.generate("a", json_schema=City.model_json_schema(), seed=1, stream=True)
    assert last.completion.parsed == json.loads(last.completion.text)


def test_output_that_was_cut_off_is_never_parsed(model):
    whole = model.generate("a", json_schema=City, seed=1)
    exact = model.generate("a", json_schema=City, seed=1, max_tokens=len(whole.tokens))
    assert (exact.finish_reason, exact.parsed) == ("stop", whole.parsed)
    for count in range(len(whole.tokens)):
        cut = model.generate("a", json_schema=City, seed=1, max_tokens=count)
        assert (cut.tokens, cut.finish_reason, cut.parsed) == (whole.tokens[:count], "length", None)
    # Here the part would be valid JSON.
    digits = {"type": "integer", "minimum": 1, "maximum": 999}
    nines = {"json_schema": digits, "logit_bias": {ord("9"): 100}}
    assert [model.generate("a", **nines, max_tokens=count).parsed for count in (2, 3)] == [None, 999]
    assert model.generate("a", **nines, stop="999").parsed is None


@pytest.mark.parametrize("links", [[Dist(1)], [Penalties(1.5), MirostatV2(1, 0.5, seed=1)]])
def test_forced_tokens_share_a_step_and_change_nothing(model, monkeypatch, links):
    steps, run = [], program.Program.run
    monkeypatch.setattr(program.Program, "run", lambda *arguments: steps.append(1) or run(*arguments))
    options = {"regex": "(answer: [a-z]{3}; ){5}"}
    forced, few = model.generate("a", sampler=links, **options), len(steps)
    stepwise = model.generate("a", sampler=[lambda logits: logits, *links], **options)
    assert forced.tokens == stepwise.tokens
    assert len(steps) - few == len(forced.tokens) > 2 * few


def test_a_bad_constraint_is_refused_before_the_stream_starts(model):
    for options in [{"json_schema": {"type": "array", "uniqueItems": True}}, {"regex": "("}, {"grammar": "root ::= x"}]:
        with pytest.raises(GrammarError):
            model.chat(ASK, stream=True, **options)
