"""The real client of the hub, against a server on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.models import write_gguf

COMMIT = "c" * 40
# The client reads its settings as it is imported, so it gets a process of its own.
CLIENT = """
import sys, pyllm
for name in sys.stdin:
    try:
        model = pyllm.load(name.strip(), threads=1)
        print("tokens:", len(model.generate("Hi", max_tokens=2, ignore_eos=True).tokens), flush=True)
    except pyllm.Error as error:
        print(type(error).__name__, error, flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        files = next((files for name, files in self.server.repositories.items() if f"/{name}/" in f"{path}/"), None)
        if self.server.is_down:
            self.close_connection = True
        elif files is None:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            self.answer(200, {}, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            listing = {"id": "org/any", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, {}, json.dumps(listing).encode())
        elif "/gated/" in path:  # Anyone may list such a repository.
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        else:
            data = files[path.split("/", 5)[5]]
            if self.command == "GET" and "Range" not in self.headers:
                self.server.downloads.append(path)
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}, data)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_gguf(tmp_path_factory.mktemp("hub") / "m.gguf", layers=1).read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_down, server.downloads = False, []
        server.repositories = {
            "org/good": {"m-Q4_K_M.gguf": model, "m-Q8_0.gguf": model},
            "org/gated": {"m-Q4_K_M.gguf": model},
            "org/novel": {"m.gguf": model.replace(b"llama", b"novel")},
            "org/pointer": {"m.gguf": b"version https://git-lfs.github.com/spec/v1\n"},
            "org/paths": dict.fromkeys(["a/../../../Q2_K.gguf", "/Q3_K.gguf", "\x1b[2J-Q5_K.gguf", "F16.gguf"], model),
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def load(server, tmp_path_factory, pytestconfig):
    """A function from a name on the hub to a line that says how loading it went."""
    environment = {
        name: value for name, value in os.environ.items() if not re.search("^HF_|^HUGGING|PROXY", name.upper())
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"HF_HOME": str(tmp_path_factory.mktemp("my cache")), "HF_HUB_DISABLE_XET": "1"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen([sys.executable, "-c", CLIENT], cwd=pytestconfig.rootpath, **options) as process:

        def run(name):
            print(name, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield run


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("org/good:q4_k_m", "tokens: 2"),
        ("org/good:Q4_K_M", "tokens: 2"),
        ("org/good:Q2_K", "ModelFileError .*has no 'Q2_K'; it has 'Q4_K_M', 'Q8_0'"),
        ("org/gated", "ModelFileError .*is gated: accept its terms.*"),
        ("org/absent", "ModelFileError .*no such repository.*"),
        ("org/pointer", "ModelFileError .*is a Git LFS pointer.*"),
        ("org/paths:Q2_K", "ModelFileError .*has no 'Q2_K'; it has 'F16'"),
    ],
)
def test_what_a_name_gives(load, name, outcome):
    assert re.fullmatch(outcome, load(name))


def test_an_unknown_architecture_is_refused_before_the_download(load, server):
    assert re.match("UnsupportedError the architecture 'novel' is not supported", load("org/novel"))
    assert load("org/good") == "tokens: 2"
    assert {path.split("/")[2] for path in server.downloads} & {"good", "novel"} == {"good"}


def test_the_cache_serves_while_the_hub_is_down(load, server, monkeypatch):
    assert load("org/good") == "tokens: 2"
    monkeypatch.setattr(server, "is_down", True)
    assert load("org/good:q4_k_m") == "tokens: 2"
    assert re.search("cannot be reached.*in the cache.*no 'Q8_0'", load("org/good:Q8_0"))
    assert re.search("not found on this machine.*cannot be reached", load("org/other"))
