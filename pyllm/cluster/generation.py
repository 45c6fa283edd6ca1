"""Generation for a batch of rows, each with its own options and seed."""

import asyncio
import hashlib
import json
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from pyllm import Completion, Model, arguments
from pyllm.cluster.tasks import LoraSources, Result, Row, Task, is_absent
from pyllm.engine.generate_options import ChatOptions, ReplyOptions, among, no_such_option
from pyllm.errors import ArgumentError, Error, TemplateError, UnsupportedError
from pyllm.text.chat import Chat

_LOGPROB = [("token", pa.int32()), ("logprob", pa.float64())]
_OUTPUTS = pa.schema(
    {
        "generated_text": pa.string(),
        "generated_tokens": pa.list_(pa.int32()),
        "generated_logprobs": pa.list_(pa.struct([*_LOGPROB, ("top", pa.list_(pa.struct(_LOGPROB)))])),
        "reasoning": pa.string(),
        "tool_calls": pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()})),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int32(),
        "completion_tokens": pa.int32(),
        "sampling_seed": pa.uint64(),
    }
)

_OPTIONS = {*ChatOptions.__annotations__, "n"} - {"progress"}
_OF_THE_JOB = {"lora", "sampler", "draft", "on_eval", "eval_names"}
_WITHOUT_COLUMN = {"n": "repeat the row, which gets another seed each time", "prompt_logprobs": "call Model.generate"}
# Tables hold these more easily as JSON text.
_STRUCTURED = {"messages", "tools", "template_args", "logit_bias"}


