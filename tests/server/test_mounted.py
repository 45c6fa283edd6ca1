"""The application within one's own, in this process, where its waits can be made short."""

import contextlib
import http.client
import json
import socket
import threading

import pytest

import pyllm
from pyllm.engine.runner import Runner
from tests.support.waiting import wait_for

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True, "logprobs": 100}


@pytest.fixture
def mounted(folder):
    """A model, and a function that begins a request to it."""
    import fastapi
    import uvicorn

    from pyllm.server import Settings, create_app

    with contextlib.ExitStack() as stack:
        model, app = stack.enter_context(pyllm.load(folder / "long.gguf", threads=1)), fastapi.FastAPI()
        app.mount("/llm", create_app(model, Settings(api_keys=["key"])))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)

        def begin(path, body=None, **headers):
            connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection(*listener.getsockname())))
            connection.request("POST" if body else "GET", f"/llm{path}", body and json.dumps(body), headers)
            return connection.getresponse()

        yield model, begin


def test_routes_and_guards_go_by_the_path_within_it(mounted):
    _, begin = mounted
    assert [begin(path).status for path in ("/health", "/", "/page.js", "/props")] == [200, 200, 200, 401]
    assert json.load(begin("/v1/messages", {"a": 1}))["error"]["type"] == "authentication_error"


def test_a_body_that_never_ends(mounted, monkeypatch):
    monkeypatch.setattr("pyllm.server.exchange._PATIENCE_SECONDS", 0.5)
    assert mounted[1]("/tokenize", {"a": 1}, **{"x-api-key": "key", "Content-Length": "100"}).status == 408


def test_a_quiet_stream_has_comments(mounted, monkeypatch):
    heard, sample = threading.Event(), Runner.sample
    monkeypatch.setattr(Runner, "sample", lambda *arguments: heard.wait(60) and sample(*arguments))
    monkeypatch.setattr("pyllm.server.wire._QUIET_SECONDS", 0.01)
    response = mounted[1]("/v1/completions", {"prompt": "a", "max_tokens": 1, "stream": True}, **{"x-api-key": "key"})
    start = response.read(3)
    heard.set()
    assert start == b":\n\n"
    assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_client_that_stops_reading_loses_its_place(mounted, monkeypatch):
    monkeypatch.setattr("pyllm.server.exchange._PATIENCE_SECONDS", 2)
    model, begin = mounted
    unread = begin("/v1/completions", ENDLESS, **{"x-api-key": "key"})
    wait_for(lambda: model._generator.activity().decoding.tokens)
    wait_for(lambda: not model._generator.activity().running)
    with pytest.raises(http.client.IncompleteRead):
        unread.read()
