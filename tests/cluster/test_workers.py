import subprocess
import sys

import pytest

from pyllm.errors import ArgumentError


def size_of(cluster, nodes, spare_cpus=0, **options):
    nodes = [cluster.nodes.Node(*node) for node in nodes]
    return tuple(cluster.Workers("model.gguf", **options)._size(nodes, spare_cpus=spare_cpus))


@pytest.mark.parametrize(
    ("nodes", "options", "size"),
    [
        ([(0, 0), (16, 0), (8, 0)], {}, (2, 8)),
        ([(16, 0), (8, 0)], {"cpus": 4}, (6, 4)),
        ([(16, 0), (8, 0)], {"count": 3}, (3, 8)),
        ([(8, 0)], {"spare_cpus": 1}, (1, 7)),
        ([(8, 0)], {"spare_cpus": 1, "cpus": 2}, (3, 2)),
        ([(1, 0), (1, 0)], {"spare_cpus": 1}, (1, 1)),
        ([(64, 0), (16, 4)], {"gpus": 1}, (4, 4)),
        ([(16, 4)], {"gpus": 2, "cpus": 1}, (2, 1)),
        ([(32, 3)], {"gpus": 0.4}, (6, 5)),
        ([(16, 1)], {"gpus": 0.1}, (10, 1)),
        ([(0, 0)], {"count": 5, "cpus": 8}, (5, 8)),
    ],
)
def test_what_is_left_out_fills_the_cluster(cluster, nodes, options, size):
    assert size_of(cluster, nodes, **options) == size


@pytest.mark.parametrize("options", [{"cpus": 9}, {"count": 9}, {"gpus": 1}])
def test_workers_that_cannot_fit_are_not_waited_for(cluster, options):
    with pytest.raises(ArgumentError, match="Ray has room for"):
        size_of(cluster, [(8, 0)], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2}, "give cpus in place of threads"),
        ({"device": "cuda"}, "only the GPUs that it reserves"),
        ({"n_gpu_layers": 3}, "only the GPUs that it reserves"),
        ({"gpus": 1.5}, "whole number"),
        ({"count": 0}, "count"),
        ({"nctx": 5}, "no option named 'nctx'"),
        ({"kv_type": "q3"}, "kv_type"),
    ],
)
def test_bad_options(cluster, options, message):
    with pytest.raises(ArgumentError, match=message):
        cluster.Workers("model.gguf", **options)


@pytest.mark.parametrize("options", [{"num_replicas": 2}, {"ray_actor_options": {"num_cpus": 2}}])
def test_a_deployment_cannot_contradict_its_workers(cluster, options):
    with pytest.raises(ArgumentError, match="the workers decide"):
        cluster.application("model.gguf", **options)


def test_a_loaded_model_cannot_travel(cluster, model):
    with pytest.raises(ArgumentError, match="a path or a hub name"):
        cluster.Workers(model)


def test_without_ray_the_error_names_the_extra(pytestconfig):
    code = "import sys; sys.modules['ray'] = None; from pyllm.cli import main; main(['batch', 'm', '-ia', '-ob'])"
    result = subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: pyllm.cluster needs ray")
    assert result.stderr.endswith("pip install '.[ray]'\n")
