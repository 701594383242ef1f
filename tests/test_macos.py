"""What differs on a Mac or a network share, by simulation."""

import errno
import fcntl
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, convert
from numba.core import caching

from orcasaq import OrcaError, disk
from orcasaq.converting.job import Job
from orcasaq.converting.journal import Journal
from orcasaq.rounding.kernels.compiling import kernel

ROOT = Path(disk.__file__).parent.parent


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def as_on_a_mac(monkeypatch):
    """Returns the commands that `fcntl` is given, each with its file's inode and its argument."""
    calls = []
    monkeypatch.setattr(disk, "IS_MACOS", True)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda file, command, given=0: calls.append((command, os.fstat(file).st_ino, given))
    )
    return calls


def test_shards_are_preallocated_and_reach_the_drive_before_the_journal(release, out, as_on_a_mac, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    record = Journal.record
    monkeypatch.setattr(Journal, "record", lambda *given: as_on_a_mac.append("record") or record(*given))
    convert(release, out)
    shard = (out / "model.safetensors").stat()
    assert (42, shard.st_ino, struct.pack("=Iiqqq", 4, 3, 0, shard.st_size, 0)) in as_on_a_mac
    assert as_on_a_mac[as_on_a_mac.index("record") - 1] == (51, shard.st_ino, 0)


def test_a_shard_that_doesnt_read_back_is_not_finished_and_the_next_run_mends_it(
    release, out, tmp_path, as_on_a_mac, monkeypatch
):
    finish = Job.finish

    def corrupted(*given):
        with (out / "model.safetensors").open("r+b") as shard:
            shard.seek(-5000, os.SEEK_END)
            shard.write(bytes(4096))
        finish(*given)

    with monkeypatch.context() as patch, pytest.raises(OrcaError, match=r"didn't read back .* fails its checksum"):
        patch.setattr(Job, "finish", corrupted)
        convert(release, out)
    assert not (out / "config.json").exists()
    convert(release, out)
    convert(release, tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


def test_a_share_with_no_locks_or_full_flush_is_converted_to(release, out, tmp_path, monkeypatch):
    convert(release, tmp_path / "clean")
    monkeypatch.setattr(disk, "IS_MACOS", True)
    for name in ("fcntl", "flock", "lockf"):
        monkeypatch.setattr(fcntl, name, failing(errno.ENOTSUP))
    convert(release, out)
    assert contents(out) == contents(tmp_path / "clean")


def test_without_flock_a_second_process_is_still_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOTSUP))
    journal = Journal(tmp_path)
    code = f"import fcntl; fcntl.lockf(open({str(journal.path)!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert "Error" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    journal.close()
    monkeypatch.setattr(fcntl, "lockf", failing(errno.EACCES))
    with pytest.raises(OrcaError, match="another process"):
        Journal(tmp_path)


def test_a_full_disk_is_not_taken_for_a_missing_feature(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "IS_MACOS", True)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        disk.preallocate(tmp_path / "shard", 100)


def test_many_shards_are_checked_under_a_low_limit_on_open_files(release):
    code = f"""
import resource, orcasaq, orcasaq.planning.plan
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
orcasaq.planning.plan.SHARD_BYTES = 1
print(orcasaq.plan({str(release)!r}, "8,6,5,4,3,2")["notes"])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Names and shapes match" in result.stdout, result.stdout + result.stderr


def test_the_kernel_runs_where_it_cant_be_cached(monkeypatch):
    def fill(values):
        values[0] = 7

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", failing(errno.EROFS))
    values = np.zeros(1)
    kernel(fill)(values)
    assert values[0] == 7


def test_make_names_a_python_that_is_too_old(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 6); sys.version = '3.9.6 (old)'")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = ["make", f"PYTHON={sys.executable}", "setup"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "is Python 3.9.6, and OrcaSAQ needs 3.14" in result.stderr
    assert result.returncode and not (tmp_path / ".venv").exists()
