"""Heavy modules wait until they are used."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def modules_after(code):
    command = [sys.executable, "-c", f"import sys, pyllm; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split())


ON_DEMAND = {"llguidance", "pyllm.text.grammar", "pyllm.text.replies.formats"}


def test_importing_the_package_imports_nothing_heavy():
    modules = modules_after("pass")
    assert "pyllm" in modules
    assert not modules & {"tokenizers", "jinja2", "huggingface_hub", "torch", "transformers", "rich", "typer"}
    assert not modules & {*ON_DEMAND, "pyllm.text.replies.reply", "pyllm.conversion", "asyncio"}
    assert "pyllm.conversion.files" in modules_after("assert 'quantize' in dir(pyllm); from pyllm import quantize")


def test_grammars_and_call_formats_wait_for_a_call_that_needs_them(path):
    load = f"model = pyllm.load({str(path)!r}, threads=1)"
    chat = "model.chat([{'role': 'user', 'content': 'Hi'}], max_tokens=1, "
    assert not ON_DEMAND & modules_after(f"{load}; model.generate('a', max_tokens=1, regex=None); {chat})")
    assert modules_after(f"{load}; {chat} tools=[{{'name': 'f'}}], tool_format='hermes', regex='a')") >= ON_DEMAND


def test_starting_a_command_imports_nothing_heavy():
    assert not {"rich", "huggingface_hub", "jinja2", "tokenizers"} & modules_after("import pyllm.cli")
