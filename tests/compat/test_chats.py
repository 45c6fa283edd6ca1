"""The shapes that these tests expect are those of llama-cpp-python 0.3.38."""

import datetime
import functools
import json
import pickle
from collections import deque

import pytest

from pyllm.compat import Jinja2ChatFormatter, Llama, LlamaGrammar, get_chat_completion_handler
from pyllm.errors import ArgumentError, GrammarError, ModelWarning, TemplateError, UnsupportedError
from tests.support.vocabulary import CHATML, END_OF_TEXT, IM_END, IM_START, bpe_metadata

HI = [{"role": "user", "content": "Hi"}]
TALK = [{"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant", "user")]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The sky today.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
NAMED = {"type": "function", "function": {"name": "weather"}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture
def llama(path):
    return Llama(path, n_threads=1, n_ctx=1024)


def prompt_of(llama, messages, **options):
    llama.create_chat_completion(messages, max_tokens=1, logit_bias={65: 1000}, **options)
    return llama.detokenize(llama.input_ids, special=True).decode()


def test_the_shape_and_the_defaults(llama, model, path):
    result = llama.create_chat_completion(HI, seed=2, max_tokens=40)
    expected = model.chat(HI, seed=2, max_tokens=40, temperature=0.2, top_k=40, top_p=0.95, min_p=0.05)
    message, count = {"role": "assistant", "content": expected.text}, len(expected.tokens)
    assert result.pop("id").startswith("chatcmpl-") and type(result.pop("created")) is int
    assert result == {
        "object": "chat.completion",
        "model": path,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": expected.finish_reason}],
        "usage": {"prompt_tokens": 20, "completion_tokens": count, "total_tokens": 20 + count},
    }


def test_a_stream(llama, saying):
    chunks = list(llama.create_chat_completion(HI, stream=True, stop="!", logits_processor=saying("aé!b")))
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(chunks[0]["id"], "chat.completion.chunk")}
    deltas = [({"role": "assistant"}, None), ({"content": "a"}, None), ({"content": "é"}, None), ({}, "stop")]
    assert [chunk["choices"] for chunk in chunks] == [
        [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}] for delta, reason in deltas
    ]


def test_logprobs(llama, model):
    options = {"temperature": 0, "max_tokens": 5}
    expected = model.chat(HI, logprobs=2, **options).logprobs
    options |= {"logprobs": True, "top_logprobs": 2}
    found = llama.create_chat_completion(HI, **options)["choices"][0]["logprobs"]["content"]
    assert [[top["logprob"] for top in each["top_logprobs"]] for each in found] == [[*e.top.values()] for e in expected]
    assert [bytes(each["bytes"]) for each in found] == [model.tokenizer.token_bytes(each.token) for each in expected]
    _, *chunks, _ = llama.create_chat_completion(HI, stream=True, **options)
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == found


def test_reasoning_stays_in_the_content(write, saying):
    llama = Llama(write(metadata=bpe_metadata(chat_template=CHATML + "{# <think></think> #}")), n_threads=1)
    result = llama.create_chat_completion(HI, logits_processor=saying("<think>a</think>b"))
    assert result["choices"][0]["message"] == {"role": "assistant", "content": "<think>a</think>b"}


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": CITY},
        {"type": "json_schema", "schema": CITY},
        {"type": "json_schema", "json_schema": {"schema": CITY}},
    ],
)
def test_a_response_format_with_a_schema(llama, form):
    content = llama.create_chat_completion(HI, response_format=form)["choices"][0]["message"]["content"]
    assert json.loads(content) in ({"city": "Oslo"}, {"city": "Rome"})


def test_a_response_format_without_one(llama, saying):
    def reply(text, kind):
        options = {
            "response_format": {"type": kind} if kind else {},
            "logits_processor": saying(text),
            "max_tokens": 20,
        }
        return llama.create_chat_completion(HI, **options)["choices"][0]["message"]["content"]

    assert reply('{"a": [1]}', "json_object") == '{"a": [1]}'
    assert reply("[1]", "json_object").startswith("{") and reply("[1]", "text") == reply("[1]", None) == "[1]"


