"""The server as an application of Ray Serve."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from pyllm.cluster.nodes import live_nodes
from pyllm.cluster.workers import Workers, as_workers, portable
from pyllm.errors import ArgumentError, StateError
from pyllm.formats.files import StrPath

if TYPE_CHECKING:
    from fastapi import FastAPI
    from ray.serve import Application

    from pyllm.server import Settings

# Room beyond a replica's own limit, for health checks and for the requests that it answers with 429.
_SPARE_REQUESTS = 64


def application(workers: Workers | StrPath, settings: Settings | None = None, **options: Any) -> Application:
    """The server of `pyllm serve` with a replica on each worker, to give to `ray.serve.run`.

    `settings` hold for each replica. `options` are those of `ray.serve.deployment`, such as `autoscaling_config`.
    """
    import ray

    from pyllm.server import Settings

    workers, settings = as_workers(workers), Settings() if settings is None else settings
    if not isinstance(settings, Settings):
        raise ArgumentError(f"settings must be a pyllm.server.Settings, not {type(settings).__name__}")
    actor = options.pop("ray_actor_options", {})
    for name in {"num_replicas", "num_cpus", "num_gpus"} & {*options, *actor}:
        raise ArgumentError(f"the workers decide {name}: give them count, cpus or gpus")
    if not ray.is_initialized() and not (workers.count and workers.cpus):
        raise StateError("connect to Ray first, or give the workers both count and cpus")
    size = workers._size(live_nodes() if ray.is_initialized() else [])
    adapters = {name: portable("an adapter", source) for name, source in settings.adapters.items()}
    usual: dict[str, Any] = {
        "name": "pyllm",
        # Serve's default of 5 would leave a model's steps nearly empty.
        "max_ongoing_requests": settings.max_requests + _SPARE_REQUESTS,
        "max_constructor_retry_count": 1,
        "ray_actor_options": {**actor, "num_cpus": size.cpus, "num_gpus": workers.gpus},
    }
    if "autoscaling_config" not in options:
        usual["num_replicas"] = size.workers
    from ray import serve

    deployment = serve.deployment(serve.ingress()(_Replica), **(usual | options))
    bound: Application = deployment.bind(workers, size.cpus, dataclasses.replace(settings, adapters=adapters))
    return bound


class _Replica:
    def __init__(self, workers: Workers, cpus: int, settings: Settings) -> None:
        self._model, self._settings = workers._load(cpus), settings

    def __serve_build_asgi_app__(self) -> FastAPI:
        from pyllm.server import create_app

        return create_app(self._model, self._settings)
