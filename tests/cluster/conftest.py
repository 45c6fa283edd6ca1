import contextlib
import functools
import json
import os
import secrets
import tempfile
import traceback
from multiprocessing.connection import Client, Listener

import pytest

from tests.cluster.starting import until_ray_starts

SECONDS = 600


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("ray")
    return pytest.importorskip("pyllm.cluster")


@pytest.fixture
def without_ray(cluster, monkeypatch):
    """Jobs give their batches to one worker in this process."""
    from pyllm.cluster import dispatch, jobs, workers

    def results_of(spool, given, task, _address):
        if spool.rows:
            worker = dispatch._FileWorker(given, 1, task)
            yield from map(dispatch._checked, map(worker, dispatch._requests(spool, task, task.batch_rows)))

    monkeypatch.setattr(jobs, "results_of", results_of)
    monkeypatch.setattr(workers, "cpus_of_this_node", lambda: 1)


@pytest.fixture
def job(cluster, without_ray, path, tmp_path):
    """Runs rows, or a file's bytes, through a job without Ray, and gives the rows that it wrote."""

    def run(rows, *, embed=False, source=path, **options):
        data = rows if isinstance(rows, bytes) else "".join(json.dumps(row) + "\n" for row in rows).encode()
        (tmp_path / "in.jsonl").write_bytes(data)
        function = cluster.embed_file if embed else cluster.generate_file
        summary = function(tmp_path / "in.jsonl", tmp_path / "out.jsonl", source, **options)
        written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
        errors = [error for row in written if (error := row[options.get("prefix", "") + "error"])]
        assert summary == cluster.Summary(len(written), len(errors), next(iter(errors), None))
        return written

    return run


@pytest.fixture(scope="module")
def on_ray(cluster):
    """Calls a function in the one process that is connected to the tests' Ray, which has 4 CPUs and an emulated GPU.

    That process has a network of its own where one can be made, so it is reached through a socket file.
    """
    from ray import cloudpickle

    from pyllm.cluster.isolation import isolated

    def host(address):
        os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(), no_proxy="*")
        cluster.start(cpus=4, gpus=1)
        with Listener(address) as listener, contextlib.suppress(EOFError):
            yield
            connection = listener.accept()
            while True:
                function = connection.recv_bytes()
                try:
                    outcome = cloudpickle.loads(function)(), None
                except (Exception, pytest.fail.Exception):
                    outcome = None, traceback.format_exc()
                connection.send(outcome)

    def call(function):
        connection.send_bytes(cloudpickle.dumps(function))
        assert connection.poll(SECONDS), "the job hangs"
        result, failure = connection.recv()
        assert not failure, failure
        return result

    def start(address):
        process = isolated(functools.partial(host, address))
        try:
            next(process)
        except cluster.WorkerError as error:
            return None, str(error)
        return process, ""

    with tempfile.TemporaryDirectory() as folder:  # A socket's path has to be short.
        process, complaint = until_ray_starts(lambda: start(f"{folder}/socket"))
        assert process, complaint
        with contextlib.closing(process):
            with Client(f"{folder}/socket") as connection:
                yield call
            next(process, None)