class Generation(Task):
    def __init__(
        self,
        *,
        column: str | None = None,
        chat: bool = False,
        system: str | None = None,
        row_options: bool = True,
        prefix: str = "",
        batch_rows: int = 64,
        lora: LoraSources = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        inputs = ["prompt", "messages"] if column is None else [column]
        super().__init__(inputs, _OUTPUTS, prefix=prefix, batch_rows=batch_rows, lora=lora)
        self._system, self._chats = _checked_system(system), arguments.flag("chat", chat) or system is not None
        self._row_options = {*_OPTIONS, "system"} - self.fields if arguments.flag("row_options", row_options) else set()
        self.fields |= self._row_options
        # It is drawn here, so that every worker and every retry has the same.
        self._seed = secrets.randbits(64) if seed is None else arguments.integer("seed", seed, 0, 2**64 - 1)
        self._options = _supported({name: value for name, value in options.items() if value is not None})
        if self._options.get("draft", "ngram") != "ngram":
            raise UnsupportedError('a job takes only draft="ngram"')
        for name in options.keys() - _OPTIONS:  # The values depend on the model, so the workers check those.
            raise ArgumentError(no_such_option(name))

    def _try_options(self, model: Model) -> None:
        options: dict[str, Any] = self._options | {"seed": 0, "lora": self._adapters}
        of_chat = among(ReplyOptions, options)
        # A stream is checked at once, and computes nothing until it is read.
        model.generate([0], stream=True, **{name: options[name] for name in options.keys() - of_chat.keys()})
        if self._chats or of_chat:
            self._try_chatting(model, of_chat)

    def _try_chatting(self, model: Model, options: Mapping[str, Any]) -> None:
        # These make sense only with a row's own messages, or its own tools.
        left_out = {"continue_final_message"} | (set() if "tools" in options else {"tool_choice"})
        tried = {name: value for name, value in options.items() if name not in left_out}
        if "chat_template" in options:
            Chat(model.tokenizer, options["chat_template"], None, None, parse_special=False)
        try:
            model.chat([{"role": "user", "content": "Hi"}], stream=True, max_tokens=0, **tried)
        except TemplateError:
            if self._chats:  # Otherwise rows bring their own messages, which may be as the template demands.
                raise

    def _compute(self, model: Model, rows: Sequence[Row]) -> list[Result]:
        async def together() -> list[Result]:
            return await asyncio.gather(*(self._answer(model, row) for row in rows))

        return asyncio.run(together())

    async def _answer(self, model: Model, row: Row) -> Result:
        try:
            fields = {name: value for name, value in row.fields.items() if not is_absent(value)}
            options = {"seed": self._seed_of(row), **self._options, **self._options_of(fields), "lora": self._adapters}
            given, is_chat = self._input_of(fields, _checked_system(options.pop("system", self._system)))
            completion = await (model.achat(given, **options) if is_chat else model.agenerate(given, **options))
        except Error as error:
            return error
        return _columns(completion) | {"sampling_seed": options["seed"]}

    def _seed_of(self, row: Row) -> int:
        """It has 53 bits, so that readers of JSON that have only floats keep it."""
        return int.from_bytes(hashlib.sha256(f"{self._seed} {row.key}".encode()).digest()[:8]) >> 11

    def _options_of(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        names = [name for name in fields.keys() & self._row_options if fields[name] != ""]  # An empty cell.
        options = {name: _decoded(name, fields[name]) for name in names}
        for name in options.keys() & _OF_THE_JOB:
            raise ArgumentError(f"{name} is an option of the whole job, and not of a row")
        if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are strings.
            options["logit_bias"] = {_token(key): bias for key, bias in biases.items()}
        return _supported(options)

    def _input_of(self, fields: Mapping[str, Any], system: str | None) -> tuple[Any, bool]:
        """A prompt or messages, and whether it is the latter."""
        names = [name for name in self.inputs if name in fields]
        names = [name for name in names if fields[name] not in ("", [])] or names[:1]
        chats = self._chats or system is not None
        if len(names) != 1:
            found = f"both {' and '.join(map(repr, names))}" if names else f"no {' or '.join(map(repr, self.inputs))}"
            raise ArgumentError(f"the row has {found}")
        name, given = names[0], _decoded(names[0], fields[names[0]])
        if isinstance(given, list) and given and all(isinstance(entry, dict) for entry in given):
            messages = given
        elif name == "messages":
            raise ArgumentError(
                f"messages must be a list of objects with a role and content, not {reprlib.repr(given)}"
            )
        elif chats and isinstance(given, str):
            messages = [{"role": "user", "content": given}]
        elif not chats and (isinstance(given, str) or _are_ids(given)):
            return given, False
        else:
            kinds = "text or messages" if chats else "text, token ids or messages"
            raise ArgumentError(f"{name} must be {kinds}, not {reprlib.repr(given)}")
        if system is not None and messages[0].get("role") != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return messages, True


def _checked_system(system: object) -> str | None:
    if not isinstance(system, str | None):
        raise ArgumentError(f"system must be a string, not {reprlib.repr(system)}")
    return system


def _supported(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("n") == 1:
        del options["n"]
    for name in options.keys() & _WITHOUT_COLUMN.keys():
        raise UnsupportedError(f"a row of results has no place for {name}: {_WITHOUT_COLUMN[name]}")
    return options


def _decoded(name: str, value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # pandas turns a column of integers with gaps into floats.
    if name not in _STRUCTURED or not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ArgumentError(f"{name} is text, and not valid JSON: {reprlib.repr(value)}") from None


def _token(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 10 else key


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(entry) is int for entry in value)


def _columns(completion: Completion) -> dict[str, Any]:
    logprobs = [
        {"token": each.token, "logprob": each.logprob, "top": list(each.top.items())}
        for each in completion.logprobs or ()
    ]
    return {
        "generated_text": completion.text,
        "generated_tokens": completion.tokens,
        "generated_logprobs": None if completion.logprobs is None else logprobs,
        "reasoning": completion.reasoning,
        # Their ids are random, so a retry would change them.
        "tool_calls": [call.to_dict()["function"] for call in completion.tool_calls],
        "finish_reason": completion.finish_reason,
        "prompt_tokens": completion.usage.prompt_tokens,
        "completion_tokens": completion.usage.completion_tokens,
    }
