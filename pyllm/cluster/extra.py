"""Importing this fails, with advice, unless the extra `ray` is installed."""

from importlib.util import find_spec

from pyllm.errors import UnsupportedError


class MissingExtraError(UnsupportedError, ImportError):
    """A command reports it as any other error of pyllm's."""


if missing := [name for name in ("ray", "pyarrow") if not find_spec(name)]:
    raise MissingExtraError(
        f"pyllm.cluster needs {' and '.join(missing)}: install pyllm with its extra, as in pip install '.[ray]'"
    )
