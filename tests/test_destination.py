"""Adding builds to a folder, and replacing them."""

from types import SimpleNamespace

import pytest
import tiny
from helpers import contents, convert, count_writes

from orcasaq import OrcaError, verify
from orcasaq.artifact.manifest import FileRecord, Manifest, read_manifest


@pytest.fixture
def fresh(releases, tmp_path):
    """What a conversion into an empty folder gives."""

    def make(*arguments, **options):
        convert(releases(), tmp_path / "fresh", *arguments, **options)
        return contents(tmp_path / "fresh")

    return make


def interrupt(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="unplugged"):
        count_writes(patch, fail_after=100, error=OSError("unplugged"))
        convert(*arguments, threads=1, **options)


def test_a_width_is_added_to_a_folder_of_widths(releases, out, fresh, small_chunks, monkeypatch):
    convert(releases(), out, "6,4")
    (out / "notes.md").write_text("mine")
    interrupt(monkeypatch, releases(), out, 3)
    assert verify(out / "4bit")[0].ok
    assert convert(releases(), out, 3)["builds"][0]["path"] == str(out / "3bit")
    convert(releases(), out, mac=16)
    assert contents(out / "3bit") == fresh(3)
    assert [result.build.name for result in verify(out)] == ["mac16", "6bit", "4bit", "3bit"]


def test_a_width_of_another_source_is_not_added(releases, out):
    convert(releases(), out, "6,4")
    with pytest.raises(OrcaError, match="bit holds a build with a different source"):
        convert(releases("llama"), out, 3, force=True)
    assert sorted(path.name for path in out.iterdir()) == ["4bit", "6bit"]


def test_force_replaces_our_build_and_keeps_a_persons_files(releases, out, fresh, small_chunks, monkeypatch):
    convert(releases(), out, 8)
    (out / "README.md").write_text("mine")
    (out / "orcasaq-eval.json").write_text("{}")
    with pytest.raises(OrcaError, match=r"different width.*--force"):
        convert(releases(), out, 2)
    interrupt(monkeypatch, releases(), out, 2, force=True)
    resumed_writes = count_writes(monkeypatch)
    convert(releases(), out, 2, force=True)
    resumed_count = len(resumed_writes)
    assert contents(out) == fresh(2) | {"README.md": b"mine"}
    assert resumed_count < len(resumed_writes) - resumed_count


def test_force_leaves_the_same_build_alone_and_mends_a_damaged_one(releases, out, monkeypatch):
    convert(releases(), out, "4,3")
    before = contents(out)
    (out / "3bit/model.safetensors").write_bytes(b"damaged")
    stamp = (out / "4bit/model.safetensors").stat().st_mtime_ns
    convert(releases(), out, "4,3", force=True)
    assert contents(out) == before and (out / "4bit/model.safetensors").stat().st_mtime_ns == stamp


@pytest.mark.parametrize(("earlier", "later"), [("8,6", 3), (8, "4,3"), ("8,4", "4,3")])
@pytest.mark.parametrize("finished", [False, True])
def test_force_takes_over_from_another_job(releases, out, fresh, small_chunks, monkeypatch, earlier, later, finished):
    if finished:
        convert(releases(), out, earlier, "uniform")
    else:
        interrupt(monkeypatch, releases(), out, earlier, "uniform")
    convert(releases(), out, later, force=True)
    assert all(result.ok for result in verify(out, releases()))
    if not finished or earlier == 8:  # Finished widths that weren't asked for stay.
        assert contents(out) == fresh(later)


def test_force_never_deletes_what_isnt_ours(releases, release, out, tmp_path):
    convert(releases(), out)
    manifest = read_manifest(out)
    (out / "orcasaq.json").unlink()
    theirs = contents(out)
    for bits in (3, "3,2"):
        with pytest.raises(OrcaError, match="Give a new or empty folder"):
            convert(releases(), out, bits, force=True)
    assert contents(out) == theirs

    (tmp_path / "precious").write_text("mine")
    files = manifest.files | {"../precious": FileRecord(bytes=4, crc32="0")}
    (out / "orcasaq.json").write_bytes(Manifest(**dict(manifest) | {"files": files}).to_bytes())
    (out / "model-lora.safetensors").write_text("mine")
    with pytest.raises(OrcaError, match=r"model-lora\.safetensors, which OrcaSAQ didn't write"):
        convert(releases(), out, 3, force=True)
    (out / "model-lora.safetensors").unlink()
    convert(releases(), out, 3, force=True)
    assert (tmp_path / "precious").exists()


def test_a_refused_job_replaces_nothing(release, out):
    convert(release, out)
    before = contents(out)
    with pytest.raises(OrcaError, match="smallest needs"):
        convert(release, out, target_size="1kB", force=True)
    assert contents(out) == before
    tiny.fine_tune(release)
    convert(release, out, force=True)
    assert contents(out) != before and verify(out, release)[0].ok


def test_the_old_build_outlasts_a_replacement_that_fails(release, out):
    tiny.edit_tensors(release, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1e6})
    convert(release, out)
    before = contents(out)
    with pytest.raises(OrcaError, match=r"too large for F16.*is kept in .*\.orcasaq-replaced"):
        convert(release, out, dtype="float16", force=True)
    assert contents(out / ".orcasaq-replaced") == before
    convert(release, out, force=True)
    assert contents(out) == before


def test_a_build_is_replaced_by_its_own_recipe_across_an_interruption(releases, out, fresh, small_chunks, monkeypatch):
    convert(releases(), out, 3, "always-on")
    options = {"policy": out, "rounding": "nearest", "force": True}
    interrupt(monkeypatch, releases(), out, **options)
    convert(releases(), out, **options)
    assert contents(out) == fresh(3, "always-on", "nearest")


def test_without_room_for_both_the_old_build_goes_first(releases, out, fresh, monkeypatch):
    convert(releases(), out, 8)
    expected = fresh(4)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    convert(releases(), out, 4, force=True)
    assert contents(out) == expected


def test_force_mends_a_damaged_manifest_and_options_that_change_nothing_need_none(releases, out):
    convert(releases(), out)
    before = contents(out)
    convert(releases(), out, dtype="bfloat16", mtp=False)
    (out / "orcasaq.json").write_text('{"format"')
    convert(releases(), out, force=True)
    assert contents(out) == before
