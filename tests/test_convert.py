import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import zlib

import pytest
import tiny
from helpers import contents, convert, count_writes, mlx_logits, peak_megabytes

import orcasaq
from orcasaq import OrcaError
from orcasaq.artifact.naming import JOURNAL
from orcasaq.converting.chunks import Chunks, outputs_by_tensor
from orcasaq.converting.journal import Journal
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.source.checkpoint import open_checkpoint
from tools.synthetic import write_release


def test_bytes_dont_depend_on_threads_slabs_or_other_widths(release, tmp_path, monkeypatch):
    before = contents(release)
    for bits in (4, 3):
        convert(release, tmp_path / "alone" / f"{bits}bit", bits, threads=1)
    monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", 2000)
    monkeypatch.setattr("orcasaq.verifying.survey.CHUNK_BYTES", 5000)
    convert(release, tmp_path / "together", [4, 3], threads=7)
    assert contents(tmp_path / "alone") == contents(tmp_path / "together")
    assert contents(release) == before


def test_the_source_is_read_once_for_all_widths(release, out, monkeypatch):
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: read.append(size) or pread(fd, size, at))
    convert(release, out, "6,4,3,2")
    assert sum(read) < 1.05 * sum(map(len, contents(release).values()))


def test_side_files_index_and_manifest(release, out, small_chunks):
    tiny.reshard(release)
    tiny.edit_config(
        release, _name_or_path="/home/someone/private", auto_map={"AutoTokenizer": ["tokenization_x.X", None]}
    )
    extras = {
        "chat_template.jinja": b"{{ x }}\r\n",
        "tiktoken.model": b"\xff\x00",
        "added_tokens.json": b"{ }",
        "LICENSE": b"",
        "tokenization_x.py": b"from .tools import y",
        "tools.py": b"y = 1",
    }
    for name, data in (extras | {"README.md": b"---\nlicense: mit\n---\n"}).items():
        (release / name).write_bytes(data)
    convert(release, out)
    files = contents(out)
    assert extras.items() <= files.items() and files["tokenizer.json"] == (release / "tokenizer.json").read_bytes()
    assert not any(b"/home/someone" in data or str(release).encode() in data for data in files.values())
    shards = set(json.loads(files["model.safetensors.index.json"])["weight_map"].values())
    assert shards == {name for name in files if name.endswith(".safetensors")} and len(shards) > 3
    manifest = json.loads(files.pop("orcasaq.json"))
    assert (manifest["format"], manifest["rounding"], manifest["policy"]["name"], manifest["license"]) == (
        2,
        "search",
        "orcasaq",
        {"license": "mit"},
    )
    assert manifest["files"] == {
        name: {"bytes": len(data), "crc32": f"{zlib.crc32(data):08x}"} for name, data in files.items()
    }
    assert mlx_logits(out).shape == (1, 24, 320)


def test_out_never_overwrites_anything_else(release, out):
    out.mkdir()
    (out / "thesis.tex").write_text("mine")
    for target, bits, message in [
        (out, 4, "thesis.tex"),
        (out, "4,3", "thesis.tex"),
        (release, 4, "inside the source"),
        (release / "sub", 4, "inside the source"),
        (out / "thesis.tex", 4, "is a file"),
    ]:
        with pytest.raises(OrcaError, match=message):
            convert(release, target, bits)
    assert contents(out) == {"thesis.tex": b"mine"} and not (release / "sub").exists()


