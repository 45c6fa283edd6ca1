"""A Ray on this machine that talks to nothing else."""

import logging
import os
from unittest import mock

from pyllm import arguments
from pyllm.errors import StateError

# Ray's processes inherit these.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, this keeps a node on loopback. Otherwise it learns its address by connecting to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def start(cpus: int | None = None, gpus: int | None = None) -> None:
    """Start a Ray on 127.0.0.1 with no dashboard, usage reports or look-ups of cloud metadata, and connect to it.

    By default it has all of the machine's CPUs and GPUs. It ends with this process, or at `ray.shutdown()`.
    """
    import ray
    from ray._private import ray_constants, services

    cpus = None if cpus is None else arguments.integer("cpus", cpus, 1)
    gpus = None if gpus is None else arguments.integer("gpus", gpus)
    if ray.is_initialized():
        raise StateError("this process is already connected to a Ray")
    os.environ.update(_SETTINGS)
    ray_constants.ENABLE_RAY_CLUSTER = False  # It was read from the environment when Ray was imported.
    # Even with reports and the dashboard off, this process asks three clouds' metadata services. No setting stops that.
    with mock.patch.object(services, "start_api_server", return_value=(None, None)):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # Finding one would lead to a metadata service too.
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