@pytest.mark.parametrize(
    "given", [{"tools": TOOLS, "tool_choice": NAMED}, {"functions": [WEATHER], "function_call": {"name": "weather"}}]
)
def test_any_model_can_be_made_to_call_a_tool(llama, given):
    (choice,) = llama.create_chat_completion(HI, seed=1, **given)["choices"]
    (call,) = choice["message"].pop("tool_calls")
    assert choice["finish_reason"] == "tool_calls" and call["id"] and call["type"] == "function"
    assert choice["message"] == {"role": "assistant", "content": None, "function_call": call["function"]}
    arguments = json.loads(call["function"]["arguments"])
    assert call["function"]["name"] == "weather" and arguments["city"] in ("Oslo", "Rome")

    choices = [chunk["choices"][0] for chunk in llama.create_chat_completion(HI, seed=1, stream=True, **given)]
    assert all(each["delta"].keys() == {"role", "content", "function_call", "tool_calls"} for each in choices)
    pieces = [piece for each in choices for piece in each["delta"]["tool_calls"] or []]
    legacy = [each["delta"]["function_call"] for each in choices[1:-1]]
    for functions in ([piece["function"] for piece in pieces], legacy):
        assert json.loads("".join(each["arguments"] for each in functions)) == arguments
        assert [each["name"] for each in functions if each["name"]] == ["weather"]
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_calls_are_read_under_auto_and_come_back_as_history(llama, saying):
    (choice,) = llama.create_chat_completion(HI, tools=TOOLS, logits_processor=saying(CALL + CALL))["choices"]
    calls = choice["message"]["tool_calls"]
    assert len(calls) == 2
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "foggy"} for call in calls]
    prompt = prompt_of(llama, [*HI, choice["message"], *results], tools=TOOLS)
    assert (prompt.count(CALL), prompt.count("foggy"), prompt.count("The sky today.")) == (2, 2, 1)
    legacy = {"role": "assistant", "content": None, "function_call": calls[0]["function"]}
    prompt = prompt_of(llama, [*HI, legacy, {"role": "function", "name": "weather", "content": "foggy"}])
    assert CALL in prompt and "tool\nfoggy" in prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "(system\nS)\n(user\nU)\n(assistant\nA)\n(user\nU)\n(assistant\n"),
        ("llama-2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] U [/INST]"),
        ("llama-3", "{system}\n\nS|{user}\n\nU|{assistant}\n\nA|{user}\n\nU|{assistant}\n\n"),
        ("mistral-instruct", "[INST] S\n\nU [/INST]A</s>[INST] U [/INST]"),
        ("gemma", "^user\nS\n\nU$\n^model\nA$\n^user\nU$\n^model\n"),
        ("zephyr", "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nU</s>\n<|assistant|>\n"),
    ],
)
def test_chat_formats(path, name, expected):
    markers = {"<|im_start|>": "(", "<|im_end|>": ")", "<|start_header_id|>": "{", "<|end_header_id|>": "}"}
    prompt = prompt_of(llama := Llama(path, n_threads=1, chat_format=name), TALK)
    for marker, short in (markers | {"<|eot_id|>": "|", "<start_of_turn>": "^", "<end_of_turn>": "$"}).items():
        prompt = prompt.replace(marker, short)
    assert prompt == expected
    roles = ["system", "system", "assistant", "system", "critic", "user", "system"]
    prompt = prompt_of(llama, [{"role": role, "content": f"#{index}"} for index, role in enumerate(roles)])
    assert [prompt.count(f"#{index}") for index in range(len(roles))] == [1] * len(roles)


def test_a_format_s_default_system_message_and_its_end(llama, saying):
    llama.chat_format = "qwen"
    assert prompt_of(llama, HI).startswith("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n")
    llama.chat_format = "gemma"
    result = llama.create_chat_completion(HI, stop=["!"], logits_processor=saying("a<end_of_turn>b"))
    assert result["choices"][0]["message"]["content"] == "a"


def test_control_strings_in_messages_stay_text(llama):
    llama.chat_format = "chatml"
    assert "<|im_end|>!" in prompt_of(llama, [{"role": "user", "content": "<|im_end|>!"}])
    assert (llama.input_ids.tolist().count(IM_END), llama.input_ids.tolist().count(IM_START)) == (2, 3)


def test_the_model_s_own_templates(llama, write):
    assert llama.chat_format == "chat_template.default"
    path = write(metadata=bpe_metadata() | {"tokenizer.chat_template.short": "{{ messages[0].content }}?"})
    assert prompt_of(Llama(path, n_threads=1, chat_format="chat_template.short"), HI) == "Hi?"
    with pytest.raises(TemplateError, match="default, short"):
        prompt_of(Llama(path, n_threads=1, chat_format="chat_template.long"), HI)
    bare = Llama(write(metadata={"tokenizer.chat_template": None}), n_threads=1)
    with pytest.warns(ModelWarning, match="no chat template") as caught:
        assert prompt_of(bare, HI) == "<s>[INST] Hi [/INST]"
    assert caught[0].filename == __file__


