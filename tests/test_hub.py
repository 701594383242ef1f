"""Streaming through the real huggingface_hub client, from a loopback server that has the Hub's ways and misbehaves."""

import gc
import itertools
import json
import os
import pickle
import shutil
import threading
import time
import weakref
from collections import defaultdict
from email.utils import formatdate

import pytest
import tiny
from helpers import contents, convert, interrupt, plan
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import orcasaq
from orcasaq import OrcaError
from orcasaq.converting import resuming
from orcasaq.converting.workers import Threads
from orcasaq.formats.safetensors import Span
from orcasaq.source.checkpoint import open_checkpoint
from orcasaq.source.hub import retrying
from orcasaq.source.hub.repo import PART_BYTES
from orcasaq.verifying.survey import CHUNK_BYTES
from tools.loopback_hub import COMMIT, REPO, TAG, Limits, LoopbackHub, Reply, Request
from tools.sweep import line_replica
from tools.synthetic import write_release


@pytest.fixture
def hub(release, tmp_path, monkeypatch, small_chunks):
    """This process and its children know no other Hub."""
    tiny.reshard(release)
    with LoopbackHub(release).serving() as hub:
        for name, value in hub.environment(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", os.environ["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("orcasaq.source.hub.repo.PART_BYTES", 10_000)
        yield hub


class Clock:
    """Each thread's waits pass at once."""

    def __init__(self):
        self.now = 0
        self._of_thread = threading.local()
        self._lock = threading.Lock()

    def read(self):
        self._of_thread.seen = self.now
        return self._of_thread.seen

    def pause(self, seconds):
        """From when this thread last looked, as another may have moved the clock since."""
        time.sleep(0.001)
        with self._lock:
            self.now = max(self.now, self._of_thread.seen + seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(retrying, "monotonic", clock.read)
    monkeypatch.setattr(retrying, "pause", clock.pause)
    monkeypatch.setattr(retrying, "_resume_at", 0)
    return clock


def shards_of(folder):
    return sorted(path.name for path in folder.glob("*.safetensors"))


def is_weights(request, reply):
    return request.kind == "storage" and len(reply.part) > 8000 and reply.part.start > 8


def first_bytes(reply, count):
    """The connection then drops."""
    return reply._replace(part=reply.part[:count], headers=reply.headers | {"Content-Length": len(reply.part)})


def flipped(reply, offset, mask):
    data = bytearray(reply.file.read_bytes())
    data[offset] ^= mask
    return Reply(reply.status, reply.headers, bytes(data[reply.part.start : reply.part.stop]))


def flip(hub, file, offset, which=None, mask=1):
    """In every reply that holds this byte, or only in the one with that number."""
    seen = []

    def interfere(request, reply):
        if request.file != file or offset not in reply.part:
            return reply
        seen.append(reply)
        return flipped(reply, offset, mask) if which in (None, len(seen)) else reply

    hub.interfere = interfere


def behave(hub):
    hub.interfere = lambda _, reply: reply
    hub.served.clear()


def assert_same_build(out, release, tmp_path, **options):
    convert(release, tmp_path / "local", **options)
    found = contents(out)
    source = json.loads(found["orcasaq.json"])["source"]
    assert (source["name"], source["revision"]) == (REPO, COMMIT)
    assert found | {"orcasaq.json": b""} == contents(tmp_path / "local") | {"orcasaq.json": b""}


def test_plan_fetches_headers_only(hub, release):
    assert plan(REPO)["revision"] == COMMIT
    for shard in release.glob("*.safetensors"):
        assert hub.served[shard.name] == 8 + int.from_bytes(shard.read_bytes()[:8], "little")


def test_each_shard_is_resolved_once_however_many_ranges_it_takes(hub, release, out, tmp_path):
    hub.limits = Limits(resolves=30)
    convert(REPO, out, revision=TAG)
    orcasaq.verify(out, REPO)
    for shard in shards_of(release):
        assert hub.requests[Request("resolve", shard)] == 2  # One for each verb.
        assert hub.requests[Request("storage", shard)] > 30
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert_same_build(out, release, tmp_path)


def test_several_widths_are_verified_in_the_download_that_one_takes(hub, out):
    convert(REPO, out, "6,4,2")
    served = []
    hub.interfere = lambda _, reply: served.append(len(reply.part) if reply.file else 0) or reply
    orcasaq.verify(out / "4bit", REPO)
    for_one = sum(served)
    served.clear()
    assert len(orcasaq.verify(out, REPO)) == 3
    assert sum(served) == for_one > 0


def test_an_expired_url_is_resolved_once_more(hub, release, out, tmp_path):
    requests = itertools.count()

    def expire(request, reply):
        if next(requests) == 60:
            hub.grants.clear()
        return reply

    hub.interfere = expire
    convert(REPO, out)
    assert {hub.requests[Request("resolve", shard)] for shard in shards_of(release)} == {2}
    assert_same_build(out, release, tmp_path)


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_mirror_without_redirects_sizes_or_hashes_serves_too(hub, release, out, tmp_path, ignores_ranges):
    hub.redirects = hub.publishes_hashes = False
    if ignores_ranges:
        hub.interfere = lambda _, reply: (
            Reply(200, file=reply.file, part=range(reply.file.stat().st_size)) if reply.file else reply
        )
    convert(REPO, out)
    assert_same_build(out, release, tmp_path)


def test_every_request_goes_through_the_users_proxy(hub, cli):
    cli("plan", REPO, "--no-runtime-check", env={"http_proxy": hub.url, "NO_PROXY": "", "no_proxy": ""})
    assert len(hub.proxied) == 2 and hub.proxied.total() == hub.requests.total()


def test_passing_faults_of_every_kind_are_survived(hub, release, out, tmp_path, clock):
    faults = [
        lambda _: None,
        lambda reply: first_bytes(reply, 0),
        lambda reply: first_bytes(reply, 5000),
        lambda reply: reply._replace(part=reply.part[:5000]),
        lambda reply: reply._replace(part=range(0)),
        *(lambda _, status=status: Reply(status) for status in (408, 429, 500, 502, 503, 504)),
    ]
    hub.interfere = lambda request, reply: faults.pop()(reply) if is_weights(request, reply) and faults else reply
    convert(REPO, out)
    assert not faults
    assert_same_build(out, release, tmp_path)


def test_a_connection_that_always_drops_but_makes_progress_is_enough(hub, release, out, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("orcasaq.source.hub.repo.PART_BYTES", 1 << 20)
    hub.interfere = lambda request, reply: first_bytes(reply, 1500) if request.kind == "storage" else reply
    convert(REPO, out)
    assert clock.now == 0
    assert_same_build(out, release, tmp_path)


def outage(hub, clock, seconds, reply_meanwhile):
    def interfere(request, reply):
        has_begun = clock.now or hub.requests.total() > 60
        if has_begun and clock.now < seconds:
            hub.grants.clear()
            return reply_meanwhile
        return reply

    hub.interfere = interfere


@pytest.mark.parametrize(("meanwhile", "shown"), [(None, "no answer from the Hub"), (Reply(503), "HTTP 503")])
def test_an_outage_of_ten_minutes_is_waited_out_and_explained(
    hub, release, out, tmp_path, clock, capsys, meanwhile, shown
):
    outage(hub, clock, 600, meanwhile)
    convert(REPO, out, progress=True, threads=1)
    assert 600 <= clock.now < 700
    bars = capsys.readouterr().err.replace("\r", "\n").split("\n")
    assert any(line.startswith("Converting") and shown in line for line in bars)
    assert "Hub" not in [line for line in bars if line.strip()][-1]
    assert_same_build(out, release, tmp_path)


def test_an_outage_that_doesnt_end_is_named_and_the_job_carries_on_later(hub, release, out, tmp_path, clock):
    outage(hub, clock, float("inf"), Reply(503))
    with pytest.raises(OrcaError, match=r"can't fetch model.*safetensors: .*503"):
        convert(REPO, out, threads=1)
    assert clock.now >= retrying.PATIENCE
    behave(hub)
    convert(REPO, out)
    assert_same_build(out, release, tmp_path)


@pytest.mark.parametrize("kind", ["listing", "resolve", "storage"])
@pytest.mark.parametrize(
    ("status", "header", "value"),
    [(429, "Retry-After", "200"), (503, "Retry-After", "date"), (429, "RateLimit", '"resolvers";r=0;t=200')],
)
def test_a_wait_that_the_hub_asks_for_is_kept(hub, clock, caplog, kind, status, header, value):
    value = formatdate(time.time() + 230, usegmt=True) if value == "date" else value
    refusals = [Reply(status, {header: value})]
    hub.interfere = lambda request, reply: refusals.pop() if request.kind == kind and refusals else reply
    open_checkpoint(REPO)
    assert 200 <= clock.now <= 232
    assert "waiting 2" in caplog.text


@pytest.mark.parametrize(
    "refusal", [Reply(429, {"Retry-After": 86400}), Reply(429, {"X-Error-Code": "EgressLimitReached"})]
)
def test_a_limit_that_wont_lift_soon_is_not_waited_for(hub, clock, refusal):
    hub.interfere = lambda request, reply: refusal if request.kind == "resolve" else reply
    with pytest.raises(OrcaError, match="429"):
        open_checkpoint(REPO)
    assert clock.now == 0


def test_a_hub_that_never_answered_is_not_waited_for(hub, clock):
    hub.interfere = lambda *_: None
    with pytest.raises(OrcaError, match="is not a folder, and the Hub can't give it"):
        open_checkpoint(REPO)
    assert clock.now < 10


@pytest.mark.parametrize(
    ("suffix", "which"),
    [
        ("experts.1.up_proj.weight", None),
        ("experts.1.up_proj.weight_scale_inv", None),
        ("experts.1.up_proj.weight_scale_inv", 1),
        ("experts.1.up_proj.weight_scale_inv", 2),
        ("1.post_attention_layernorm.weight", 1),
    ],
)
@pytest.mark.parametrize("is_one_shard", [False, True])
def test_a_flipped_bit_never_reaches_a_finished_build(
    hub, releases, out, tmp_path, monkeypatch, suffix, which, is_one_shard
):
    release = hub.folder = releases() if is_one_shard else hub.folder
    monkeypatch.setattr("orcasaq.source.hub.repo.WORTH_A_REQUEST", 0)
    stored = next(each for name, each in open_checkpoint(release).tensors.items() if name.endswith(suffix))
    flip(hub, stored.file, stored.start, which)
    with pytest.raises(OrcaError, match=f"{stored.file}.*damaged on the way"):
        convert(REPO, out)
    assert not (out / "config.json").exists()
    behave(hub)
    convert(REPO, out)
    assert_same_build(out, release, tmp_path)


@pytest.mark.parametrize("ending", ["up_proj.weight_scale_inv", "post_attention_layernorm.weight"])
def test_work_that_rests_on_a_later_shards_damage_is_done_again(hub, out, tmp_path, monkeypatch, ending):
    monkeypatch.setattr("orcasaq.source.hub.repo.PART_BYTES", 100_000)
    release = hub.folder = tmp_path / "by-layer"
    write_release(release, 3, 2, hidden=128, inner=128, vocab=256)
    first, _, last = shards_of(release)
    tensors = load_file(release / first)
    name = next(name for name in tensors if name.endswith(ending))
    save_file(load_file(release / last) | {name: tensors.pop(name)}, release / "moved")
    (release / "moved").replace(release / last)
    save_file(tensors, release / "rest")
    (release / "rest").replace(release / first)
    stored = open_checkpoint(release).tensors[name]
    flip(hub, last, stored.start + (2 if stored.dtype == "F32" else 0), mask=0x40)
    with pytest.raises(OrcaError, match=f"{last} doesn't have the hash"):
        convert(REPO, out, threads=1)
    behave(hub)
    convert(REPO, out)
    assert_same_build(out, release, tmp_path)


def test_a_failed_try_doesnt_keep_its_buffer(hub, clock):
    store = open_checkpoint(REPO).store
    refusals = [Reply(503), None]
    hub.interfere = lambda request, reply: refusals.pop() if refusals else reply
    span = Span(shards_of(hub.folder)[0], 1000, 9000)
    gc.disable()
    try:
        buffer = weakref.ref(store.prefetch([span])(span).obj)
        for thread in threading.enumerate():
            if thread.name.endswith("(run)"):
                thread.join()
        assert buffer() is None
    finally:
        gc.enable()


def test_a_long_upload_that_drops_is_tried_again(clock):
    failures = [ConnectionError(), ConnectionError()]

    def upload():
        clock.now += 3600
        if failures:
            raise failures.pop()
        return "done"

    assert retrying.persistently(upload) == "done"


def test_the_second_read_of_a_calibrated_conversion_is_checked_too(hub, release, out, monkeypatch):
    from orcasaq.converting import converter

    stored = next(each for name, each in open_checkpoint(release).tensors.items() if "experts.1.up_proj" in name)
    write = converter.write_calibrated
    monkeypatch.setattr(
        converter, "write_calibrated", lambda *given: flip(hub, stored.file, stored.start) or write(*given)
    )
    with pytest.raises(OrcaError, match="two downloads"):
        convert(REPO, out, rounding="calibrated", max_tokens=256, device="cpu")
    with pytest.raises(OrcaError, match="two downloads"):  # This run hashes nothing.
        convert(REPO, out, rounding="calibrated", max_tokens=256, device="cpu")


def test_a_small_file_is_checked_against_its_git_hash(hub):
    flip(hub, "tokenizer.json", 200)
    with pytest.raises(OrcaError, match=r"tokenizer\.json doesn't have the hash"):
        plan(REPO)


def test_a_resumed_job_downloads_only_the_shards_that_had_not_passed_their_check(hub, out, tmp_path):
    release = hub.folder = tmp_path / "by-layer"
    write_release(release, 3, 8, hidden=128, inner=128, vocab=256)
    first, *_, last = shards_of(release)
    flip(hub, last, (release / last).stat().st_size - 1)
    with pytest.raises(OrcaError, match="damaged on the way"):
        convert(REPO, out, threads=1)
    behave(hub)
    convert(REPO, out)
    assert hub.served[first] < (release / first).stat().st_size / 2
    assert hub.served[last] >= (release / last).stat().st_size
    assert_same_build(out, release, tmp_path)


def test_damaged_output_is_mended_from_a_shard_that_is_checked_again(hub, release, out, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("orcasaq.converting.job.Job.finish", lambda *_: 1 / 0)
        convert(REPO, out)
    with (out / shards_of(out)[1]).open("r+b") as shard:
        shard.seek(-100, os.SEEK_END)
        shard.write(bytes(100))
    convert(REPO, out)
    assert_same_build(out, release, tmp_path)


@pytest.mark.parametrize("stalls_at", ["header", "weights"])
def test_one_ctrl_c_stops_a_stalled_download(hub, out, stalls_at):
    stalled, released = threading.Event(), threading.Event()

    def stall(request, reply):
        if request.kind == "storage" and (stalls_at == "header" or len(reply.part) > 100_000):
            stalled.set()
            released.wait()
        return reply

    hub.interfere = stall
    interrupt(
        ["convert", REPO, "-o", out, "--no-runtime-check"], stalled, released, {"HF_HUB_DOWNLOAD_TIMEOUT": "3600"}
    )
    assert not (out / "config.json").exists()


def test_a_4_bit_release_is_traced_copied_and_rounded_from_the_hub(hub, replicas, out, tmp_path):
    hub.folder = line_replica("inkling2-nvfp4", replicas).source
    convert(REPO, out, "4,3")
    convert(hub.folder, tmp_path / "local", "4,3")
    for width in ("4bit", "3bit"):
        for shard in shards_of(out / width):
            assert (out / width / shard).read_bytes() == (tmp_path / "local" / width / shard).read_bytes()
    orcasaq.verify(out, REPO)


@pytest.mark.parametrize("offline", [False, True])
def test_cached_shards_are_used(hub, release, out, tmp_path, monkeypatch, offline):
    cached = tmp_path / "hf/hub/models--acme--model"
    shutil.copytree(release, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    convert(REPO, out)
    assert not hub.served
    assert_same_build(out, release, tmp_path)


def test_a_partly_cached_release_downloads_the_rest(hub, release, out, tmp_path):
    first = shards_of(release)[0]
    cached = tmp_path / "hf/hub/models--acme--model/snapshots" / COMMIT
    cached.mkdir(parents=True)
    shutil.copy(release / first, cached)
    convert(REPO, out)
    assert first not in hub.served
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
    assert message in cli("plan", REPO, *flags, env=env, code=1).stderr


class Elsewhere(Threads):
    """Like a cluster's workers, these get a copy of what they are sent."""

    are_remote = True

    def map(self, function, items):
        return super().map(lambda item: pickle.loads(pickle.dumps(function))(item), items)


def test_work_from_the_cache_still_checks_downloads_when_a_cluster_carries_on(hub, release, out, tmp_path, monkeypatch):
    """No worker hashes the norm's shard, as all of that is done."""
    name = "model.layers.1.post_attention_layernorm.weight"
    index = json.loads((release / "model.safetensors.index.json").read_text())
    shard = release / index["weight_map"][name]
    tensors = load_file(shard)
    save_file({name: tensors.pop(name)}, release / "norm.safetensors")
    save_file(tensors, shard)
    index["weight_map"][name] = "norm.safetensors"
    (release / "model.safetensors.index.json").write_text(json.dumps(index))
    cached = shutil.copytree(release, tmp_path / "hf/hub/models--acme--model/snapshots" / COMMIT)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("orcasaq.converting.job.finish_build", None)
        convert(REPO, out)
    shutil.rmtree(cached)

    norm = open_checkpoint(release).tensors[name]

    def spoil(request, reply):
        return flipped(reply, norm.start + 1, 1) if request.file == norm.file and reply.file else reply

    def keep_over_a_sound_link(*arguments):
        behave(hub)
        kept = resuming.keep_earlier_chunks(*arguments)
        hub.interfere = spoil
        return kept

    hub.interfere = spoil
    monkeypatch.setattr("orcasaq.converting.converter.keep_earlier_chunks", keep_over_a_sound_link)
    monkeypatch.setattr("orcasaq.converting.conversion.Threads", Elsewhere)
    with pytest.raises(OrcaError, match="two downloads"):
        convert(REPO, out)


def test_a_weight_that_turns_to_nan_on_the_way_isnt_blamed_on_the_release(hub, release, out):
    weight = open_checkpoint(release).tensors["model.layers.1.mlp.experts.1.up_proj.weight"]
    offset = weight.start + 1000
    to_nan = (release / weight.file).read_bytes()[offset] ^ 0x7F
    hub.publishes_hashes = False  # Or the end of the shard could be noticed first.
    hub.interfere = lambda request, reply: (
        flipped(reply, offset, to_nan) if request.file == weight.file and offset in reply.part else reply
    )
    with pytest.raises(OrcaError, match=r"holds NaN.*damaged on the way"):
        convert(REPO, out)


def test_a_signed_url_is_never_printed(hub, cli):
    statuses = defaultdict(lambda: iter([503]))  # By file.
    hub.interfere = lambda request, reply: (
        Reply(next(statuses[request.file], 403)) if request.kind == "storage" else reply
    )
    error = cli("plan", REPO, code=1).stderr
    assert "403" in error and "HTTP 503 from the Hub" in error
    assert hub.grants and not any(signature in error for signature in hub.grants)


def test_a_finished_job_is_known_by_its_commit_and_not_downloaded_again(hub, release, out, monkeypatch):
    monkeypatch.setattr("orcasaq.verifying.survey.CHUNK_BYTES", 32 << 20)
    size = sum(map(len, contents(release).values()))
    convert(REPO, out)
    assert hub.served.total() < 1.3 * size
    hub.served.clear()
    convert(REPO, out)
    assert hub.served.total() < 0.2 * size


def test_an_audit_reads_a_layers_experts_from_the_hub_in_a_few_ranges(hub, out, tmp_path, cli_here, monkeypatch):
    monkeypatch.setattr("orcasaq.source.hub.repo.PART_BYTES", PART_BYTES)
    monkeypatch.setattr("orcasaq.verifying.survey.CHUNK_BYTES", CHUNK_BYTES)
    hub.folder = tmp_path / "wide"
    write_release(hub.folder, 2, 64, hidden=256, inner=256)
    tiny.save_tokenizer(hub.folder)
    tiny.edit_config(hub.folder, tie_word_embeddings=False)
    large = []
    hub.interfere = lambda _, reply: large.append(len(reply.part) > 20_000) or reply
    cli_here("audit", REPO, "-o", out, "--max-tokens", 64, "--device", "cpu")
    shards = list(hub.folder.glob("*.safetensors"))
    assert sum(hub.served[shard.name] for shard in shards) < 2.2 * sum(shard.stat().st_size for shard in shards)
    assert 0 < sum(large) <= 2 * 14  # In each read, of 384 matrices of experts and the rest.
