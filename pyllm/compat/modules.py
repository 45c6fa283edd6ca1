"""Makes `import llama_cpp` find this package."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from pyllm.compat.constants import VALUES
from pyllm.errors import StateError

_PACKAGE = "llama_cpp"
_PARTS = (
    *("llama", "llama_cache", "llama_chat_format", "llama_cpp"),
    *("llama_grammar", "llama_speculative", "llama_tokenizer", "llama_types"),
)
_VERSION = "0.3.38"  # Programs compare it with the release in which a feature came.


def install() -> None:
    """Let `llama_cpp` and its modules stand for `pyllm.compat` in this process. Call it before they are imported."""
    if (present := sys.modules.get(_PACKAGE)) is not None:
        if getattr(present.__spec__, "origin", None) == __package__:
            return
        raise StateError(f"{_PACKAGE} has been imported already; call pyllm.compat.install() before anything does that")
    package = _alias(_PACKAGE, is_package=True)
    for part in _PARTS:
        setattr(package, part, _alias(f"{_PACKAGE}.{part}", is_package=False))


def _alias(name: str, *, is_package: bool) -> ModuleType:
    from pyllm import compat

    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, origin=__package__, is_package=is_package))
    names = {each: getattr(compat, each) for each in compat.__all__ if each != "install"} | VALUES
    vars(module).update(names, __all__=[*names], __getattr__=compat.__getattr__, __version__=_VERSION)
    return module
