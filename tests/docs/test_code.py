"""Each page's Python and `pyllm` commands, as written and in order, in a folder that has the files that they name."""

import contextlib
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer.main

from pyllm import cli
from pyllm.formats import hub
from tests.docs.pages import PAGES, ROOT, blocks, commands, pyllm_call
from tests.docs.placeholders import ANSWER, HUB, write_placeholders
from tests.support.servers import serving

_RAY = "It needs a Ray cluster. tests/cluster runs such jobs."
_PEERS = "It needs builds of other engines. tests/test_compare.py tests the script."
_INSTALLS = "It installs packages."
# By page, some text of each Python block or command that is only compiled or parsed, and the reason.
NOT_RUN = {
    "README.md": {"-m venv": _INSTALLS, "pip install": _INSTALLS, "scripts/test": "It runs these tests."},
    "c.md": {".venv-debug": "It needs a build with symbols, and gdb. .ci/full runs it."},
    "cluster.md": {"pyllm batch": _RAY, "cluster.Workers": _RAY},
    "commands.md": {"common=": _PEERS, "batched=": _PEERS, "benchmarks/compare.py": _PEERS},
    "extending.md": {"transformers --plugin": "It needs torch. tests/debug/test_own_architectures.py runs it."},
    "gpu.md": {"scripts/test-gpu": "It needs a GPU. .ci/full runs it on the emulator."},
    "limits.md": {"pip install": _INSTALLS, "scripts/fuzz": "It runs for minutes. tests/limits tests its targets."},
    "server.md": {"pip install": _INSTALLS},
}
OPTIONAL_PACKAGES = ["langchain_community"]
DEFAULT_SERVER = "http://127.0.0.1:8080"


def snippets(page):
    """Each Python block, and each command of a shell's block, as (block, text, the command's words)."""
    for block in blocks(page):
        if block.language == "python":
            yield block, block.code, None
        elif block.language == "sh":
            yield from ((block, " ".join(words), words) for words in commands(block.code))


def runnable(page):
    return [each for each in snippets(page) if not any(text in each[1] for text in NOT_RUN.get(page.name, ()))]


def compiled(page, block, code):
    """With the page's name and lines, for tracebacks."""
    return compile("\n" * (block.line - 1) + code, str(page), "exec")


class Reader:
    """Follows one page: its Python shares a namespace, and its server stays up."""

    def __init__(self, page, stack, capsys):
        self.page, self.stack, self.capsys = page, stack, capsys
        self.namespace, self.server = {"__name__": "__main__"}, None

    def follow(self):
        """Returns all that was printed."""
        printed = ""
        for block, _, words in runnable(self.page):
            if words:
                self.run_command(words)
            else:
                self.run_python(block)
            out, err = self.capsys.readouterr()
            assert "warning:" not in err, f"{self.page.name}:{block.line}: {err}"
            assert words or block.output in (None, out), f"{self.page.name}:{block.line} prints {out!r}"
            printed += out
        return printed

    def run_python(self, block):
        code = block.code
        for package in OPTIONAL_PACKAGES:
            if package in code and not find_spec(package):
                pytest.skip(f"{package} is not installed")
        if DEFAULT_SERVER in code:  # The port may be somebody else's.
            assert self.server, "the page has to start the server that it calls"
            code = code.replace(DEFAULT_SERVER, self.server.url)
        exec(compiled(self.page, block, code), self.namespace)

    def run_command(self, words):
        assert pyllm_call(words), f"only pyllm's commands can be run, so NOT_RUN needs a reason for {words}"
        arguments, redirected = pyllm_call(words)
        if arguments[0] == "serve":  # In another process, which starts in another folder.
            paths = [Path(HUB.get(word, word)) for word in arguments[1:]]
            given = [
                path.absolute() if path.exists() else word for path, word in zip(paths, arguments[1:], strict=True)
            ]
            self.server = self.stack.enter_context(serving(*given, variables={"HF_HUB_OFFLINE": "1"}))
            return
        stdin = Path(redirected or ("piped.txt" if "|" in words else "/dev/null"))
        with stdin.open() as file, pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "stdin", file)
            cli.main(arguments)
        assert stop.value.code == 0, f"{words}: {self.capsys.readouterr().err}"


@pytest.fixture(scope="module")
def placeholders(tmp_path_factory):
    return write_placeholders(tmp_path_factory.mktemp("placeholders"))


@pytest.fixture
def follow(placeholders, tmp_path, monkeypatch, capsys, registry):
    folder = shutil.copytree(placeholders, tmp_path / "folder")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(hub, "download", lambda name, *_, **__: folder / HUB[name])
    monkeypatch.setitem(sys.modules, "ray", None)  # One with the usual settings would reach beyond this machine.
    with contextlib.ExitStack() as stack:
        yield lambda page: Reader(page, stack, capsys).follow()
    for name in [name for name in sys.modules if name.partition(".")[0] == "llama_cpp"]:
        del sys.modules[name]
    shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_a_page_runs(page, follow):
    printed = follow(page)
    if page.name in ("README.md", "generating.md", "llama-cpp-python.md", "server.md", "tools.md"):
        assert ANSWER in printed


@pytest.mark.parametrize(
    ("language", "code", "error", "message"),
    [
        ("python", "model.generate('Hi')", NameError, "model"),
        ("python", "print(1)\n```\n\n```text\n2", AssertionError, "prints '1"),
        ("sh", "pyllm info model.gguf && pyllm info absent.gguf", AssertionError, "file not found"),
        ("sh", "pyllm run model.gguf Hi -c 9000", AssertionError, "warning:"),
        ("sh", "make", AssertionError, "needs a reason"),
    ],
)
def test_a_new_page_with_a_mistake_fails(follow, tmp_path, language, code, error, message):
    (page := tmp_path / "new.md").write_text(f"```{language}\n{code}\n```\n")
    with pytest.raises(error, match=message):
        follow(page)


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=lambda page: page.name)
def test_every_block_is_well_formed(page):
    for block in blocks(page):
        # A block under another name, such as `bash` or `py`, would never be run.
        assert block.language in ("python", "sh", "c", "gdb", "json", "text"), f"{page.name}:{block.line}"
        if block.language == "python":
            compiled(page, block, block.code)
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, encoding="utf-8", check=True)
        elif block.language == "json":
            assert all(map(json.loads, block.code.splitlines()))


def test_every_command_parses_and_names_scripts_that_exist():
    group = typer.main.get_command(cli.application())
    for words in [words for page in PAGES for _, _, words in snippets(page) if words]:
        if call := pyllm_call(words):
            name, *arguments = call[0]
            group.commands[name].make_context(name, arguments)
        assert all((ROOT / word).exists() for word in words if word.startswith(("scripts/", "benchmarks/"))), words


def test_every_reason_for_not_running_is_still_needed():
    pages = {page.name: [text for _, text, _ in snippets(page)] for page in PAGES}
    listed = [(name, key) for name, reasons in NOT_RUN.items() for key in reasons]
    assert [(name, key) for name, key in listed if not any(key in text for text in pages[name])] == []
