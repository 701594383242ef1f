"""Real scheduler and worker processes on loopback."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import pytest
import tiny
from distributed import Client, LocalCluster
from helpers import contents, convert

from orcasaq import OrcaError
from orcasaq.artifact.naming import JOURNAL
from orcasaq.converting.cluster import Cluster
from orcasaq.converting.job import Job
from orcasaq.source.checkpoint import open_checkpoint
from tools.loopback_hub import COMMIT, REPO, LoopbackHub, Reply, Request
from tools.sweep import line_replica

QUIET = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture
def cluster(tmp_path):
    file, processes = tmp_path / "scheduler.json", []

    def start(kind, *flags):
        command = [
            sys.executable,
            "-m",
            f"distributed.cli.dask_{kind}",
            "--scheduler-file",
            file,
            *QUIET,
            *flags,
        ]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL))

    try:
        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "1", "--no-nanny")
        deadline = time.monotonic() + 120
        while not (file.exists() and file.read_text().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_build_equals_a_local_one_when_a_worker_dies_midway(cluster, release, tmp_path, monkeypatch):
    address, workers = cluster
    with Client(address) as client:
        client.wait_for_workers(2, timeout=120)
    convert(release, tmp_path / "local", "4,3")
    monkeypatch.setattr("orcasaq.verifying.survey.CHUNK_BYTES", 10_000)
    finished, record = [], Job.add

    def kill_one(job, receipt, awaited):
        finished.append(receipt)
        if len(finished) == 5:
            workers[0].kill()
        record(job, receipt, awaited)

    monkeypatch.setattr(Job, "add", kill_one)
    monkeypatch.setattr("orcasaq.converting.bundles.quantize", None)  # No rounding happens in this process.
    convert(release, tmp_path / "cluster", "4,3", scheduler=address)
    assert len(finished) > 20 and workers[0].poll() is not None
    assert contents(tmp_path / "cluster") == contents(tmp_path / "local")


def test_a_cluster_copies_rounds_and_computes_as_threads_do(cluster, replicas, tmp_path):
    source = line_replica("inkling_mm_model-nvfp4", replicas).source
    convert(source, tmp_path / "local", "4,3")
    convert(source, tmp_path / "cluster", "4,3", scheduler=cluster[0])
    assert contents(tmp_path / "cluster") == contents(tmp_path / "local")


@pytest.fixture
def hub(release, tmp_path, monkeypatch):
    tiny.reshard(release)
    with LoopbackHub(release).serving() as hub:
        for name, value in hub.environment(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        yield hub


def test_workers_check_what_they_stream(hub, cluster, release, out, tmp_path, cli):
    def spoil_a_last_byte(request, reply):
        if request.kind != "storage" or reply.part.stop != reply.file.stat().st_size or len(reply.part) < 100_000:
            return reply
        data = reply.file.read_bytes()[reply.part.start :]
        return Reply(reply.status, reply.headers, data[:-1] + bytes([data[-1] ^ 1]))

    command = ("convert", REPO, "-o", out, "--no-runtime-check", "--scheduler", cluster[0])
    hub.interfere = spoil_a_last_byte
    assert "damaged on the way" in cli(*command, code=1).stderr
    hub.interfere = lambda _, reply: reply
    with Client(cluster[0]) as client:  # Each worker has one thread, so its cancelled task ends before this runs.
        client.wait_for_workers(2, timeout=120)
        client.gather([client.submit(int, workers=[worker], pure=False) for worker in client.nthreads()])
    hub.requests.clear()
    cli(*command)
    resolves = [hub.requests[Request("resolve", shard.name)] for shard in release.glob("*.safetensors")]
    assert max(resolves) <= 1 + len(resolves)  # The command, and each shard's task, as their scales are scattered.
    convert(release, tmp_path / "local")
    assert contents(out)["model.safetensors"] == contents(tmp_path / "local")["model.safetensors"]


def test_a_norm_that_only_the_command_got_wrong_is_noticed(hub, cluster, release, out, tmp_path, cli):
    """Although the workers have the release in their cache, which vouches for nobody's download."""
    shutil.copytree(release, tmp_path / "hf/hub/models--acme--model/snapshots" / COMMIT)
    cli = partial(cli, env=hub.environment(tmp_path / "the command's own"))
    norm = open_checkpoint(release).tensors["model.layers.1.post_attention_layernorm.weight"]

    def spoil_small_reads(request, reply):
        if request.file != norm.file or norm.start not in reply.part or len(reply.part) > 10_000:
            return reply
        data = bytearray(reply.file.read_bytes())
        data[norm.start] ^= 0x40
        return Reply(reply.status, reply.headers, bytes(data[reply.part.start : reply.part.stop]))

    hub.interfere = spoil_small_reads
    command = ("convert", REPO, "-o", out, "--no-runtime-check", "--scheduler", cluster[0])
    assert "two downloads" in cli(*command, code=1).stderr
    hub.interfere = lambda _, reply: reply
    cli(*command)
    convert(release, tmp_path / "local")
    assert contents(out)["model.safetensors"] == contents(tmp_path / "local")["model.safetensors"]


def test_a_lost_scheduler_is_named(out):
    with LocalCluster(n_workers=0, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as local:
        workers = Cluster(local.scheduler_address, out)
    workers._client.rpc.timeout = 0.1  # Of each new connection.
    with closing(workers), pytest.raises(OrcaError, match=r"lost the scheduler at tcp://127\.0\.0\.1.*carry on"):
        list(workers.map(int, ["1"]))


def test_a_task_stops_when_its_job_has(cluster, out):
    def work(name):
        from orcasaq.stopping import pause

        if name == "fails":
            while not (out / "begun").exists():
                pause(0.01)
            raise OrcaError("failed")
        (out / "begun").touch()
        try:
            pause(3600)
        finally:
            (out / "stopped").touch()

    out.mkdir()
    (out / JOURNAL).touch()
    with closing(Cluster(cluster[0], out)) as workers, pytest.raises(OrcaError, match="failed"):
        workers._client.wait_for_workers(2, timeout=120)
        list(workers.map(work, ["fails", "goes on"]))
    deadline = time.monotonic() + 120
    while not (out / "stopped").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_bad_address_is_refused_before_any_output(release, out):
    with pytest.raises(OrcaError, match="can't reach a dask scheduler"):
        convert(release, out, scheduler="nonsense://127.0.0.1:1")
    assert not out.exists()


@pytest.mark.parametrize("resumed_on_the_cluster", [False, True])
def test_an_interrupted_job_keeps_the_clusters_work(
    cluster, release, tmp_path, out, small_chunks, monkeypatch, resumed_on_the_cluster
):
    address, workers = cluster
    done, add = [], Job.add
    interruptions = [OrcaError("interrupted")] * resumed_on_the_cluster

    def stop_after_ten(job, receipt, awaited):
        if len(done) == 10 and interruptions:
            raise interruptions.pop()
        add(job, receipt, awaited)
        done.append(receipt.key)
        if len(done) != 10 or resumed_on_the_cluster:
            return
        monkeypatch.setattr("orcasaq.converting.cluster.WORKER_WAIT_SECONDS", 1)
        for worker in workers:
            worker.kill()

    convert(release, tmp_path / "local")
    monkeypatch.setattr(Job, "add", stop_after_ten)
    with pytest.raises(OrcaError, match="interrupted" if resumed_on_the_cluster else "no worker"):
        convert(release, out, scheduler=address)
    saved = len(done)
    convert(release, out, scheduler=address if resumed_on_the_cluster else None)
    assert len(done) == len(set(done)) > saved >= 10
    assert contents(out) == contents(tmp_path / "local")
