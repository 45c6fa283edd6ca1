"""An HTTP server for a model, in the dialects of OpenAI, Anthropic and llama.cpp. docs/server.md describes it."""

from importlib.util import find_spec

from pyllm.errors import UnsupportedError

if _missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
    raise UnsupportedError(
        f"the server needs {', '.join(_missing)}: install pyllm with its extra, as in pip install '.[server]'"
    )

from pyllm.server.app import create_app
from pyllm.server.settings import Settings

__all__ = ["Settings", "create_app"]
