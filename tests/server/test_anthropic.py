"""Anthropic's messages, through its own client."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tests.support.scripted import ANSWER, THOUGHT

ASK = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}]


@pytest.fixture(params=["whole", "stream"])
def reply(request):
    def reply(server, messages=ASK, max_tokens=50, **options):
        client = server.anthropic().messages
        if request.param == "whole":
            return client.create(model="any", messages=messages, max_tokens=max_tokens, **options)
        with client.stream(model="any", messages=messages, max_tokens=max_tokens, **options) as stream:
            return stream.get_final_message()

    return reply


def test_a_message_is_the_engines(server, model, reply):
    system = [{"type": "text", "text": "Be", "cache_control": {"type": "ephemeral"}}]
    expected = model.chat([{"role": "system", "content": "Be"}, *ASK], max_tokens=12, temperature=0)
    message = reply(server, max_tokens=12, system=system, extra_body={"temperature": 0})
    assert ([block.text for block in message.content], message.stop_reason) == ([expected.text], "max_tokens")
    usage, count = message.usage, server.anthropic().messages.count_tokens(model="any", messages=ASK, system=system)
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.usage.prompt_tokens == count.input_tokens
    assert usage.output_tokens == 12


def test_the_assistants_last_message_is_continued(server, model, reply):
    messages = [*ASK, {"role": "assistant", "content": "Well"}]
    expected = model.chat(messages, max_tokens=9, temperature=0, continue_final_message=True)
    assert reply(server, messages, 9, extra_body={"temperature": 0}).content[0].text == expected.text


def test_why_it_stopped(server, scripted, reply):
    assert (reply(scripted).stop_reason, reply(scripted).stop_sequence) == ("end_turn", None)
    message = reply(scripted, stop_sequences=["never", "degrees", "7 d"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("It is 1", "stop_sequence", "7 d")
    assert reply(server, max_tokens=900, extra_body={"ignore_eos": True}).stop_reason == "model_context_window_exceeded"


def test_a_tool_is_called_and_its_result_used(scripted, reply):
    first = reply(scripted, tools=TOOLS)
    text, call = first.content
    assert (first.stop_reason, text.text, call.name, call.input) == (
        "tool_use",
        "Checking.",
        "weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "17"}]}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert reply(scripted, history, tools=TOOLS).content[0].text == ANSWER
    assert reply(scripted, tools=TOOLS, tool_choice={"type": "none"}).stop_reason == "end_turn"
    (opener,) = scripted.call("/tokenize", {"content": "<tool_call>"}).json["tokens"]
    clock, eager = (
        {"name": "clock", "input_schema": {}},
        {"logit_bias": {str(opener): 10, str(ord("}")): 5}, "temperature": 0},
    )
    for tools, choice in [([clock], {"type": "any"}), ([*TOOLS, clock], {"type": "tool", "name": "clock"})]:
        (call,) = reply(scripted, tools=tools, tool_choice=choice, extra_body=eager).content
        assert (call.name, call.input) == ("clock", {})


def test_a_call_that_is_cut_off_is_text(scripted, reply):
    first = reply(scripted, tools=TOOLS, max_tokens=5)
    assert (first.stop_reason, [block.type for block in first.content]) == ("max_tokens", ["text"])
    history = [*ASK, {"role": "assistant", "content": first.content}, *ASK]
    assert reply(scripted, history, tools=TOOLS).stop_reason == "tool_use"


def test_thinking_is_a_block_and_can_come_back(scripted, reply):
    first = reply(scripted, thinking={"type": "enabled", "budget_tokens": 1024})
    assert (first.content[0].thinking, first.content[1].text) == (THOUGHT, ANSWER)
    history = [*ASK, {"role": "assistant", "content": first.content}, *ASK]
    assert [block.type for block in reply(scripted, history, thinking={"type": "disabled"}).content] == ["text"]


def test_output_formats(server, reply):
    message = reply(server, output_config={"format": {"type": "json_schema", "schema": {"type": "boolean"}}})
    assert isinstance(json.loads(message.content[0].text), bool)


def test_the_list_of_models(server):
    assert [(each.id, each.max_input_tokens) for each in server.anthropic().models.list()] == [("tiny", 512)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"messages": [{"role": "user", "content": "z" * 600}]}, r"61\d tokens.*512"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": ""}]}]}, "cannot have"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, r"tools\[0\]"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "does not reason"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"items": {"not": {"const": 1}}}}}}, "items"),
        ({"max_tokens": None, "timeout": 60}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_anthropics_shape(server, reply, options, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as caught:
        reply(server, **options)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "invalid_request_error"


def test_the_clients_own_loop_of_tools(scripted):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Today's."""
        cities.append(city)
        return "17"

    runner = scripted.anthropic().beta.messages.tool_runner(model="any", messages=ASK, tools=[weather], max_tokens=50)
    assert (runner.until_done().content[0].text, cities) == (ANSWER, ["Paris"])


def test_adaptive_thinking_is_for_the_models_that_can(server, scripted, reply):
    edits = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}, "temperature": 0}
    options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "extra_body": edits}
    assert [reply(each, **options).content[0].type for each in (server, scripted)] == ["text", "thinking"]
