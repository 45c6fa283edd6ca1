"""Constraints, reasoning and tools in generation."""

import json
import re

import numpy as np
import pydantic
import pytest

from pyllm import SamplerChain, Tokenizer
from pyllm.engine import program
from pyllm.errors import ArgumentError, GrammarError
from pyllm.samplers import Dist, Grammar, Greedy, MirostatV2, Penalties
from tests.support.vocabulary import CHATML, sentencepiece_metadata, write_vocabulary_gguf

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


def test_the_grammars_of_a_chain_apply_after_reasoning(model):
    def close_reasoning(tokens, logits):
        written = model.tokenizer.decode(tokens).encode().partition(b"<think>")[2]
        if len(written) < len(script := b"Hm.</think>"):
            logits[script[len(written)]] += 100

    grammars = [Grammar(regex="f.*"), Grammar(json_schema={"type": "boolean"})]
    result = model.chat(ASK, chat_template=CHATML + "<think>", sampler=[*grammars, close_reasoning, Greedy()])
    assert (result.reasoning, result.text, result.parsed) == ("Hm.", "false", False)
    with pytest.raises(ArgumentError, match="no answer for the constraint"):
        model.chat(ASK, tools=[{"name": "f"}], tool_choice="f", tool_format="hermes", sampler=[grammars[0], Greedy()])


def test_several_grammars_end_when_one_must_and_the_others_may(model):
    result = model.generate("a", max_tokens=1, regex="[ab]", sampler=[Grammar(regex="[b-z]+"), Dist()])
    assert (result.text, result.finish_reason) == ("b", "stop")


def test_forced_text_is_spelled_another_way_if_its_token_is_ruled_out(model):
    (hello,) = model.tokenizer.encode("Hello")
    assert model.generate("a", regex="Hello").tokens == [hello]
    assert model.generate("a", regex="Hello", logit_bias={hello: -np.inf}).text == "Hello"
    assert model.generate("a", regex="Hello", sampler=[Grammar(f"start: <[^{hello}]>+"), Dist()]).text == "Hello"


def test_any_failure_of_a_validator_is_typed_and_keeps_the_output(model):
    class Known(City):
        @pydantic.field_validator("name")
        def look_up(cls, name):
            return {}[name]

    text = model.generate("a", json_schema=City, seed=1).text
    with pytest.raises(GrammarError, match="KeyError") as caught:
        model.generate("a", json_schema=Known, seed=1)
    assert caught.value.args[0].endswith(text)


def test_a_grammar_that_joins_a_text_drops_no_space(tmp_path):
    tokenizer = Tokenizer.load(write_vocabulary_gguf(tmp_path / "spm.gguf", sentencepiece_metadata()))
    chain, logits = SamplerChain([Grammar(regex="the|or")], tokenizer=tokenizer), np.zeros(tokenizer.vocab_size)
    with pytest.raises(GrammarError):
        chain.accept(*tokenizer.encode("Hello"))
    chain.accept(the := tokenizer.encode("the")[0])
    chain[0] = Grammar(regex="the|or")
    assert the not in chain.candidates(logits).tokens
