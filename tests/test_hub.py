"""Streaming through the real huggingface_hub client, from a loopback server that misbehaves."""

import json
import re
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from helpers import contents, convert

from tools.sweep import line_replica
from tools.synthetic import write_release

SHA = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if self.headers.get("Authorization") != "Bearer hf_test":
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/models/acme/tiny"):
            if "/revision/" in self.path and "/revision/v1" not in self.path:
                return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.reply(200, json.dumps({"id": "acme/tiny", "sha": SHA, "siblings": files}).encode())
        name = self.path.removeprefix(f"/acme/tiny/resolve/{SHA}/")
        if hub.signed and "Signature" not in self.path and name.endswith(".safetensors"):
            return self.reply(302, headers={"Location": "/cdn/shard?Expires=1&Signature=SECRET"})
        if "Signature" in self.path:
            return self.reply(hub.signed.pop(0) if len(hub.signed) > 1 else hub.signed[0])
        data = (hub.folder / name).read_bytes()
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = data[start : last + 1]
        fault = hub.faults.pop() if hub.faults and len(body) > 20_000 else None
        if fault == "drop":
            return self.connection.close()
        if isinstance(fault, int):
            return self.reply(fault)
        sent = body[: len(body) // 2] if fault else body
        hub.served[name] += len(sent)
        hub.large_ranges += len(sent) > 20_000
        promised = len(body if fault == "cut" else sent)
        self.reply(
            206,
            sent,
            {
                "Content-Range": f"bytes {start}-{start + promised - 1}/{len(data)}",
                "Content-Length": promised,
            },
        )

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(release, tmp_path):
    tiny.reshard(release)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.served = release, [], Counter()
        server.large_ranges = 0
        server.signed = []  # If set, shards redirect to a signed URL, which answers with these codes.
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_TOKEN": "hf_test",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def assert_same_build(out, release, tmp_path):
    convert(release, tmp_path / "local")
    found = contents(out)
    source = json.loads(found["orcasaq.json"])["source"]
    assert (source["name"], source["revision"]) == ("acme/tiny", SHA)
    assert found | {"orcasaq.json": b""} == contents(tmp_path / "local") | {"orcasaq.json": b""}


def test_plan_fetches_headers_only(hub, release, cli):
    assert json.loads(cli("plan", "acme/tiny", "--json", env=hub.env).stdout)["revision"] == SHA
    for shard in release.glob("*.safetensors"):
        assert hub.served[shard.name] <= 9 + int.from_bytes(shard.read_bytes()[:8], "little")


def test_convert_survives_faults_and_caches_nothing(hub, release, out, tmp_path, cli):
    hub.faults = ["drop", 429, "short", 503, "cut", "short", 500]
    cli("convert", "acme/tiny", "-o", out, "--revision", "v1", env=hub.env)
    assert not hub.faults
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert_same_build(out, release, tmp_path)


def test_a_4_bit_release_is_traced_copied_and_rounded_from_the_hub(hub, replicas, out, tmp_path, cli):
    hub.folder = line_replica("inkling2-nvfp4", replicas).source
    cli("convert", "acme/tiny", "-o", out, "--bits", "4,3", env=hub.env)
    convert(hub.folder, tmp_path / "local", "4,3")
    for shard in ("4bit/model.safetensors", "3bit/model.safetensors"):
        assert contents(out)[shard] == contents(tmp_path / "local")[shard]


@pytest.mark.parametrize("offline", ["0", "1"])
def test_cached_shards_are_used(hub, release, out, tmp_path, cli, offline):
    cached = tmp_path / "hf/hub/models--acme--tiny"
    shutil.copytree(release, cached / "snapshots" / SHA)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(SHA)
    cli("convert", "acme/tiny", "-o", out, env=hub.env | {"HF_HUB_OFFLINE": offline})
    assert not hub.served
    assert_same_build(out, release, tmp_path)


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ((), {"HF_TOKEN": "hf_wrong"}, "hf auth login"),
        (("--revision", "v2"), {}, "no such revision"),
        ((), {"HF_HUB_OFFLINE": "1"}, "offline mode"),
    ],
)
def test_refusals_name_their_cause(hub, cli, flags, env, message):
    assert message in cli("plan", "acme/tiny", *flags, env=hub.env | env, code=1).stderr


def test_a_signed_url_is_never_printed(hub, cli):
    hub.signed = [503, 403]
    error = cli("plan", "acme/tiny", env=hub.env, code=1).stderr
    assert "403" in error and "SECRET" not in error


def test_a_finished_job_is_known_by_its_commit_and_not_downloaded_again(hub, release, out, cli):
    cli("convert", "acme/tiny", "-o", out, "--no-runtime-check", env=hub.env)
    first = sum(hub.served.values())
    assert first < 1.2 * sum(map(len, contents(release).values()))
    cli("convert", "acme/tiny", "-o", out, "--no-runtime-check", env=hub.env)
    assert sum(hub.served.values()) < 1.2 * first


def test_an_audit_reads_a_layers_experts_from_the_hub_in_a_few_ranges(hub, out, tmp_path, cli):
    hub.folder = tmp_path / "wide"
    write_release(hub.folder, 2, 64, hidden=256, inner=256)
    tiny.save_tokenizer(hub.folder)
    tiny.edit_config(hub.folder, tie_word_embeddings=False)
    cli("audit", "acme/tiny", "-o", out, "--max-tokens", 64, "--device", "cpu", env=hub.env)
    shards = list(hub.folder.glob("*.safetensors"))
    assert sum(hub.served[shard.name] for shard in shards) < 2.2 * sum(shard.stat().st_size for shard in shards)
    assert hub.large_ranges <= 2 * 12  # In each read, of 384 matrices of experts and the rest.
