"""One file for each family of architectures. Adding a file here is all that it takes to have it found."""

import functools
import importlib
import pkgutil

from pyllm.errors import UnsupportedError
from pyllm.nn import Architecture


def by_architecture(name: str) -> type[Architecture]:
    """The family with this `general.architecture` in GGUF."""
    return _find("architecture", name, {family.table.architecture: family for family in _families()})


def by_model_type(name: str) -> type[Architecture]:
    """The family with this `model_type` in config.json."""
    known = {kind: family for family in _families() for kind in family.table.model_types}
    spelled = next(filter(None, (family.table.model_type(name) for family in _families())), name)
    return _find("model type", name if name in known else spelled, known)


def _find(what: str, name: str, known: dict[str, type[Architecture]]) -> type[Architecture]:
    if name not in known:
        raise UnsupportedError(f"the {what} {name!r} is not supported; these are: {', '.join(sorted(known))}")
    return known[name]


@functools.cache
def _families() -> list[type[Architecture]]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = [member for module in modules for member in vars(module).values() if isinstance(member, type)]
    return [member for member in classes if issubclass(member, Architecture) and "table" in vars(member)]
