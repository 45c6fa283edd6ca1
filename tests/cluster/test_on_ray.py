"""What needs a real Ray. Each worker takes seconds to start, so a test checks several things at once."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError
from tests.cluster.starting import until_ray_starts
from tests.support.models import write_gguf

RUNNING = r"^\S*running\S* (\S+)$"


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def test_a_job_survives_the_death_of_one_of_two_workers(cluster, on_ray, path, model, tmp_path):
    prompts = [f"Story {number}:" for number in range(48)]
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    (journals := tmp_path / "journals").mkdir()

    def keep_a_journal():
        """Each worker notes the rows that it starts, and the first to reach row 26 is killed in the middle of it."""
        journal, agenerate = journals / str(os.getpid()), pyllm.Model.agenerate
        journal.touch()
        while len(list(journals.iterdir())) < 2:
            time.sleep(0.05)

        def die(_):
            (tmp_path / "killed").write_text(journal.name)
            os.kill(os.getpid(), signal.SIGKILL)

        def noted(model, prompt, **options):
            with journal.open("a") as file:
                file.write(f"{model._settings.threads} {prompt}\n")
            if prompt == prompts[26] and not (tmp_path / "killed").exists():
                options["on_eval"] = die
            time.sleep(0.05)  # So that one worker cannot finish the job while the other loads.
            return agenerate(model, prompt, **options)

        pyllm.Model.agenerate = noted

    workers = cluster.Workers(path, count=2, cpus=2, setup=keep_a_journal)
    output, options = tmp_path / "out.jsonl", {"max_tokens": 16, "temperature": 1.0}
    summary = on_ray(lambda: cluster.generate_file(source, output, workers, batch_rows=4, **options))

    assert summary == cluster.Summary(48, 0, None)
    rows = read_lines(output)
    assert [row["prompt"] for row in rows] == prompts
    for row in rows:
        alone = model.generate(row["prompt"], seed=row["sampling_seed"], **options)
        assert (row["generated_text"], row["generated_tokens"]) == (alone.text, alone.tokens)
    started = {journal.name: journal.read_text().splitlines() for journal in journals.iterdir()}
    assert f"2 {prompts[26]}" in started.pop((tmp_path / "killed").read_text())
    assert Counter(line for lines in started.values() for line in lines)[f"2 {prompts[26]}"] == 1


def test_datasets(cluster, on_ray, path, model):
    items = [{"id": number, "prompt": "Once", "max_tokens": 5 + number} for number in range(9)]
    items[4]["prompt"] = None
    options = {"temperature": 2.0, "ignore_eos": True}

    def run():
        import pyarrow as pa
        import ray

        def on_the_gpu():
            load = pyllm.load

            def checked(*arguments, **options):
                model = load(*arguments, **options)
                assert ray.get_gpu_ids()
                assert "cuda:0" in str(model.placement())
                return model

            pyllm.load = checked

        dataset = ray.data.from_arrow(pa.Table.from_pylist(items))
        dataset = cluster.generate(dataset, cluster.Workers(path, count=1, cpus=1), batch_rows=1, **options)
        embedders = cluster.Workers(path, cpus=1, gpus=1, setup=on_the_gpu)
        dataset = cluster.embed(dataset, embedders, column="prompt", prefix="prompt_")
        blocks = list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
        return pa.concat_tables(blocks).sort_by("id").to_pylist()

    rows = on_ray(run)
    assert [{name: row[name] for name in items[0]} for row in rows] == items
    bad = rows.pop(4)
    assert "has no 'prompt'" in bad["error"]
    assert "has no 'prompt'" in bad["prompt_error"]
    assert len({row["sampling_seed"] for row in rows}) == 8
    for row in rows:
        alone = model.generate("Once", max_tokens=row["max_tokens"], seed=row["sampling_seed"], **options)
        assert row["generated_tokens"] == alone.tokens
        np.testing.assert_allclose(row["prompt_embedding"], model.embed("Once"), atol=1e-3)


def test_a_model_that_cannot_load_is_tried_once(cluster, on_ray, tmp_path):
    (broken := tmp_path / "broken.gguf").write_text("<html>")
    source, tries = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}] * 8), tmp_path / "tries"

    def count():
        with tries.open("a") as file:
            file.write("x")

    def run():
        import ray

        workers = cluster.Workers(broken, setup=count)
        with pytest.raises(ModelFileError, match="is a web page") as held:
            cluster.generate(ray.data.from_items([{"prompt": "a"}]), workers).take_all()
        # The failed dataset's worker may still have its CPUs, and this job must not wait for those.
        with pytest.raises(ModelFileError, match=r"^'\S+broken.gguf' is a web page"):
            cluster.generate_file(source, tmp_path / "out.jsonl", workers, batch_rows=1)
        del held

    on_ray(run)
    assert tries.read_text() == "xx"
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("moment", ["loading", "running"])
def test_a_worker_that_always_dies_ends_the_job(cluster, on_ray, path, tmp_path, moment):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}])

    def doom():
        def die(*_, **__):
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(*((pyllm, "load") if moment == "loading" else (pyllm.Model, "agenerate")), die)

    def run():
        # With both numbers, it waits for the CPUs that an earlier test's workers may still have.
        workers = cluster.Workers(path, count=1, cpus=1, retries=1, setup=doom)
        with pytest.raises(cluster.WorkerError, match="a worker died, with retries=1"):
            cluster.generate_file(source, tmp_path / "out.jsonl", workers)

    on_ray(run)


def test_replicas_stream_and_stop_for_a_client_that_leaves(cluster, on_ray, tmp_path):
    pytest.importorskip("openai")
    from pyllm.server import Settings

    path = write_gguf(tmp_path / "model.gguf", context_length=1 << 20)
    ask = [{"role": "user", "content": "Hi"}]
    endless = {"model": "tiny", "prompt": "a", "max_tokens": 1_000_000, "extra_body": {"ignore_eos": True}}

    def run():
        import openai
        from ray import serve

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=60)

        def wait_for_running(counts):
            """Until the replicas, told apart by the answer's header, run these numbers of requests."""
            seen, deadline = {}, time.monotonic() + 60
            while sorted(seen.values()) != counts:
                assert time.monotonic() < deadline, seen
                with urlopen(Request(f"{url}/metrics", headers={"x-api-key": "key"})) as response:
                    seen[response.headers["replica"]] = float(re.search(RUNNING, response.read().decode(), re.M)[1])

        def sign_answers():
            import pyllm.server

            create_app = pyllm.server.create_app

            def signing(app):
                async def call(scope, receive, send):
                    async def sign(message):
                        if "headers" in message:
                            message["headers"] = [*message["headers"], (b"replica", b"%d" % os.getpid())]
                        await send(message)

                    await app(scope, receive, sign)

                return call

            def signed(*arguments):
                app = create_app(*arguments)
                app.add_middleware(signing)
                return app

            pyllm.server.create_app = signed

        serve.start(http_options={"host": "127.0.0.1", "port": port})
        try:
            workers = cluster.Workers(path, count=2, cpus=1, setup=sign_answers)
            serve.run(cluster.application(workers, Settings(alias="tiny", api_keys=["key"])))
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
            stream = client.chat.completions.create(model="tiny", messages=ask, max_tokens=20, seed=1, stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)

            with client.completions.create(**endless, stream=True) as stream:
                next(stream)  # It would never come if Serve held the answer back.
                wait_for_running([0, 1])
            wait_for_running([0, 0])
            with socket.create_connection(("127.0.0.1", port)) as caller:
                body = json.dumps({"prompt": "a", "max_tokens": 1_000_000, "ignore_eos": True})
                head = f"POST /v1/completions HTTP/1.1|Host: localhost|X-Api-Key: key|Content-Length: {len(body)}||"
                caller.sendall((head.replace("|", "\r\n") + body).encode())
                wait_for_running([0, 1])
            wait_for_running([0, 0])
        finally:
            serve.shutdown()
        return text

    with pyllm.load(path, threads=1) as model:
        assert on_ray(run) == model.chat(ask, max_tokens=20, seed=1).text != ""


