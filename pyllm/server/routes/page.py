"""The chat page."""

from importlib.resources import files

from fastapi import APIRouter, Response

router = APIRouter()

# Nothing can be loaded from another host, and no markup could run even if it got into the page.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def _add(path: str, name: str, media_type: str) -> None:
    content = files("pyllm.server").joinpath("page", name).read_bytes()

    @router.get(path)
    async def send() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)


_add("/", "page.html", "text/html")
_add("/page.js", "page.js", "text/javascript")
_add("/page.css", "page.css", "text/css")
