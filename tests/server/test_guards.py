"""Who is let in, and what is too much."""

import contextlib
import copy
import json
import os
import random

import anthropic
import openai
import pytest

from pyllm.errors import ArgumentError
from tests.support.servers import serving

ROUTE, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 1}
KEYS = ["flag-secret", "file-secret", "variable-secret"]
AUTHORIZED = {"Authorization": f"Bearer {KEYS[0]}"}
SITE = "https://example.org"


@pytest.fixture(scope="module")
def guarded(folder):
    (folder / "keys.txt").write_text(f"\r\n{KEYS[1]} \r\n", encoding="utf-16")
    flags = ["--api-key", KEYS[0], "--api-key-file", folder / "keys.txt", "--allowed-host", "LLM.example"]
    flags += ["--allowed-origin", f"{SITE}/", "--max-body-bytes", 2000, "--max-schema-bytes", 100]
    with serving(folder / "tiny.gguf", *flags, variables={"PYLLM_API_KEY": KEYS[2]}) as server:
        yield server


def test_each_key_opens_it_and_none_is_logged(guarded):
    for key in KEYS:
        assert guarded.openai(key).models.list().data == guarded.openai(KEYS[0]).models.list().data
        assert guarded.anthropic(key).messages.count_tokens(model="a", messages=[{"role": "user", "content": "a"}])
    for key in ("wrong-secret", KEYS[0][:-1], KEYS[0] + "t"):
        with pytest.raises(openai.AuthenticationError):
            guarded.openai(key).embeddings.create(model="a", input="a")
        with pytest.raises(anthropic.AuthenticationError):
            guarded.anthropic(key).messages.create(model="a", messages=[], max_tokens=1)
    for path in ("/props", "/metrics", "/v1/models", "//v1/models", "/health/../props", f"/props?key={KEYS[0]}"):
        assert "API key" in guarded.call(path, headers={"Authorization": "Bearer "}).error(401)
    assert "not found" in guarded.call(f"/{KEYS[0]}%1b[2J", headers=AUTHORIZED).error(404)
    assert {guarded.call(path).status for path in ("/health", "/", "/page.js", "/page.css")} == {200}
    assert "401" in guarded.log
    assert "secret" not in guarded.log


def test_only_its_own_names_are_hosts(server, guarded):
    for host in ("localhost:1", "LOCALHOST.", "127.0.0.1", "[::1]:80", "app.localhost"):
        assert server.call("/health", headers={"Host": host}).status == 200
    for host in ("rebound.example", "localhost.rebound.example", "127.0.0.1.rebound.example", "llm.example", "[", ""):
        assert "--allowed-host" in server.call("/health", headers={"Host": host}).error(403)
    assert [guarded.call("/health", headers={"Host": host}).status for host in ("llm.example:9", "a.example")] == [
        200,
        403,
    ]


def test_other_sites_need_leave(server, guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin in (SITE, "null", "http://127.0.0.1:1"):
        for answer in (
            server.call(ROUTE, BODY, {"Origin": origin, "Content-Type": "text/plain"}),
            server.call(ROUTE, None, {"Origin": origin, **asking}, "OPTIONS"),
        ):
            assert "--allowed-origin" in answer.error(403)
            assert "Access-Control-Allow-Origin" not in answer.headers
    assert server.call(ROUTE, BODY, {"Origin": server.url}).status == 200
    for answer in (
        guarded.call(ROUTE, None, {"Origin": SITE, **asking}, "OPTIONS"),
        guarded.call(ROUTE, BODY, {"Origin": SITE, **AUTHORIZED}),
    ):
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, SITE)
    assert guarded.call(ROUTE, BODY, {"Origin": SITE + ".example", **AUTHORIZED}).status == 403


def test_large_bodies_and_schemas(guarded):
    data = json.dumps(BODY).encode()
    assert guarded.call(ROUTE, data.ljust(2000), AUTHORIZED).status == 200
    assert "2000 bytes" in guarded.call(ROUTE, data.ljust(2001), AUTHORIZED).error(413)
    assert "2000 bytes" in guarded.call(ROUTE, iter([data, b" " * 1500, b" " * 1500]), AUTHORIZED).error(413)
    with contextlib.closing(guarded.begin(ROUTE, b"", {"Content-Length": str(1 << 50), **AUTHORIZED})) as unsent:
        assert unsent.getresponse().status == 413
    assert "the limit is 100" in guarded.call(ROUTE, BODY | {"regex": "a" * 101}, AUTHORIZED).error()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_bodies_as_windows_saves_them(server, encoding):
    text = json.dumps({"content": "é"}, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    assert server.call("/tokenize", text.encode(encoding)).json == {"tokens": [0xC3, 0xA9]}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "finite"),
        (b'{"temperature": 1e999}', "finite"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nested"),
        (b'{"json_schema": ' + b'{"items": ' * 200 + b"{}" + b"}" * 201, "nested"),
    ],
    ids=range(8),
)
def test_damaged_bodies(server, data, words):
    assert words in server.call(ROUTE, data).error()


def test_unknown_routes_and_methods(server):
    assert "not found" in server.call("/docs").error(404)
    assert "not allowed" in server.call(ROUTE).error(405)


_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 3}}, "required": ["city"]}
_TEXT = [{"type": "text", "text": "a"}]
VALID = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": _TEXT, "name": "a"},
            {"role": "assistant", "content": "a", "reasoning_content": "a", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA, "strict": True}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [_CALL]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "logit_bias": [[1, 2]],
        "stop": ["a"],
        "max_tokens": 2,
    },
    "/v1/completions": {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "grammar": 'root ::= "a"'},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": _TEXT},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "weather", "parameters": _SCHEMA}],
        "tool_choice": {"type": "function", "name": "weather"},
        "metadata": {"a": "b"},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": _TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": _TEXT}]},
        ],
        "tools": [{"name": "weather", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "max_tokens": 2,
    },
    "/v1/embeddings": {"input": [[1], "a"], "dimensions": 2, "model": "a"},
}  # fmt: skip
ODD = [None, True, -1, 0, 2**70, 10**400, 0.5, "", "\ud800", "\0", "<|im_end|>", [], [[]], [None], {}, {"type": []}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("route", VALID)
def test_no_odd_value_in_any_place_is_the_servers_fault(scripted, route):
    assert scripted.call(route, VALID[route]).status == 200
    choose = random.Random(route).choice
    for _ in range(150 * int(os.environ.get("PYLLM_TEST_REPEATS", "1"))):
        body = json.loads(json.dumps(VALID[route]))
        container, key = choose(list(places(body)))
        container[key] = copy.deepcopy(choose(ODD))
        assert scripted.call(route, body).status in (200, 400), body


@pytest.mark.parametrize(
    "settings",
    [{"api_keys": "abc"}, {"api_keys": [""]}, {"api_keys": ["é"]}, {"allowed_origins": ["a.org"]}, {"max_requests": 0}],
)
def test_bad_settings(settings):
    from pyllm.server import Settings

    with pytest.raises(ArgumentError):
        Settings(**settings)


def test_printed_settings_have_no_key():
    from pyllm.server import Settings

    assert "abc" not in repr(Settings(api_keys=["abc"]))


def test_a_list_is_checked_only_up_to_its_first_fault():
    import pydantic

    from pyllm.server.routes.completions import CompletionBody

    with pytest.raises(pydantic.ValidationError) as caught:
        CompletionBody.model_validate({"prompt": [1.5] * 10_000, "stop": [1] * 64, "logit_bias": [1] * 10_000})
    assert caught.value.error_count() < 10