def test_ray_stays_on_loopback(on_ray):
    """It comes after the others, to see what they did too."""
    from pyllm.cluster.isolation import namespace_command

    def look():
        import psutil
        import ray

        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        commands, addresses = [], []
        for process in processes:
            try:
                commands += process.cmdline()
                addresses += [end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end]
            except psutil.NoSuchProcess:
                continue
        names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
        unroutable = int(values[names.index("OutNoRoutes")])
        return ray.util.get_node_ip_address(), commands, addresses, set(psutil.net_if_addrs()), unroutable

    node, commands, addresses, interfaces, unroutable = on_ray(look)
    assert node == "127.0.0.1"
    assert any(word.endswith("gcs_server") for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)
    assert {ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses} == {True}
    if namespace_command():  # There, the kernel counts each attempt to reach another host.
        assert (interfaces, unroutable) == ({"lo"}, 0)


def test_the_command_starts_and_ends_a_ray_of_its_own(cluster, path, model, tmp_path, pytestconfig):
    psutil = pytest.importorskip("psutil")
    write_lines(tmp_path / "in.jsonl", [{"prompt": "Once"}])
    command = [sys.executable, "-m", "pyllm", "batch", path, "-i", "in.jsonl", "-o", "out.jsonl", "-n9", "--temp=0"]
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "RAY_ADDRESS": ""}

    def run():
        offspring = set()
        with psutil.Popen([*command, "--cpus=1"], cwd=tmp_path, env=environment, stderr=subprocess.PIPE) as process:
            while process.poll() is None:
                offspring.update(process.children(recursive=True))
                time.sleep(0.3)
            return offspring, process.stderr.read().decode()

    offspring, printed = until_ray_starts(run)
    assert printed == "wrote 1 row to 'out.jsonl'\n"
    [row] = read_lines(tmp_path / "out.jsonl")
    assert row["generated_tokens"] == model.generate("Once", max_tokens=9, temperature=0).tokens
    assert len(offspring) > 3
    _, left = psutil.wait_procs(offspring, timeout=60)
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
