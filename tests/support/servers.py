"""`pyllm serve` as a process of its own."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.waiting import wait_for


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line.removeprefix("data: ") for line in self.text.splitlines() if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def error(self, status=400):
        """The message of a failure in OpenAI's shape."""
        assert (self.status, set(self.json["error"])) == (status, {"message", "type", "param", "code"}), self.text
        return self.json["error"]["message"]


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        wait_for(lambda: "serving" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(wait_for(lambda: re.search(r"serving .* at http://127.0.0.1:(\d+)\n", self.log))[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log_path.read_text()

    def begin(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *arguments, **options):
        with contextlib.closing(self.begin(*arguments, **options)) as connection:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def metrics(self, headers=None):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics", headers=headers).text)
        return {
            " ".join([sample.name.removeprefix("pyllm_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def openai(self, key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True)


@contextlib.contextmanager
def serving(*arguments, variables=None):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "pyllm", "serve", "--port", "0", "-t", "1", *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=os.environ | (variables or {}),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            server = Server(process, Path(log.name))
            yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
            process.wait()
