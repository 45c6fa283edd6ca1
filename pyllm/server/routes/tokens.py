"""llama.cpp's routes to the tokenizer."""

import asyncio

from fastapi import APIRouter, Request, Response

from pyllm import Tokenizer
from pyllm.server.bodies import Body, Many
from pyllm.server.service import Service
from pyllm.server.wire import Json, JsonResponse

router = APIRouter()


class TokenizeBody(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Many[int]


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    tokenizer, body = Service.of(request).model.tokenizer, await TokenizeBody.of(request)

    def answer() -> Response:
        ids = tokenizer.encode(body.content, body.add_special, body.parse_special)
        return JsonResponse({"tokens": [_with_piece(tokenizer, each) for each in ids] if body.with_pieces else ids})

    return await asyncio.to_thread(answer)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    tokenizer, body = Service.of(request).model.tokenizer, await DetokenizeBody.of(request)
    return JsonResponse({"content": await asyncio.to_thread(tokenizer.decode, body.tokens, show_special=True)})


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    """Part of a character is given as its bytes."""
    data = tokenizer._spell(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
