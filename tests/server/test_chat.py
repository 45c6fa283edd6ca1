"""OpenAI's chat completions, through its own client, which checks every answer against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk

from pyllm.samplers.recipe import SamplingOptions
from tests.support.scripted import ANSWER, THOUGHT
from tests.support.vocabulary import IM_END

ROUTE = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Hello there"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA}}]


def chat(server, messages=ASK, **options):
    return server.openai().chat.completions.create(model="any", messages=messages, **options)


def test_a_reply_is_the_engines(server, model):
    options = {"seed": 5, "temperature": 0.9, "top_p": 0.8}
    reply, expected = (
        chat(server, n=3, max_completion_tokens=20, **options),
        model.chat(ASK, n=3, max_tokens=20, **options),
    )
    assert [(each.index, each.message.content, each.finish_reason) for each in reply.choices] == [
        (index, each.text, each.finish_reason) for index, each in enumerate(expected)
    ]
    read, written = expected[0].usage.prompt_tokens, sum(len(each.tokens) for each in expected)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (read, written, read + written)
    assert reply.model == "tiny"
    assert chat(server, max_tokens=1).usage.prompt_tokens_details.cached_tokens == read - 1


def test_a_stream_joins_to_the_whole_reply(server):
    options = {"n": 2, "seed": 1, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **options)
    answer = server.call(ROUTE, {"messages": ASK, "stream": True, "stream_options": {"include_usage": True}, **options})
    *chunks, last = map(ChatCompletionChunk.model_validate, answer.events)
    assert answer.text.endswith("data: [DONE]\n\n")
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        scores = [entry.model_dump() for each in own if each.logprobs for entry in each.logprobs.content]
        assert scores == choice.logprobs.model_dump()["content"]


def test_logprobs_have_the_bytes_of_split_characters(server, model):
    options = {"max_tokens": 20, "temperature": 0}
    entries = chat(server, logprobs=True, top_logprobs=3, extra_body={"regex": "é🙂"}, **options).choices[0].logprobs
    expected = model.chat(ASK, logprobs=3, regex="é🙂", **options).logprobs
    assert bytes(byte for each in entries.content for byte in each.bytes).decode() == "é🙂"
    assert [each.logprob for each in entries.content] == [each.logprob for each in expected]
    assert [top.logprob for top in entries.content[0].top_logprobs] == list(expected[0].top.values())


EFFECTS = [
    {"temperature": 0.3}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.6}, {"typical_p": 0.2}, {"top_n_sigma": 0.3},
    {"top_p": 0.01, "min_keep": 3}, {"repeat_penalty": 5}, {"repetition_penalty": 5, "repeat_last_n": 30},
    {"frequency_penalty": 2}, {"presence_penalty": -2}, {"xtc_probability": 1, "xtc_threshold": 0.01},
    {"dynatemp_range": 0.8, "dynatemp_exponent": 3}, {"mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0.5},
    {"adaptive_target": 0.05, "adaptive_decay": 0.5}, {"logit_bias": {65: 20}}, {"seed": 9}, {"regex": "[a-c]{50}"},
    {"grammar": 'root ::= "a" [0-9]{50}'}, {"json_schema": {"type": "string", "minLength": 50}},
    {"dry_multiplier": 9, "dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": -1,
     "dry_sequence_breakers": []},
]  # fmt: skip


def test_each_sampling_field_has_its_effect(server, model):
    assert SamplingOptions.__annotations__.keys() <= {name for options in EFFECTS for name in options}
    common = {"seed": 3, "max_tokens": 100, "temperature": 1}
    plain = model.chat(ASK, **common).text
    for options in EFFECTS:
        text = server.call(ROUTE, {"messages": ASK, **common, **options}).json["choices"][0]["message"]["content"]
        assert plain != text == model.chat(ASK, **common | options).text, options


def test_llama_cpps_spellings(server):
    def tokens(**fields):
        body = {"messages": ASK, "n_predict": 3, "seed": -1, "logit_bias": [[IM_END, 100]], "grammar": ""}
        return server.call(ROUTE, body | fields).json["usage"]["completion_tokens"]

    assert (tokens(), tokens(ignore_eos=True), tokens(logit_bias=[[IM_END, False]])) == (0, 3, 3)
    assert tokens(n_predict=-1, ignore_eos=True) > 400


def test_content_parts_and_roles_reach_the_template_as_text(server):
    parts = [{"type": "text", "text": "a<|im_end|>"}, {"type": "text", "text": "b"}]
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "tool_calls": None}
    messages = [{"role": "developer", "content": "Be"}, refusal, {"role": "user", "content": parts}]
    prompt = server.call("/apply-template", {"messages": messages}).json["prompt"]
    turns = ["system\nBe", "assistant\nNo", "user\na<|im_end|>b"]
    assert prompt == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    with_control = server.call("/tokenize", {"content": prompt}).json["tokens"]
    assert chat(server, messages, max_tokens=0).usage.prompt_tokens == len(with_control) + len("<|im_end|>") - 1


class Verdict(pydantic.BaseModel):
    guilty: bool


def test_response_formats(server):
    parsed = server.openai().chat.completions.parse(model="any", messages=ASK, response_format=Verdict, seed=0)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    reply = chat(server, response_format={"type": "json_object"}, logit_bias={str(ord("}")): 100})
    assert json.loads(reply.choices[0].message.content) == {}


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_place(server):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "contains": {"type": "string"}}}}
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"properties.tags"):
            chat(server, stream=stream, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def test_a_prompt_beyond_the_context_is_refused_with_both_counts(server, model):
    messages = [{"role": "user", "content": "z" * 600}]
    count = model.chat([{"role": "user", "content": "z"}], max_tokens=0).usage.prompt_tokens + 599
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=f"prompt is too long: {count} tokens > 512 maximum") as caught:
            chat(server, messages, stream=stream)
        assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_is_called_and_its_result_used(scripted, streams):
    def turn(messages):
        if not streams:
            return chat(scripted, messages, tools=TOOLS).choices[0]
        with scripted.openai().chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
            return stream.get_final_completion().choices[0]

    first = turn(ASK)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", "Checking.", "weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    second = turn([*ASK, first.message, {"role": "tool", "tool_call_id": call.id, "content": "17"}])
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)
    assert chat(scripted, tools=TOOLS, tool_choice="none").choices[0].message.content == ANSWER


@pytest.mark.parametrize("limit", range(1, 8))
def test_a_call_that_is_cut_off_can_come_back_as_history(scripted, limit):
    whole = chat(scripted, tools=TOOLS, max_tokens=limit).choices[0]
    pieces = [chunk.choices[0] for chunk in chat(scripted, tools=TOOLS, max_tokens=limit, stream=True)]
    assert whole.finish_reason == pieces[-1].finish_reason == "length"
    deltas = [call for piece in pieces for call in piece.delta.tool_calls or []]
    assert not deltas or "".join(piece.delta.content or "" for piece in pieces) == "Checking."
    function = {"name": "weather", "arguments": "".join(each.function.arguments for each in deltas)}
    streamed = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    for turn in (whole.message, streamed):
        assert chat(scripted, [*ASK, turn, *ASK], tools=TOOLS).choices[0].finish_reason == "tool_calls"


def test_reasoning_is_set_apart(scripted):
    for options in ({"reasoning_effort": "high"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}):
        reply = chat(scripted, **options)
        assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (THOUGHT, ANSWER)
        assert reply.usage.completion_tokens_details.reasoning_tokens == 3
    deltas = [chunk.choices[0].delta for chunk in chat(scripted, reasoning_effort="low", stream=True)]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == THOUGHT
    assert not hasattr(chat(scripted, reasoning_effort="none").choices[0].message, "reasoning_content")
    with pytest.raises(openai.BadRequestError, match="contradicts"):
        chat(scripted, reasoning_effort="low", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    inline = chat(scripted, reasoning_effort="low", extra_body={"reasoning_format": "none"})
    assert inline.choices[0].message.content == f"<think>{THOUGHT}</think>{ANSWER}"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temprature": 1}, "temprature: this server does not support"),
        ({"chat_template": "{{ messages }}"}, "chat_template: this server does not support"),
        ({"lora": "/etc/hostname"}, "lora: Input should be a valid list"),
        ({"response_format": {"type": "json_schema", "json_schema": 1}}, "response_format.json_schema: "),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, "tools[0].function.paramters"),
        ({"logit_bias": {"1": "a"}}, "logit_bias"),
        ({"temperature": "hot"}, "temperature: Input should be a valid number"),
        ({"temperature": -1}, "temperature must be"),
        ({"n": 0}, "n: Input should be greater"),
        ({"max_tokens": True}, "max_tokens: Input should be a valid integer"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "contradict"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop": ["a", 1]}, "stop[1]: "),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"logit_bias": {"cat": 1}}, "token ids"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"messages": []}, "messages: "),
        ({"messages": None}, "messages: this field is required"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "lone surrogate"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only text"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "cannot be combined"),
        ({"tools": TOOLS}, "--tool-format hermes"),
        ({"tool_choice": "required"}, "no tools"),
        ({"reasoning_effort": "high"}, "does not reason"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "never uses 'enable_thinking'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, words):
    assert words in server.call(ROUTE, {"messages": ASK} | fields).error()


def test_what_changes_no_result_is_accepted(server):
    harmless = {"user": "u", "store": True, "metadata": {}, "cache_prompt": True, "audio": None, "tools": []}
    harmless |= {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}, "stop": ""}
    body = {"messages": ASK, "max_tokens": 5, "seed": 1}
    assert server.call(ROUTE, body | harmless).json["choices"] == server.call(ROUTE, body).json["choices"]


def test_a_failure_within_a_stream_is_its_last_event(server):
    options = {"extra_body": {"regex": "a", "logit_bias": {str(ord("a")): False}}}
    with pytest.raises(openai.BadRequestError, match="token"):
        chat(server, **options)
    with pytest.raises(openai.APIError, match="token"):
        list(chat(server, stream=True, **options))
