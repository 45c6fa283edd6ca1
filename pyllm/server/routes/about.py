"""What the server says of itself and of its model."""

import math
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from pyllm.engine.generate_options import among
from pyllm.samplers.recipe import SamplingOptions
from pyllm.server.service import Service
from pyllm.server.wire import Json, JsonResponse

router = APIRouter()


@router.get("/health")
@router.head("/health")
@router.get("/v1/health")
async def health(request: Request) -> Response:
    Service.of(request).model._open_network()
    return JsonResponse({"status": "ok"})


@router.get("/v1/models")
@router.get("/models")
async def models(request: Request) -> Response:
    service = Service.of(request)
    names = list(service.adapters)
    paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return JsonResponse({"object": "list", "data": [_card(service, name) for name in names]} | paging)


@router.get("/v1/models/{name:path}")
async def one_model(request: Request, name: str) -> Response:
    service = Service.of(request)
    return JsonResponse(_card(service, service.resolve(name))) if name else await models(request)


@router.get("/props")
async def properties(request: Request) -> Response:
    service = Service.of(request)
    model, defaults, tokenizer = service.model, service.settings.defaults, service.model._tokenizer
    given = {name: value for name, value in among(SamplingOptions, defaults).items() if isinstance(value, int | float)}
    sampling = {**model._generator.recommended, **given, "max_tokens": defaults.get("max_tokens") or -1}
    roles = tokenizer._vocabulary.roles if tokenizer else {}
    return JsonResponse(
        {
            "default_generation_settings": {"n_ctx": model.n_ctx, "params": sampling},
            "n_ctx": model.n_ctx,
            "total_slots": model._batching.parallel,
            "model_alias": service.alias,
            "chat_template": defaults.get("chat_template") or (tokenizer and tokenizer.chat_template) or "",
            "logprobs": not model._open_network().architecture.unmasks,
            "modalities": {"vision": False, "audio": False},
        }
        | {f"{role}_token": tokenizer.piece(roles[role]) for role in ("bos", "eos") if tokenizer and role in roles}
    )


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(Service.of(request).metrics.registry), headers={"Content-Type": media_type})


def _card(service: Service, name: str) -> Json:
    """With the fields of OpenAI, vLLM, llama.cpp and Anthropic, in that order."""
    model = service.model
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "pyllm",
        "max_model_len": model.n_ctx,
        "parent": None if name == service.alias else service.alias,
        "meta": {
            "n_ctx": model.n_ctx,
            "n_ctx_train": model._config.context_length,
            "n_vocab": model.vocab_size,
            "n_params": sum(math.prod(tensor.shape) for tensor in model._checkpoint.tensors.values()),
        },
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.n_ctx,
    }
