"""Where the files are that C programs build against."""

from pathlib import Path

from pyllm import _graph


def get_library_dir() -> str:
    """The folder of the core's shared library, `pyllm_core`."""
    return str(Path(_graph.__file__).parent)


def get_include() -> str:
    """The folder of pyllm.h."""
    return str(Path(get_library_dir(), "include"))


def get_cmake_dir() -> str:
    """The value for `pyllm_DIR`, with which `find_package(pyllm)` gives the target `pyllm::core`."""
    return str(Path(get_library_dir(), "cmake"))