def test_a_finished_build_is_kept_and_only_the_same_job_is_accepted(release, out):
    convert(release, out, "4,3")
    before, written = contents(out), (out / "4bit/model.safetensors").stat().st_mtime_ns
    convert(release, out, "4,3")
    with pytest.raises(OrcaError, match="different rounding"):
        convert(release, out, "4,3", rounding="nearest")
    assert contents(out) == before
    convert(release, out, "4,2")
    assert (out / "4bit/model.safetensors").stat().st_mtime_ns == written and len(orcasaq.verify(out)) == 3
    tiny.edit_tensors(release, lambda tensors: tensors["lm_head.weight"][-1].zero_() is None)
    with pytest.raises(OrcaError, match="different source"):
        convert(release, out, "4,3")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_an_interrupted_job_carries_on_and_refuses_changes(release, tmp_path, out, small_chunks, monkeypatch, error):
    with monkeypatch.context() as patch:
        whole = count_writes(patch)
        convert(release, tmp_path / "clean")
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        count_writes(patch, len(whole) * 3 // 4, error)
        convert(release, out, threads=1)
    assert not (out / "config.json").exists()
    with pytest.raises(OrcaError, match="unfinished"):
        orcasaq.verify(out)
    with pytest.raises(OrcaError, match="different policy"):
        convert(release, out, policy="uniform")
    (release / "model.safetensors").touch()
    with (out / JOURNAL).open("ab") as journal:
        journal.write(b'{"key": "9')
    redone = count_writes(monkeypatch)
    convert(release, out)
    assert contents(out) == contents(tmp_path / "clean")
    assert len(redone) < len(whole) / 2


KILLER = """
import os, signal, sys, traceback, orcasaq
from orcasaq.converting import committing
from orcasaq.verifying import survey
from orcasaq.planning import plan
survey.CHUNK_BYTES, plan.SHARD_BYTES, committing.COMMIT_SECONDS = 20_000, 150_000, 0
def run(out):
    orcasaq.convert(sys.argv[1], out, "4,3", runtime_check=False, progress=False)
run(sys.argv[2])
for line in sys.stdin:
    out, name, left = line.split()
    if not os.fork():
        left, real = int(left), getattr(os, name)
        def counted(*arguments):
            global left
            left -= 1
            if left == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)
        setattr(os, name, counted)
        run(out)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_kills_at_many_random_points_end_in_the_same_bytes(release, tmp_path):
    choose, kills = random.Random(0), 0
    with subprocess.Popen(
        [sys.executable, "-c", KILLER, release, tmp_path / "clean"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        for trial in range(15):
            out = tmp_path / str(trial)
            for attempt in range(4):
                call, most = choose.choice([("pwrite", 400), ("fsync", 100), ("replace", 12), ("fsync", 12)])
                print(out, call, choose.randint(1, most) if attempt < 3 else -1, file=child.stdin, flush=True)
                code = int(child.stdout.readline())
                assert code in (0, -signal.SIGKILL)
                kills += code != 0
                for config in out.glob("*/config.json"):
                    assert contents(config.parent) == contents(tmp_path / "clean" / config.parent.name)
            assert contents(out) == contents(tmp_path / "clean")
    assert kills > 20


def test_a_second_process_is_refused(release, out, cli):
    out.mkdir()
    journal = Journal(out)
    assert "another process" in cli("convert", release, "-o", out, code=1).stderr
    journal.close()


def test_free_space_is_checked_first(release, out, monkeypatch):
    usage = shutil.disk_usage(release)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(OrcaError, match="not enough disk space"):
        convert(release, out)
    assert contents(out) == {}


def test_memory_doesnt_grow_with_the_expert_count(release, tmp_path):
    convert(release, tmp_path / "warm")  # Compiling the kernel takes memory of its own.
    peaks = []
    for experts in (16, 256):
        write_release(tmp_path / f"{experts}", 1, experts, hidden=1024, inner=512)
        code = f"import orcasaq; orcasaq.convert('{tmp_path}/{experts}', '{tmp_path}/out{experts}', threads=2)"
        peaks += peak_megabytes(code)
        for folder in (f"{experts}", f"out{experts}"):
            shutil.rmtree(tmp_path / folder)
    assert peaks[1] < min(peaks[0] + 30, 1000)


def test_a_slab_is_decoded_once_for_all_widths_and_roundings(release, tmp_path, monkeypatch):
    from orcasaq.rounding.kernels import loops

    calls, real = [], loops.quantize_matrix
    monkeypatch.setattr(loops, "quantize_matrix", lambda *given: calls.append(1) or real(*given))
    convert(release, tmp_path / "one")
    for_one = len(calls)
    convert(release, tmp_path / "four", "6,2,4,3")
    assert len(calls) == 2 * for_one


def test_small_experts_share_calls_and_writes(tmp_path, monkeypatch):
    from orcasaq.rounding.kernels import loops

    write_release(tmp_path / "source", 1, 128, hidden=256, inner=128)
    with monkeypatch.context() as patch:
        patch.setattr("orcasaq.source.slabs.SLAB_BYTES", 8192)  # Each expert is then rounded alone.
        convert(tmp_path / "source", tmp_path / "alone")
    calls, real = [], loops.quantize_matrix
    monkeypatch.setattr(loops, "quantize_matrix", lambda *given: calls.append(1) or real(*given))
    writes = count_writes(monkeypatch)
    convert(tmp_path / "source", tmp_path / "bundled")
    assert len(calls) < 3 * 128 / 8 and len(writes) < 3 * 3 * 128 / 3
    assert contents(tmp_path / "alone") == contents(tmp_path / "bundled")


def test_the_expert_that_holds_nan_is_named_among_those_it_was_rounded_with(release, out):
    name = "model.layers.1.mlp.experts.7.up_proj.weight"
    stored = open_checkpoint(release).tensors[name]
    with (release / stored.file).open("r+b") as shard:
        shard.seek(stored.start + 100)
        shard.write(b"\x7f")
    with pytest.raises(OrcaError, match=f"{name} holds NaN"):
        convert(release, out)


def test_chunks_that_run_together_write_to_different_shards(tmp_path, out, monkeypatch):
    monkeypatch.setattr("orcasaq.verifying.survey.CHUNK_BYTES", 30_000)
    monkeypatch.setattr("orcasaq.planning.plan._SMALLEST_SHARD", 1)
    write_release(tmp_path / "source", 8, 16, hidden=256, inner=128)
    (build,) = make_plan(Request(tmp_path / "source")).builds
    assert len(build.shards) >= 16
    shards = []
    for chunk in list(Chunks(build.layout, outputs_by_tensor({build: out})))[40:56]:
        for piece in (piece for step in chunk.steps for piece in step.pieces):
            shards += [outputs[0].shard for outputs in piece.treatment.roundings.values()]
    assert len(set(shards)) >= 6
