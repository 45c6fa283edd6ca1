"""The options that say how a reply's tokens are chosen. Their names are llama.cpp's."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from pyllm.cli.inputs import read_file
from pyllm.engine.generate_options import GenerateOptions
from pyllm.errors import ArgumentError

_BIAS = re.compile(r"(\d{1,10})(?:[=:]|(?=[+-]))(.+)", re.ASCII)


def _option(help: str, *names: str, **details: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Sampling", **details)


def _form_option(help: str, *names: str, **details: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Form", **details)


@dataclass(frozen=True)
class Samplers:
    """Those that are passed on as they are. What is left out follows the model's recommendation."""

    temperature: Annotated[float | None, _option("0 is greedy.", "--temperature", "--temp")] = None
    dynatemp_range: Annotated[float | None, _option("Let the entropy move the temperature by up to this.")] = None
    dynatemp_exponent: Annotated[float | None, _option("Its curve.", "--dynatemp-exp", "--dynatemp-exponent")] = None
    top_k: Annotated[int | None, _option("Keep this many of the likeliest tokens. 0: all.")] = None
    top_p: Annotated[float | None, _option("Keep the likeliest tokens, up to this total. 1: all.")] = None
    min_p: Annotated[float | None, _option("Drop tokens below this share of the likeliest. 0: none.")] = None
    typical_p: Annotated[
        float | None, _option("Keep typical tokens, up to this total.", "--typical", "--typical-p")
    ] = None
    top_n_sigma: Annotated[
        float | None, _option("Keep logits within as many deviations of the best.", "--top-n-sigma", "--top-nsigma")
    ] = None
    xtc_probability: Annotated[float | None, _option("How often to drop the likeliest tokens.")] = None
    xtc_threshold: Annotated[float | None, _option("The probability from which they count as that.")] = None
    min_keep: Annotated[int | None, _option("The fewest tokens that a filter leaves.")] = None
    repeat_penalty: Annotated[float | None, _option("Scale recent tokens' logits down by this. 1: off.")] = None
    frequency_penalty: Annotated[float | None, _option("Take this off for each recent use.")] = None
    presence_penalty: Annotated[float | None, _option("Take this off for any recent use.")] = None
    repeat_last_n: Annotated[int | None, _option("How many tokens count as recent. -1: all.")] = None
    dry_multiplier: Annotated[float | None, _option("Penalise tokens that extend a repeat. 0: off.")] = None
    dry_base: Annotated[float | None, _option("How fast that grows with the repeat.")] = None
    dry_allowed_length: Annotated[int | None, _option("The length of repeat from which it applies.")] = None
    dry_penalty_last_n: Annotated[int | None, _option("How far back to look for repeats. -1: all the way.")] = None
    mirostat: Annotated[int | None, _option("Steer the surprise, by version 1 or 2. 0: off.")] = None
    mirostat_tau: Annotated[float | None, _option("Its target, in bits.", "--mirostat-ent", "--mirostat-tau")] = None
    mirostat_eta: Annotated[float | None, _option("Its learning rate.", "--mirostat-lr", "--mirostat-eta")] = None
    adaptive_target: Annotated[float | None, _option("Prefer tokens of about this probability.")] = None
    adaptive_decay: Annotated[float | None, _option("How long it remembers its choices.")] = None


@dataclass(frozen=True)
class Form:
    """What the reply has to look like."""

    json_schema: Annotated[str | None, _form_option("A JSON schema. {}: any JSON.", "--json-schema", "-j")] = None
    json_schema_file: Annotated[Path | None, _form_option("A file of one.", "--json-schema-file", "-jf")] = None
    json_whitespace: Annotated[int | None, _form_option("The most between two JSON tokens.")] = None
    grammar: Annotated[str | None, _form_option("A GBNF or Lark grammar.")] = None
    grammar_file: Annotated[Path | None, _form_option("A file of one.")] = None
    regex: Annotated[str | None, _form_option("A regex for the whole reply.")] = None
    choice: Annotated[list[str] | None, _form_option("A possible reply. Repeatable.", metavar="TEXT")] = None

    def read(self) -> GenerateOptions:
        return {
            "json_schema": _text_or_file("--json-schema", self.json_schema, self.json_schema_file),
            "json_whitespace": self.json_whitespace,
            "grammar": _text_or_file("--grammar", self.grammar, self.grammar_file),
            "regex": self.regex,
            "choices": self.choice or None,
        }


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and until when."""

    samplers: Samplers
    form: Form
    max_tokens: Annotated[
        int, Option("--max-tokens", "--n-predict", "--predict", "-n", min=-2, help="A reply's limit. -1: none.")
    ] = -1
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the reply before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of the turn.")] = False
    context_shift: Annotated[
        bool, Option("--context-shift", help="When the context is full, drop old tokens and go on.")
    ] = False
    keep: Annotated[int | None, Option(min=0, help="The first tokens that a shift keeps. Default: the prompt.")] = None
    seed: Annotated[int, _option("-1: a fresh one.", "--seed", "-s", min=-1)] = -1
    logit_bias: Annotated[
        list[str] | None, _option("Such as 42+1 or 42-inf. Repeatable.", "--logit-bias", "-l", metavar="ID+BIAS")
    ] = None
    dry_sequence_breaker: Annotated[
        list[str] | None, _option('A text that ends a repeat, or "none". Repeatable.', metavar="TEXT")
    ] = None

    def read(self) -> GenerateOptions:
        return {
            **cast(GenerateOptions, dataclasses.asdict(self.samplers)),
            **self.form.read(),
            "max_tokens": None if self.max_tokens < 0 else self.max_tokens,
            "stop": self.stop or None,
            "ignore_eos": self.ignore_eos,
            "shift": self.context_shift,
            "shift_keep": self.keep,
            "seed": None if self.seed < 0 else self.seed,
            "logit_bias": _biases(self.logit_bias) if self.logit_bias else None,
            "dry_sequence_breakers": _breakers(self.dry_sequence_breaker) if self.dry_sequence_breaker else None,
        }


def _text_or_file(flag: str, text: str | None, file: Path | None) -> str | None:
    if text is not None and file is not None:
        raise ArgumentError(f"give either {flag} or {flag}-file")
    return read_file(file) if file else text


def _breakers(items: list[str]) -> list[str]:
    """A line's end is the usual breaker, and hard to type."""
    return [text.replace("\\n", "\n") for text in items if text != "none"]


def _biases(items: list[str]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for item in items:
        match = _BIAS.fullmatch(item.strip())
        try:
            token, bias = int(match[1] if match else ""), float(match[2] if match else "")
        except ValueError:
            raise ArgumentError(
                f"--logit-bias takes a token id and a signed number, such as 42+1, not {item!r}"
            ) from None
        biases[token] = biases.get(token, 0) + bias
    return biases
