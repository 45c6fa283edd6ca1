"""Programs rely on the names in public_names.txt, so none may go, and a new one has to be put there on purpose.

`python -m tests.test_public_names` adds the new ones. It never removes any.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from pyllm.cli import application
from pyllm.engine.generate_options import ChatOptions
from pyllm.engine.options import ContextOptions

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_names.txt")
MODULES = ["", ".errors", ".samplers", ".nn", ".nn.ops", ".formats", ".compat", ".server", ".cluster"]
# Of the formats, only what an architecture's table is written with is public.
FOR_LOADING = re.compile(
    r"pyllm\.formats\.(Checkpoint|TENSOR_TYPES|checked_config|open_|read_|resolve|with_stacked_experts"
    r"|HuggingFaceTable\.(?!extend)|StoredTensor\.(load|release|is_mapped)|Metadata\.(as_read|\w*overrid))"
)


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def is_op(value):
    return inspect.isbuiltin(value) and re.search(r"-> \S*Tensor", value.__doc__)


def description(value):
    """pybind11 and dataclasses put a signature where a docstring would be."""
    name = getattr(getattr(value, "__func__", value), "__name__", "")
    return re.sub(rf"\A{name}\(.*", "", inspect.getdoc(value) or "").strip()


def exported(module_name):
    return [(name, value) for name, value in reachable(module_name) if not FOR_LOADING.match(name)]


def reachable(module_name):
    """Each name, with what it stands for: classes are followed by their members."""
    module = pkgutil.resolve_name(module_name)
    # The errors and the ops have no `__all__`.
    own = [name for name, value in vars(module).items() if name[0] != "_" and (is_error(value) or is_op(value))]
    for name in getattr(module, "__all__", own):
        yield f"{module_name}.{name}", (value := getattr(module, name))
        for base in getattr(value, "__mro__", ()):
            members = [*vars(base), *inspect.get_annotations(base)] if "pyllm" in base.__module__ else ()
            for member in members:
                if member[0] != "_" or member == "__call__":
                    yield f"{module_name}.{name}.{member}", inspect.getattr_static(value, member, None)


def parameters(value):
    """One that can be given by position has that pinned too."""
    try:
        found = inspect.signature(getattr(value, "__func__", value)).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [each for each in found if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    named = [each for each in named if each.name not in ("self", "cls") and each.name[0] != "_"]
    return [each.name if each.kind == each.KEYWORD_ONLY else f"{each.name}@{place}" for place, each in enumerate(named)]


# Users get these from other calls, so their constructors are private.
_NOT_CONSTRUCTED = {
    f"pyllm.{name}" for name in ("Activation", "Adapter", "Context", "Model", "Tokenizer", "nn.Weights")
}


def python_names(suffix):
    for name, value in exported(f"pyllm{suffix}"):
        yield name, [] if name in _NOT_CONSTRUCTED else parameters(value)
    if not suffix:
        yield "pyllm.Model.chat", ChatOptions.__annotations__
        yield "pyllm.Model.context", ContextOptions.__annotations__


def other_names():
    header = re.sub(r"(?s)/\*.*?\*/", "", (ROOT / "csrc/include/pyllm.h").read_text())
    for name in re.findall(r"\b(?:pyllm|PYLLM)_\w+", header):
        yield f"C:{name}", []
    for name, command in typer.main.get_command(application()).commands.items():
        yield f"command:{name}", [flag for each in command.params for flag in each.opts if flag[0] == "-"]
    from pyllm.server.routes import ROUTERS

    for route in (route for router in ROUTERS for route in router.routes):
        yield f"route:{route.path}", route.methods


def flat(entries):
    return {(name, part) for name, parts in entries for part in ("", *parts)}


def pinned():
    return flat((name, parts) for name, *parts in map(str.split, PINNED.read_text().splitlines()))


def current(part):
    return flat(other_names() if part == "others" else python_names(part))


def belongs(name, part):
    if not name.startswith("pyllm."):
        return part == "others"
    return part == max((suffix for suffix in MODULES if name.startswith(f"pyllm{suffix}.")), key=len)


@pytest.mark.parametrize("part", [*MODULES, "others"])
def test_no_public_name_has_gone_or_come_unnoticed(part):
    pytest.importorskip("ray" if part == ".cluster" else "fastapi")
    promised, offered = {entry for entry in pinned() if belongs(entry[0], part)}, current(part)
    assert promised
    assert not promised - offered, "programs that use these would break"
    assert not offered - promised, "pin these, or make them private"


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_class_and_function_has_a_docstring(suffix):
    pytest.importorskip("ray" if suffix == ".cluster" else "fastapi")
    kinds = (inspect.isclass, inspect.isroutine, lambda value: isinstance(value, property))
    described = {
        name: description(value) for name, value in exported(f"pyllm{suffix}") if any(kind(value) for kind in kinds)
    }
    assert " ".join(name for name, text in described.items() if not text and not name.endswith("__call__")) == ""


if __name__ == "__main__":
    lines = {}
    for name, part in sorted(pinned().union(*map(current, [*MODULES, "others"]))):
        lines[name] = f"{lines.get(name, name)} {part}".strip()
    PINNED.write_text("".join(f"{line}\n" for line in lines.values()))
