"""Interleave `pyllm serve` with other engines' servers, each under the same users, and print the ratios.

    python benchmarks/servers.py model.gguf text.txt -t 2 \\
        --peer llama.cpp='llama-server -m {model} -t {threads} --port {port} -np {users} -c {context} -fa on'

The users start together, and each sends its next chat as soon as the last is answered. A chat is a passage of the text
that no other has, so only the template's opening can come from a cache.
"""

import argparse
import contextlib
import http.client
import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

OURS = "pyllm"
_CONTEXT_FOR_EACH = 1024


class Reply(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    tokens: int


class Run(NamedTuple):
    tokens_per_second: float
    first_token_seconds: float
    """The 95th percentile."""
    prompt_tokens: float


def chat(port: int, text: str, tokens: int) -> Reply:
    body = {
        "messages": [{"role": "user", "content": f"Go on with this text: {text}"}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, first, usage = time.perf_counter(), None, None
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            usage = event.get("usage") or usage
            if first is None and any(choice["delta"].get("content") for choice in event.get("choices", ())):
                first = time.perf_counter() - started
    if first is None or usage is None or usage["completion_tokens"] != tokens:
        sys.exit(f"a server did not give the {tokens} tokens that were asked of it: {usage}")
    return Reply(first, usage["prompt_tokens"], tokens)


def is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def started(command: str, **values: object) -> Iterator[int]:
    """Gives the port of a server that has warmed up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [word.format(port=port, **values) for word in shlex.split(command)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit(f"{shlex.join(words)} exited with status {process.returncode}")
                time.sleep(0.1)
            chat(port, "Once upon a time", 4)
            yield port
        finally:
            process.kill()


def measure(port: int, users: Sequence[Sequence[tuple[str, int]]]) -> Run:
    with ThreadPoolExecutor(len(users)) as pool:
        start = time.perf_counter()
        replies = [each for own in pool.map(lambda own: [chat(port, *each) for each in own], users) for each in own]
        seconds = time.perf_counter() - start
    waits, prompts, tokens = zip(*replies, strict=True)
    return Run(sum(tokens) / seconds, float(np.percentile(waits, 95)), statistics.mean(prompts))


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--peer", action="append", required=True, metavar="NAME=COMMAND")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--chats", type=int, default=2, help="for each user")
    parser.add_argument("--words", type=int, default=30, help="in a passage, give or take half")
    parser.add_argument("--tokens", type=int, default=48, help="in a reply, give or take half")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    ours = f"{shlex.quote(sys.executable)} -m pyllm serve {{model}} -t {{threads}} --port {{port}}"
    commands = {OURS: ours} | dict(peer.split("=", 1) for peer in options.peer)
    values = vars(options) | {"context": options.users * _CONTEXT_FOR_EACH}
    words, choose = options.text.read_text(encoding="utf-8").split(), random.Random(0)

    def around(middle: int) -> int:
        return choose.randint(middle - middle // 2, middle + middle // 2)

    def request() -> tuple[str, int]:
        start = choose.randrange(len(words) - 2 * options.words)
        return " ".join(words[start : start + around(options.words)]), around(options.tokens)

    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for number in range(options.rounds):
        users = [[request() for _ in range(options.chats)] for _ in range(options.users)]
        for name in choose.sample(list(commands), len(commands)):
            with started(commands[name], **values) as port:
                runs[name].append(measure(port, users))
            print(f"round {number + 1}, {name}: {runs[name][-1]}", file=sys.stderr, flush=True)

    for name, own in runs.items():
        rate, wait, prompt = map(statistics.median, zip(*own, strict=True))
        print(f"{name}: {rate:.1f} tokens/s, first token within {wait:.2f} s for 95%, prompts of {prompt:.0f} tokens")
    rounds = [(mine, peers) for mine, *peers in zip(*runs.values(), strict=True)]
    rates = [mine.tokens_per_second / max(each.tokens_per_second for each in peers) for mine, peers in rounds]
    waits = [mine.first_token_seconds / min(each.first_token_seconds for each in peers) for mine, peers in rounds]
    print(f"As a ratio to the best peer: tokens per second {spread(rates)}, time to first token {spread(waits)}")


if __name__ == "__main__":
    main()