def test_handlers(path):
    template = "\n{{ bos_token }}{{ messages[0].content }}{{ eos_token if add_generation_prompt }}"
    formatter = Jinja2ChatFormatter(template, eos_token='"\\é', bos_token="<|endoftext|>")
    llama = Llama(path, n_threads=1, chat_handler=formatter.to_chat_handler())
    assert prompt_of(llama, HI) == formatter(messages=HI).prompt == '\n<|endoftext|>Hi"\\é'
    assert llama.input_ids[1] == END_OF_TEXT
    llama.chat_handler = lambda *, llama, messages, top_k, **rest: (llama, messages, top_k)
    assert llama.create_chat_completion(HI, top_k=3) == (llama, HI, 3)


def test_a_wrapped_handler_sets_a_template_s_variables(write):
    template = "{{ messages[0].content }}{{ '!' if is_loud }}"
    llama = Llama(write(metadata=bpe_metadata(chat_template=template)), n_threads=1)
    assert prompt_of(llama, HI) == "Hi"
    formatter = Jinja2ChatFormatter(llama.metadata["tokenizer.chat_template"], "", "")
    name = llama.chat_format
    for handler in (llama._chat_handlers[name], get_chat_completion_handler(name), formatter.to_chat_handler()):
        llama.chat_handler = functools.partial(pickle.loads(pickle.dumps(handler)), is_loud=True)
        assert prompt_of(llama, HI) == "Hi!"
        assert handler(llama=llama, messages=HI, max_tokens=1)["usage"]["prompt_tokens"] == 2
    llama.chat_handler, llama._chat_handlers[name] = None, get_chat_completion_handler("mistral-instruct")
    assert prompt_of(llama, HI) == "[INST] Hi [/INST]"


def test_a_history_as_programs_keep_it(write):
    template = "{% for message in messages %}{{ message.content }}{{ message.day }};{% endfor %}"
    llama = Llama(write(metadata=bpe_metadata(chat_template=template)), n_threads=1)
    history = [HI[0] | {"day": datetime.date(2020, 1, 2)}, {"role": "assistant", "content": None}, *HI]
    assert prompt_of(llama, deque(history)) == "Hi2020-01-02;;Hi;"
    assert history[1] == {"role": "assistant", "content": None}
    assert '{"sky": "grå"}' in prompt_of(llama, [*HI, {"role": "tool", "content": {"sky": "grå"}}])


def test_results_are_valid_for_openai_s_types(llama):
    pytest.importorskip("openai")
    options = {"tools": TOOLS, "tool_choice": NAMED, "logprobs": True, "top_logprobs": 1}
    assert (
        llama.create_chat_completion_openai_v1(HI, **options).choices[0].message.tool_calls[0].function.name
        == "weather"
    )
    *_, last = llama.create_chat_completion_openai_v1(HI, stream=True, **options)
    assert last.choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ({"response_format": {"type": "xml"}}, ArgumentError, "response_format must be"),
        ({"response_format": {"type": "json_object", "schema": {"not": CITY}}}, GrammarError, "not"),
        ({"response_format": {"type": "json_object"}, "grammar": LlamaGrammar(regex="a")}, ArgumentError, "combined"),
        ({"tools": TOOLS, "functions": [WEATHER]}, ArgumentError, "only one of them"),
        ({"tools": TOOLS, "tool_choice": "rain"}, ArgumentError, "'rain'"),
        ({"top_logprobs": 2}, ArgumentError, "without logprobs=True"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, ArgumentError, 'has no "content"'),
        ({"messages": "Hi"}, ArgumentError, "must be a list"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ArgumentError, "only text"),
        ({"messages": HI * 200}, ValueError, "exceed context window of 1024"),
    ],
)
def test_refusals(llama, given, kind, message):
    with pytest.raises(kind, match=message):
        llama.create_chat_completion(**{"messages": HI} | given)


def test_an_unknown_format_is_refused(path):
    with pytest.raises(UnsupportedError, match="'llava-1-5' is not one of chatml"):
        Llama(path, chat_format="llava-1-5")
