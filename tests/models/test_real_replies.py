"""Real models under schemas, and with tools."""

import json
import os

import jsonschema
import pytest

import pyllm
from tests.support.schemas import SCHEMAS

# .ci/full asks for 8, which makes over 200 generations.
REPEATS = int(os.environ.get("PYLLM_TEST_REPEATS", "1"))


def test_hot_generations_keep_to_their_schemas(hub_model):
    model, finished = pyllm.load(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "q8_0"), []
    for case in SCHEMAS:
        messages = [{"role": "user", "content": f"Make up an example of: {case.name}. Answer in JSON."}]
        for seed in range(REPEATS):
            result = model.chat(messages, json_schema=case.schema, temperature=1.2, max_tokens=400, seed=seed)
            if result.finish_reason == "length":
                assert result.parsed is None
            else:
                jsonschema.validate(result.parsed, case.schema, format_checker=jsonschema.FormatChecker())
                assert result.parsed == json.loads(result.text)
            finished.append((case.bounded, result.finish_reason == "stop"))
    bounded = [has_finished for is_bounded, has_finished in finished if is_bounded]
    print(
        f"{sum(each for _, each in finished)} of {len(finished)} finished, and {sum(bounded)} of {len(bounded)} bounded"
    )
    assert sum(bounded) >= 0.95 * len(bounded)


def get_temperature(city: str) -> int:
    """Get the current temperature of a city, in degrees Celsius.

    Args:
        city: The name of the city.
    """
    return {"Lisbon": 37}[city]


@pytest.fixture(scope="module")
def granite(hub_model):
    with pyllm.load(hub_model("ibm-granite/granite-3.1-1b-a400m-instruct"), "q8_0") as model:
        yield model


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_granite_calls_a_tool_and_uses_its_result(granite, tool_choice):
    messages = [{"role": "user", "content": "What is the current temperature in Lisbon?"}]
    options = {"tools": [get_temperature], "temperature": 0, "max_tokens": 100}
    *chunks, last = granite.chat(messages, tool_choice=tool_choice, stream=True, **options)
    first = last.completion
    (call,) = first.tool_calls
    assert (first.finish_reason, call.name, call.arguments) == ("tool_calls", "get_temperature", {"city": "Lisbon"})
    assert (
        json.loads("".join(delta.arguments for chunk in (*chunks, last) for delta in chunk.tool_calls))
        == call.arguments
    )

    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": f"{get_temperature(**call.arguments)} degrees Celsius",
    }
    answer = granite.chat([*messages, first.message, result], **options)
    assert "37" in answer.text and (answer.finish_reason, answer.tool_calls) == ("stop", [])


def test_a_call_that_is_cut_off_is_no_call_and_can_go_back_as_history(granite):
    messages = [{"role": "user", "content": "What is the current temperature in Lisbon?"}]
    options = {"tools": [get_temperature], "temperature": 0, "tool_choice": "required"}
    length = len(granite.chat(messages, **options).tokens)
    cut = granite.chat(messages, max_tokens=length - 4, **options)
    assert (cut.finish_reason, cut.tool_calls) == ("length", [])
    assert granite.chat([*messages, cut.message, *messages], max_tokens=1, **options).finish_reason == "length"


def test_score_prefers_the_true_answer(granite):
    paris, rome = granite.score("The capital of France is", [" Paris", " Rome"])
    assert rome + 3 < paris < 0
