"""One file for each family of architectures. Adding a file here is all that it takes to have it found.

Families from elsewhere come by `register_architecture`, or by an entry point. A model's own files never bring code.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias, TypeVar

from pyllm.errors import ArgumentError, UnsupportedError
from pyllm.formats import HuggingFaceTable
from pyllm.nn import Architecture

Family: TypeAlias = type[Architecture]
_Family = TypeVar("_Family", bound=Family)

_ENTRY_POINTS = "pyllm.architectures"
_registered: list[Family] = []


def register_architecture(family: _Family) -> _Family:
    """A class decorator. From then on, `load` uses this family for the architecture and model types of its `table`."""
    _registered.append(_checked(family))
    return family


def by_architecture(name: str) -> Family:
    """The family with this `general.architecture` in GGUF."""
    return _find("architecture", name, lambda table: [table.architecture], lambda table: table.architecture == name)


def by_model_type(name: str) -> Family:
    """The family with this `model_type` in config.json."""
    return _find("model type", name, lambda table: table.model_types, lambda table: bool(table.model_type(name)))


def _find(
    what: str,
    name: str,
    names_of: Callable[[HuggingFaceTable], Iterable[str]],
    serves: Callable[[HuggingFaceTable], bool],
) -> Family:
    """The latest to be registered wins. Other packages are imported only for what nothing else serves."""
    families = [*reversed(_registered), *reversed(_built_in())]
    failures: list[str] = []
    if not any(serves(family.table) for family in families):
        installed, failures = _installed()
        families += installed
    if found := next((family for family in families if serves(family.table)), None):
        return found
    known = ", ".join(sorted({each for family in families for each in names_of(family.table)}))
    raise UnsupportedError("; ".join([f"the {what} {name!r} is not supported", *failures, f"these are: {known}"]))


def _checked(family: object) -> Family:
    if not isinstance(family, type) or not issubclass(family, Architecture):
        raise ArgumentError(f"an architecture must be a subclass of pyllm.nn.Architecture, not {family!r}")
    if not isinstance(table := getattr(family, "table", None), HuggingFaceTable) or not table.architecture:
        raise ArgumentError(f"{family.__name__} needs a `table`, such as DECODER.extend(name, model_types=...)")
    if missing := sorted(family.__abstractmethods__):
        raise ArgumentError(f"{family.__name__} does not define {', '.join(missing)}")
    return family


@functools.cache
def _built_in() -> list[Family]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = [member for module in modules for member in vars(module).values() if isinstance(member, type)]
    return [member for member in classes if issubclass(member, Architecture) and "table" in vars(member)]


def _installed() -> tuple[list[Family], list[str]]:
    """The families of entry points, and what went wrong with any others."""
    from importlib.metadata import distributions

    # Python searches the current folder or the script's, which may be a download that poses as an installed package.
    folders = [entry for entry in sys.path if not _may_hold_a_model(Path(entry))]
    families, failures = [], []
    for package in distributions(path=folders):
        for entry in package.entry_points.select(group=_ENTRY_POINTS):
            try:
                families.append(_checked(entry.load()))
            except Exception as error:
                failures.append(f"the entry point {entry.value!r} failed with {error!r}")
    return families, failures


def _may_hold_a_model(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in ("config.json", "*.gguf", "*.safetensors"))
