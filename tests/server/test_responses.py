"""OpenAI's responses, through its own client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.support.scripted import ANSWER, THOUGHT

ROUTE = "/v1/responses"
ASK = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}]


@pytest.fixture(params=["whole", "stream"])
def respond(request):
    def respond(server, **options):
        responses = server.openai().responses
        if request.param == "whole":
            return responses.create(model="any", **options)
        return list(responses.create(model="any", stream=True, **options))[-1].response

    return respond


def test_a_response_is_the_engines(server, model, respond):
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hel"}, {"type": "input_text", "text": "lo"}]}]
    expected = model.chat([{"role": "system", "content": "Be"}, *ASK], max_tokens=12, temperature=0, logprobs=2)
    for given in ("Hello", parts):
        response = respond(server, input=given, instructions="Be", max_output_tokens=12, temperature=0, top_logprobs=2)
        assert (response.output_text, response.status, response.instructions) == (expected.text, "incomplete", "Be")
        assert (response.incomplete_details.reason, response.output[0].status) == ("max_output_tokens", "incomplete")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 12)
        scores = [each.logprob for each in response.output[0].content[0].logprobs]
        assert scores == [each.logprob for each in expected.logprobs]


def test_a_tool_is_called_and_its_result_used(scripted, respond):
    first = respond(scripted, input=ASK, tools=TOOLS)
    _, call = first.output
    assert (first.status, first.output_text, call.name) == ("completed", "Checking.", "weather")
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17"}
    second = respond(scripted, input=[*ASK, *first.output, result], tools=TOOLS)
    assert second.output_text == ANSWER

    turn = {"role": "assistant", "content": "Checking.", "tool_calls": [{"id": "a", "function": call.model_dump()}]}
    body = {"messages": [*ASK, turn, {"role": "tool", "tool_call_id": "a", "content": "17"}], "tools": TOOLS}
    assert second.usage.input_tokens == scripted.call("/v1/chat/completions", body).json["usage"]["prompt_tokens"]


def test_a_call_that_is_cut_off_is_text(scripted, respond):
    first = respond(scripted, input=ASK, tools=TOOLS, max_output_tokens=5)
    assert (first.status, [item.type for item in first.output]) == ("incomplete", ["message"])
    assert first.output_text.endswith('"Par')
    assert respond(scripted, input=[*ASK, *first.output, *ASK], tools=TOOLS).status == "completed"


def test_reasoning_is_an_item_and_can_come_back(scripted, respond):
    first = respond(scripted, input=ASK, reasoning={"effort": "low"})
    assert (first.output[0].content[0].text, first.output_text) == (THOUGHT, ANSWER)
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    counts = [respond(scripted, input=[*ASK, *first.output[start:], *ASK]).usage.input_tokens for start in (0, 1)]
    assert counts[0] == counts[1] + 4


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"reasoning": {"effort": "high"}}])
def test_events_are_numbered_typed_and_add_up(scripted, options):
    answer = scripted.call(ROUTE, {"input": "Hello", "stream": True, **options})
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, answer.events))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [line[7:] for line in answer.text.splitlines() if line.startswith("event: ")] == [e.type for e in events]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for item in events[-1].response.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    with scripted.openai().responses.stream(model="any", input="Hello", **options) as stream:
        assert stream.get_final_response().output_text == events[-1].response.output_text


class Verdict(pydantic.BaseModel):
    guilty: bool


def test_text_formats(server):
    response = server.openai().responses.parse(model="any", input="Hello", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_a_failure_within_a_stream_ends_the_response(server):
    extra = {"regex": "a", "logit_bias": {str(ord("a")): False}}
    *_, last = server.openai().responses.create(model="any", input="Hello", stream=True, extra_body=extra)
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"background": True}, "stores nothing"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "file:///a"}]}]}, "input_file"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.openai().responses.create(model="any", **{"input": "Hello"} | options)


def test_a_call_in_a_namespace_says_which(scripted, respond):
    (opener,) = scripted.call("/tokenize", {"content": "<tool_call>"}).json["tokens"]
    tools = [{"type": "namespace", "name": "home", "description": "", "tools": [{"type": "function", "name": "clock"}]}]
    eager = {"logit_bias": {str(opener): 10, str(ord("}")): 5}}
    (call,) = respond(scripted, input=ASK, tools=tools, tool_choice="required", temperature=0, extra_body=eager).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("home", "clock", {})
    history = [*ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": "12:00"}]
    assert respond(scripted, input=history, tools=tools).output_text == ANSWER
