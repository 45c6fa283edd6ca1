"""Starting, queueing, clients that leave, and ending."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.servers import serving
from tests.support.waiting import wait_for

ROUTE, BATCH = "/v1/completions", 1024
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
_LONG = [{"role": "user", "content": "xy" * 60_000}]


@pytest.fixture(scope="module")
def narrow(folder):
    with serving(folder / "long.gguf", "-b", BATCH, "-np", 1, "--max-requests", 2, "--cache-ram", 0) as server:
        yield server


def load(server):
    metrics = server.metrics()
    return metrics["requests_running"], metrics["requests_waiting"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": _LONG}),
        ("/v1/messages", {"messages": _LONG, "max_tokens": 1}),
        ("/v1/responses", {"input": _LONG}),
    ],
    ids=["chat", "messages", "responses"],
)
def test_work_on_a_long_prompt_stops_within_a_chunk_of_a_disconnect(narrow, route, body, stream):
    def read():
        return narrow.metrics()["prompt_tokens_total"]

    start = read()
    with contextlib.closing(narrow.begin(route, body | {"stream": stream})):
        wait_for(lambda: read() >= start + 4 * BATCH)
    narrow.call("/health")  # The server has now seen the connection close.
    at_disconnect = read()
    assert narrow.call(ROUTE, {"prompt": [1], "max_tokens": 1}).status == 200
    assert read() <= at_disconnect + BATCH + 1 < start + 60_000
    assert load(narrow) == (0, 0)


def test_a_full_queue_says_so_and_recovers(narrow):
    with contextlib.closing(narrow.begin(ROUTE, ENDLESS)), contextlib.closing(narrow.begin(ROUTE, ENDLESS)):
        wait_for(lambda: load(narrow) == (1, 1))
        answer = narrow.call(ROUTE, ENDLESS)
        assert ("limit of 2" in answer.error(429), answer.headers["Retry-After"]) == (True, "1")
        assert narrow.call("/health").status == 200
    wait_for(lambda: load(narrow) == (0, 0))
    assert narrow.call(ROUTE, {"prompt": "a"}).status == 200


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_lets_running_and_waiting_requests_finish(folder):
    with serving(folder / "long.gguf", "-np", 1) as server:
        # An endless request holds the others back until both are in the queue, however slow this process is.
        with contextlib.closing(server.begin(ROUTE, ENDLESS)):
            wait_for(lambda: load(server) == (1, 0))
            first = server.begin(ROUTE, ENDLESS | {"max_tokens": 4000, "stream": True})
            wait_for(lambda: load(server) == (1, 1))
            second = server.begin(ROUTE, ENDLESS | {"max_tokens": 4000})
            wait_for(lambda: load(server) == (1, 2))
        running = first.getresponse()
        assert any(line.startswith(b"data: ") for line in running)
        server.process.terminate()
        wait_for(lambda: refuses_connections(server))
        streamed, whole = running.read(), second.getresponse().read()
        assert json.loads(whole)["usage"]["completion_tokens"] == 4000
        assert streamed.endswith(b"data: [DONE]\n\n")
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_draining_has_an_end(folder, number, status):
    with serving(folder / "long.gguf", "--drain-seconds", 0) as server:
        whole, streamed = (server.begin(ROUTE, ENDLESS | {"stream": each}) for each in (False, True))
        wait_for(lambda: load(server) == (2, 0))
        server.process.send_signal(number)
        assert whole.getresponse().status == 503
        assert b"shutting down" in streamed.getresponse().read().splitlines()[-2]
        assert server.process.wait(60) == status


def test_slips_end_the_start_with_one_line(server, folder, pytestconfig):
    def error(*flags, **variables):
        command = [sys.executable, "-m", "pyllm", "serve", folder / "tiny.gguf", "--port", "0", *map(str, flags)]
        options = {"cwd": pytestconfig.rootpath, "env": os.environ | variables, "timeout": 120}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        return result.stderr

    assert "already in use" in error("--port", server.port)
    assert "PYLLM_API_KEY has no key" in error(PYLLM_API_KEY="")
    assert "dry_base would have no effect" in error("--dry-base", 2)
    assert "tool_format must be" in error("--tool-format", "morse")
