"""`Llama.create_chat_completion`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyllm
from pyllm.compat import chat_requests
from pyllm.compat.chat_formats import Jinja2ChatFormatter, format_of
from pyllm.compat.completions import Completions
from pyllm.compat.grammar import LlamaGrammar
from pyllm.compat.hooks import LogitsProcessor
from pyllm.compat.shapes import Envelope, Result, chat_logprobs, usage_of, with_content
from pyllm.errors import ArgumentError

# In the stream of a call that was asked for by name, every delta has all of these.
_BLANK_CALL = dict.fromkeys(["role", "content", "function_call", "tool_calls"])


class Chats(Completions):
    """A part of `Llama`."""

    chat_format: str | None
    chat_handler: Callable[..., Any] | None
    _chat_handlers: dict[str, Callable[..., Any]]

    def create_chat_completion(
        self,
        messages: Sequence[Mapping[str, Any]],
        functions: Sequence[Mapping[str, Any]] | None = None,
        function_call: str | Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        response_format: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
    ) -> Any:
        """Reply to messages. The result is a dict in OpenAI's shape or, with `stream`, an iterator of them."""
        given = {name: value for name, value in locals().items() if name != "self"}
        handler = self.chat_handler or self._chat_handlers.get(str(self.chat_format))
        if handler is None or isinstance(handler, Jinja2ChatFormatter):
            return self._chat(handler or self.chat_format, given)
        return handler(llama=self, **given)

    def create_chat_completion_openai_v1(self, *positional: Any, **named: Any) -> Any:
        """`create_chat_completion`, with results of the `openai` package's types."""
        from openai.types.chat import ChatCompletion, ChatCompletionChunk

        result = self.create_chat_completion(*positional, **named)
        if isinstance(result, dict):
            return ChatCompletion.model_validate(result)
        return map(ChatCompletionChunk.model_validate, result)

    def _chat(self, source: str | Jinja2ChatFormatter | None, keywords: Mapping[str, Any]) -> Any:
        """What a `ChatHandler` does."""
        given = {name: keywords.get(name, default) for name, default in _DEFAULTS.items()}
        variables = {name: value for name, value in keywords.items() if name not in _DEFAULTS}
        if given["top_logprobs"] and not given["logprobs"]:
            raise ArgumentError("top_logprobs would have no effect without logprobs=True")
        format = format_of(source, self._tokenizer)
        conversation, own, prompt = chat_requests.prepare(self._tokenizer, format, given, variables)
        given["grammar"] = chat_requests.grammar_of(given)
        options = self._generation_options(given, format.stop) | own
        options["logprobs"] = (given["top_logprobs"] or 0) if given["logprobs"] else None
        samplers = self._chain(prompt, given)
        self._begin(prompt)
        chunks = self._followed(prompt, self._memory.model.chat(conversation, stream=True, sampler=samplers, **options))

        kind = "chat.completion.chunk" if given["stream"] else "chat.completion"
        envelope = Envelope("chatcmpl", kind, self._name(given["model"]))
        if given["stream"]:
            blank = _BLANK_CALL if chat_requests.names_tool(own["tool_choice"]) else {}
            return self._deltas(with_content(chunks), envelope, blank, has_logprobs=bool(given["logprobs"]))
        (completion,) = [chunk.completion for chunk in chunks if chunk.completion]
        return self._reply(completion, envelope)

    def _reply(self, completion: pyllm.Completion, envelope: Envelope) -> Result:
        message = completion.message
        if calls := message.get("tool_calls"):
            message |= {"content": completion.text or None, "function_call": dict(calls[0]["function"])}
        logprobs = None if completion.logprobs is None else chat_logprobs(self.tokenizer_, completion.logprobs)
        usage = usage_of(completion.usage.prompt_tokens, completion.usage.completion_tokens)
        return envelope.around(logprobs, completion.finish_reason, message=message) | usage

    def _deltas(
        self, chunks: Iterable[pyllm.Chunk], envelope: Envelope, blank: Result, *, has_logprobs: bool
    ) -> Iterator[Result]:
        yield envelope.around(delta=blank | {"role": "assistant"})
        for chunk in chunks:
            if chunk.text or chunk.tool_calls or chunk.logprobs:
                logprobs = chat_logprobs(self.tokenizer_, chunk.logprobs) if has_logprobs else None
                yield envelope.around(logprobs, delta=blank | _delta(chunk))
            if chunk.finish_reason:
                yield envelope.around(None, chunk.finish_reason, delta=dict(blank))


_DEFAULTS = {
    name: None if parameter.default is parameter.empty else parameter.default
    for name, parameter in inspect.signature(Chats.create_chat_completion).parameters.items()
    if name != "self"
}


def _delta(chunk: pyllm.Chunk) -> Result:
    if not chunk.tool_calls:
        return {"content": chunk.text}
    calls = [
        {"index": each.index, "id": each.id, "type": "function", "function": _function([each])}
        for each in chunk.tool_calls
    ]
    first = [each for each in chunk.tool_calls if each.index == 0]
    delta = {"content": chunk.text, "function_call": first and _function(first), "tool_calls": calls}
    return {key: value for key, value in delta.items() if value}


def _function(pieces: Sequence[pyllm.ToolCallDelta]) -> Result:
    return {"name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)}
