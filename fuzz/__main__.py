"""Runs a target under atheris. The arguments after its name and its corpus's folder are libFuzzer's."""

import contextlib
import importlib
import sys
import warnings
from pathlib import Path

import atheris

from fuzz import TARGETS

name, corpus, *options = sys.argv[1:]
if name not in TARGETS:
    sys.exit(f"the targets are {', '.join(TARGETS)}")
warnings.simplefilter("ignore")

with atheris.instrument_imports(include=["pyllm"]):
    import pyllm

    target = importlib.import_module(f"fuzz.{name}")

    def run(data):
        with contextlib.suppress(pyllm.Error):
            target.run(data)

    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        target.run(seed)  # This also imports what is imported only on demand.
        Path(corpus, f"seed-{number}").write_bytes(seed)

atheris.Setup([sys.argv[0], corpus, *options], run)
atheris.Fuzz()
