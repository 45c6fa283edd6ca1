"""OpenAI's embeddings, and reranking as Jina, Cohere and llama.cpp have it."""

import asyncio
import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field

from pyllm.server.bodies import MOST_COMPLETIONS, Body, Fields, Many
from pyllm.server.failures import Failure
from pyllm.server.routes.completions import listed
from pyllm.server.service import Service
from pyllm.server.wire import Json, JsonResponse

router = APIRouter()


class EmbeddingBody(Body):
    input: str | Many[int] | Many[str | Many[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool = False


class Document(Fields):
    text: str


class RerankBody(Body):
    query: str
    documents: Annotated[Many[str | Document], Field(max_length=MOST_COMPLETIONS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False


@router.post("/v1/embeddings")
@router.post("/embeddings")
async def embeddings(request: Request) -> Response:
    service, body = Service.of(request), await EmbeddingBody.of(request)
    model, name, texts = service.model, service.resolve(body.model), listed(body.input)
    if not 0 < len(texts) <= MOST_COMPLETIONS:
        raise Failure(f"input must have 1 to {MOST_COMPLETIONS} texts, not {len(texts)}", param="input")

    def embed(part: slice) -> NDArray[np.float32]:
        rows = model.embed(texts[part], truncate=body.truncate, lora=service.adapters[name])
        return rows if body.dimensions is None else _shortened(rows, body.dimensions)

    def answer(rows: NDArray[np.float32]) -> Response:
        vectors = map(_base64, rows) if body.encoding_format == "base64" else rows.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        return JsonResponse({"object": "list", "model": name, "data": data, "usage": _usage(lengths)})

    lengths = await asyncio.to_thread(model._embedder.measure, texts, truncate=body.truncate)
    return await asyncio.to_thread(answer, await _in_parts(service, lengths, embed))


@router.post("/v1/rerank")
@router.post("/v1/reranking")
@router.post("/rerank")
async def rerank(request: Request) -> Response:
    service, body = Service.of(request), await RerankBody.of(request)
    model, name = service.model, service.resolve(body.model)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def score(part: slice) -> NDArray[np.float32]:
        return model.rerank(body.query, texts[part], truncate=body.truncate, lora=service.adapters[name])

    await _in_parts(service, [], score)  # A model that cannot rerank should say that, and not what is too long.
    lengths = await asyncio.to_thread(model._embedder.measure, texts, body.query, truncate=body.truncate)
    scores = (await _in_parts(service, lengths, score)).tolist()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    ]
    return JsonResponse({"object": "list", "model": name, "results": results, "usage": _usage(lengths)})


async def _in_parts(service: Service, lengths: Sequence[int], run: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
    """One batch at a time, so that requests take turns and work stops when a client leaves."""
    loop, parts = asyncio.get_running_loop(), _parts(lengths, service.model._settings.batch_size)
    results = [await loop.run_in_executor(service.embedding_thread, run, part) for part in parts]
    if not np.isfinite(joined := np.concatenate(results)).all():
        raise Failure("the model's output for this input is not finite")
    return joined


def _parts(lengths: Sequence[int], size: int) -> Iterator[slice]:
    start = tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > size:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    yield slice(start, None)


def _shortened(rows: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    if size > rows.shape[1]:
        raise Failure(f"dimensions is {size}, and the model's embeddings have {rows.shape[1]}", param="dimensions")
    lengths = np.linalg.norm(rows[:, :size], axis=1, keepdims=True)
    return (rows[:, :size] / np.where(lengths > 0, lengths, 1)).astype(np.float32)


def _base64(row: NDArray[np.float32]) -> str:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


def _usage(lengths: Sequence[int]) -> Json:
    return dict.fromkeys(["prompt_tokens", "total_tokens"], sum(lengths))
