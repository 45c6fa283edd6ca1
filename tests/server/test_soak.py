"""Many clients at once, some of them rude. .ci/full runs this for ten minutes."""

import contextlib
import os
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.servers import serving
from tests.support.waiting import wait_for

SECONDS = float(os.environ.get("PYLLM_TEST_SOAK_SECONDS", "6"))
CLIENTS, RUDE = 64, 7
SAMPLES, ANSWERS_BETWEEN = 60, 6  # On a slow machine, time alone would not get the server past its warming up.
CHAT = "/v1/chat/completions"


def conversations(choose):
    """They share beginnings, and there are more than the cache keeps."""
    openings = ["".join(choose.choices("abc the", k=length)) for length in (0, 40, 150)]
    for _ in range(200):
        text = choose.choice(openings) + "".join(choose.choices("Hello world é", k=choose.randrange(1, 80)))
        yield [{"role": "user", "content": text}], choose.randrange(1, 60)


def ask(server, choose, messages, limit):
    """The text, by any route."""
    body = {"temperature": 0, "stream": choose.random() < 0.5}
    route, fields, piece, whole = choose.choice(
        [
            (
                CHAT,
                {"messages": messages, "max_tokens": limit},
                lambda event: event["choices"][0]["delta"].get("content", ""),
                lambda result: result["choices"][0]["message"]["content"],
            ),
            (
                "/v1/messages",
                {"messages": messages, "max_tokens": limit},
                lambda event: event.get("delta", {}).get("text", ""),
                lambda result: "".join(block["text"] for block in result["content"]),
            ),
            (
                "/v1/responses",
                {"input": messages, "max_output_tokens": limit},
                lambda event: event.get("delta", ""),
                lambda result: "".join(item["content"][0]["text"] for item in result["output"]),
            ),
        ]
    )
    answer = server.call(route, body | fields)
    assert answer.status == 200, answer.text
    return "".join(map(piece, answer.events)) if body["stream"] else whole(answer.json)


def misbehave(server, choose, messages):
    body = {"messages": messages, "ignore_eos": True, "stream": choose.random() < 0.5}
    match choose.randrange(3):
        case 0:
            with contextlib.closing(server.begin(CHAT, body)):
                time.sleep(choose.random() * 0.3)
        case 1:
            server.begin(CHAT, b'{"messages": [', {"Content-Length": "1000"}).close()
        case 2:
            too_long = {"messages": [{"role": "user", "content": "z" * 999}]}
            slips = [
                {"temperature": -1},
                {"json_schema": {"not": {"const": choose.random()}}},
                {"regex": "("},
                too_long,
            ]
            assert server.call(CHAT, choose.choice([b"{", *(body | slip for slip in slips)])).status == 400
            time.sleep(0.05)


def test_answers_stay_right_and_memory_flat(folder, model):
    cases = [
        (messages, limit, model.chat(messages, max_tokens=limit, temperature=0).text)
        for messages, limit in conversations(random.Random(0))
    ]

    answered, ending = [], threading.Event()

    def client(number):
        choose = random.Random(number)
        try:
            while not ending.is_set():
                messages, limit, solo = choose.choice(cases)
                if number < RUDE:
                    misbehave(server, choose, messages)
                else:
                    assert ask(server, choose, messages, limit) == solo
                    answered.append(number)
        finally:
            ending.set()

    def resident_megabytes():
        wanted = len(answered) + ANSWERS_BETWEEN
        ending.wait(SECONDS / SAMPLES)
        wait_for(lambda: len(answered) >= wanted or ending.is_set())
        return psutil.Process(server.process.pid).memory_info().rss / 2**20

    with serving(folder / "tiny.gguf", "--cache-ram", 2, "--quiet") as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(client, range(CLIENTS))
        try:
            sizes = [resident_megabytes() for _ in range(SAMPLES)]
        finally:
            ending.set()
        list(clients)  # It raises what any of them did.
        wait_for(lambda: server.metrics()["requests_running"] == 0)
        statuses = {name.split()[-1] for name in server.metrics() if name.startswith("requests_total")}
    early, late = statistics.median(sizes[15:30]), statistics.median(sizes[45:])
    print(f"{len(answered)} answers; {early:.1f} MiB in the second quarter, and {late:.1f} in the last")
    assert statuses <= {"200", "400", "499"}
    assert late < early + 8
