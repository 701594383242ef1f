"""One model is never taken for another, and earlier work is kept only where it still stands."""

import os
import shutil
from contextlib import closing

import pytest
import tiny
from helpers import contents, convert, count_writes

from orcasaq import OrcaError, verify
from orcasaq.artifact.manifest import read_manifest
from orcasaq.artifact.naming import JOURNAL
from orcasaq.converting import converter
from orcasaq.converting.journal import Journal, Receipt
from orcasaq.source.checkpoint import open_checkpoint

pytestmark = pytest.mark.usefixtures("small_chunks")
FIRST_EXPERT = "model.layers.1.mlp.experts.0.up_proj.weight"


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a conversion, and stops it when nine tenths are done. Returns how many writes a whole one makes."""

    def run(source, out, bits=4):
        with monkeypatch.context() as patch:
            whole = count_writes(patch)
            convert(source, out.with_name("scratch"), bits)
        shutil.rmtree(out.with_name("scratch"))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            count_writes(patch, fail_after=len(whole) * 9 // 10, error=KeyboardInterrupt())
            convert(source, out, bits, threads=1)
        return len(whole)

    return run


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.experts.5.up_proj.weight",
        "model.layers.1.mlp.experts.5.up_proj.weight_scale_inv",
        "model.layers.2.mlp.experts.5.up_proj.weight",  # Dropped, and part of the release all the same.
    ],
)
def test_a_finished_build_is_not_taken_for_that_of_a_fine_tune(release, out, name):
    tiny.edit_tensors(release, tiny.add_mtp_layer)
    convert(release, out)
    before = contents(out)
    if "scale" in name:
        tiny.edit_tensors(release, lambda tensors: tensors | {name: tensors[name] * 1.01})
    else:
        tiny.fine_tune(release, name)
    with pytest.raises(OrcaError, match="different source"):
        convert(release, out)
    with pytest.raises(OrcaError, match="made from other weights"):
        verify(out, release)
    assert contents(out) == before


def test_a_sources_checksum_doesnt_depend_on_its_files_or_the_build(release, tmp_path):
    convert(release, tmp_path / "first")
    tiny.reshard(release)
    convert(release, tmp_path / "second", 3, "uniform", "nearest")
    assert read_manifest(tmp_path / "first").source == read_manifest(tmp_path / "second").source


@pytest.mark.parametrize("change", ["touch", "rename", "copy"])
def test_a_source_that_only_moved_keeps_its_work(release, tmp_path, out, interrupt, monkeypatch, change):
    whole = interrupt(release, out)
    if change == "touch":
        (release / "model.safetensors").touch()
    elif change == "rename":
        release = release.rename(tmp_path / "renamed")
    else:
        release = shutil.copytree(release, tmp_path / "copy", copy_function=shutil.copyfile)
    convert(release, tmp_path / "clean")
    redone = count_writes(monkeypatch)
    convert(release, out)
    assert len(redone) < whole / 4
    assert contents(out) == contents(tmp_path / "clean")
    redone.clear()
    convert(release.rename(tmp_path / "again"), out)
    assert not redone


@pytest.mark.parametrize(
    "name", [FIRST_EXPERT, f"{FIRST_EXPERT}_scale_inv", "model.layers.0.post_attention_layernorm.weight"]
)
def test_after_a_repair_only_what_rests_on_it_is_done_again(release, tmp_path, out, interrupt, monkeypatch, name):
    convert(release, tmp_path / "clean")
    shard = release / "model.safetensors"
    sound = shutil.copy2(shard, tmp_path / "sound")
    tiny.edit_tensors(
        release,
        lambda tensors: (
            tensors
            | {name: tensors[name].flip(-1) if "norm" in name else (tensors[name].float() / 2).to(tensors[name].dtype)}
        ),
    )
    whole = interrupt(release, out)
    shutil.copy2(sound, shard)
    redone = count_writes(monkeypatch)
    convert(release, out)
    assert contents(out) == contents(tmp_path / "clean")
    assert len(redone) < whole / 2


def test_an_unfinished_job_is_not_handed_to_a_fine_tune(release, tmp_path, out, interrupt):
    interrupt(release, out)
    before = contents(out)
    tuned = shutil.copytree(release, tmp_path / "tuned")
    tiny.fine_tune(tuned, FIRST_EXPERT)
    with pytest.raises(OrcaError, match="unfinished job with a different source"):
        convert(tuned, out)
    assert contents(out) == before


def flip_a_byte(out):
    shard = sorted(out.glob("4bit/*.safetensors"))[1]
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)


def spoil_a_header(out):
    with next(out.glob("3bit/*.safetensors")).open("r+b") as shard:
        shard.write(bytes(50))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        spoil_a_header,
        lambda out: os.truncate(sorted(out.glob("3bit/*.safetensors"))[0], 3000),
        lambda out: sorted(out.glob("4bit/*.safetensors"))[0].unlink(),
        lambda out: shutil.rmtree(out / "3bit"),
    ],
)
def test_output_that_was_damaged_meanwhile_is_written_again(release, tmp_path, out, interrupt, damage):
    convert(release, tmp_path / "clean", "4,3")
    interrupt(release, out, "4,3")
    damage(out)
    convert(release, out, "3,4")
    assert contents(out) == contents(tmp_path / "clean")


def test_a_finished_width_that_was_deleted_meanwhile_is_built_again(release, tmp_path, out, monkeypatch):
    convert(release, tmp_path / "clean", "4,3")
    convert(release, out / "4bit")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_writes(patch, fail_after=100, error=KeyboardInterrupt())
        convert(release, out, "4,3", threads=1)
    shutil.rmtree(out / "4bit")
    convert(release, out, "4,3")
    assert contents(out) == contents(tmp_path / "clean")


def test_a_source_that_changes_during_the_run_leaves_it_unfinished(release, tmp_path, out, monkeypatch):
    convert_chunks = converter._convert_chunks
    with monkeypatch.context() as patch, pytest.raises(OrcaError, match="changed during the conversion"):
        patch.setattr(converter, "_convert_chunks", lambda *given: convert_chunks(*given) or tiny.fine_tune(release))
        convert(release, out)
    convert(release, out)
    convert(release, tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.parametrize("times", [0, 2])
def test_a_job_cant_finish_unless_each_byte_was_written_once(release, out, monkeypatch, times):
    from orcasaq.converting.writer import Writer

    write = Writer.write

    def faulty(writer, output, row, *rest):
        is_victim = output.stored[0].name.endswith("switch_mlp.up_proj.weight") and row == 64
        for _ in range(times if is_victim else 1):
            write(writer, output, row, *rest)

    monkeypatch.setattr(Writer, "write", faulty)
    with pytest.raises(RuntimeError, match=r"switch_mlp\.up_proj\.weight.* not written whole"):
        convert(release, out)
    assert (out / JOURNAL).exists() and not (out / "config.json").exists()


def test_the_journal_of_an_earlier_version_is_refused_by_name(release, out):
    out.mkdir()
    (out / JOURNAL).write_text(
        '{"job": {"builds": [{"orcasaq": "0.1.0", "bits": 4}], "pending": [4]}}\n{"units": {}}\n'
    )
    with pytest.raises(OrcaError, match="different OrcaSAQ version"):
        convert(release, out)


def test_an_unfinished_job_is_refused_once_its_tensors_would_lie_elsewhere(release, out, interrupt, monkeypatch):
    interrupt(release, out)
    before = contents(out)
    monkeypatch.setattr("orcasaq.planning.plan.SHARD_BYTES", 100_000)
    with pytest.raises(OrcaError, match="unfinished job with a different layout"):
        convert(release, out)
    assert contents(out) == before


def test_shards_are_flushed_before_the_journal_vouches_for_them(release, out, monkeypatch):
    flushed, commits, record = set(), [], Journal.record

    def watched(journal, receipts):
        names = {name for receipt in receipts for written in receipt.written.values() for name in written.shares}
        commits.append((names, set(flushed)))
        flushed.clear()
        record(journal, receipts)

    monkeypatch.setattr("orcasaq.converting.committing.flush", lambda path: flushed.add(path.name))
    monkeypatch.setattr(Journal, "record", watched)
    convert(release, out)
    tensors = open_checkpoint(out).tensors
    assert len(commits) > 10
    for names, files in commits:
        assert {tensors[name].file for name in names} <= files


def test_work_that_follows_a_torn_line_of_the_journal_is_kept(tmp_path):
    with closing(Journal(tmp_path)) as journal:
        journal.begin({"builds": []})
        journal.record([Receipt("before", {})])
    with (tmp_path / JOURNAL).open("ab") as file:
        file.write(b'{"key": "9')
    with closing(Journal(tmp_path)) as journal:
        journal.record([Receipt("after", {})])
    with closing(Journal(tmp_path)) as journal:
        assert journal.earlier_receipt("before") and journal.earlier_receipt("after")
