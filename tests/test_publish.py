"""Publishing through the real huggingface_hub client, to a loopback server."""

import json
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import contents, convert, interrupt, write_policy
from hub_server import SIGNATURE, TOKEN, Hub, Repo, printed_failure, use_environment
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.numpy import save_file
from typer.testing import CliRunner

import firefly_bridge
import orcasaq
from orcasaq import OrcaError
from orcasaq.artifact.evaluation import Evaluation
from orcasaq.artifact.manifest import FileRecord, Manifest, crc_text, read_manifest
from orcasaq.cli.app import app
from orcasaq.plots import frontier_plot
from orcasaq.publishing.builds import read_local_build
from orcasaq.publishing.card import write_card
from orcasaq.publishing.chance import reason_to_withhold
from orcasaq.publishing.targets import Target
from orcasaq.source.folder import Folder

STORED = Path(__file__).with_name("stored")
PLOT = "orcasaq-eval.png"
EVALS_OWN_PLOT = b"\x89PNG of whatever was evaluated together"
SHA = "c0ffee" + "0" * 34
MARKDOWN = MarkdownIt("commonmark").enable("table")
RESULTS = {
    "format": 2,
    "dtype": "float32",
    "text": {"name": "built-in", "tokens": 4096},
    "tensor_bytes": 1,
    "source_perplexity": 8.0,
    "perplexity": 8.2,
    "perplexity_change": 0.025,
    "perplexity_change_interval": [-0.01, 0.06],
    "kl_mean": 0.0312,
    "kl_mean_interval": [0.03, 0.033],
    "kl_p99": 0.45,
    "kl_p99_interval": [0.4, 0.52],
    "top1": 0.912,
    "top1_interval": [0.9, 0.925],
}
SERIES = "built-in, 4,096 tokens\nsource perplexity 8.000"
NO_INTERVALS = {key: None for key in RESULTS if key.endswith("_interval")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("hf")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server):
    server.reset()
    return server


@pytest.fixture(scope="module")
def client(server):
    """One process whose huggingface_hub knows only the loopback server."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_environment, (server.env,)) as pool:
        yield pool


@pytest.fixture
def publish(client, hub):
    return lambda out, repo="me/tiny", **options: client.submit(orcasaq.publish, out, repo, **options).result()


@pytest.fixture(scope="module")
def built(releases, tmp_path_factory):
    """Two widths in several shards each, from a source that the Hub cache names acme/tiny."""
    root = tmp_path_factory.mktemp("built")
    source = shutil.copytree(releases(), root / "models--acme--tiny/snapshots" / SHA)
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: acme\nlicense_link: LICENSE\n---\n")
    (source / "LICENSE").write_text("Terms")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orcasaq.planning.plan.SHARD_BYTES", 200_000)
        convert(source, root / "out", "4,2", runtime_check=True)  # Or every publish would start a probe.
    return root / "out"


@pytest.fixture
def widths(built, out):
    return shutil.copytree(built, out)


@pytest.fixture(scope="module")
def local(releases, tmp_path_factory):
    """A 4-bit build in one shard, from a local folder that holds a fine-tune of one expert."""
    out = tmp_path_factory.mktemp("local")
    source = shutil.copytree(releases(), tmp_path_factory.mktemp("tuned") / "source")
    tiny.fine_tune(source)
    convert(source, out, runtime_check=True)
    return out


def manifest_of(folder):
    return json.loads((folder / "orcasaq.json").read_text())


def evaluate(folder, **changes):
    results = RESULTS | {"manifest_crc32": manifest_of(folder)["crc32"]} | changes
    (folder / "orcasaq-eval.json").write_text(json.dumps(results))
    (folder / PLOT).write_bytes(EVALS_OWN_PLOT)


def edit_manifest(folder, **changes):
    manifest = Manifest(**dict(read_manifest(folder)) | changes)
    (folder / "orcasaq.json").write_bytes(manifest.to_bytes())


def edit_config(folder, **changes):
    """As if the build had been made so: it still verifies."""
    tiny.edit_config(folder, **changes)
    data = (folder / "config.json").read_bytes()
    record = FileRecord(bytes=len(data), crc32=crc_text(zlib.crc32(data)))
    edit_manifest(folder, files=read_manifest(folder).files | {"config.json": record})


def point(folder, kl):
    manifest = read_manifest(folder)
    return (manifest.summary.tensor_bytes, kl, manifest.label)


def without_plots(files):
    return {name: data for name, data in files.items() if not name.endswith(".png")}


def uploaded(repo):
    return {name: data for name, data in repo.files.items() if name not in (".gitattributes", "README.md")}


def card_of(repo):
    return ModelCard(repo.files["README.md"].decode())


def code_blocks(card, language):
    return [token.content for token in MARKDOWN.parse(card.text) if token.type == "fence" and token.info == language]


def card_with(folder, **changes):
    manifest = Manifest(**dict(read_manifest(folder)) | changes)
    target = Target("me/tiny-4bit", (read_local_build(folder, manifest),), in_folders=False)
    return ModelCard(write_card(target, dict.fromkeys(target.builds, target), None, None).text)


def test_each_width_gets_a_private_repo_of_its_own_files(hub, built, widths, cli):
    for stray in (".env", "notes.txt", "README.md"):
        (widths / "4bit" / stray).write_text("private")
    before = contents(widths)
    printed = cli("publish", widths, "--repo", "me/tiny", env=hub.env).stdout
    assert list(hub.repos) == ["me/tiny-4bit", "me/tiny-2bit"]
    for name, repo in hub.repos.items():
        assert f"Published {hub.url}/{name}: private" in printed
        assert (repo.private, repo.commits) == (True, 1)
        assert uploaded(repo) == contents(built / name[-4:])
        for secret in (TOKEN, str(widths.parent.parent)):
            assert not any(secret.encode() in data for data in repo.files.values())
    assert contents(widths) == before


def test_dry_run_lists_what_is_uploaded_without_a_request(hub, widths, publish, cli):
    evaluate(widths / "4bit")
    printed = cli("publish", widths, "--repo", "me/tiny", "--dry-run", env=hub.env | {"HF_TOKEN": ""}).stdout
    planned = publish(widths, dry_run=True)["repos"]
    assert not hub.requests
    publish(widths)
    for entry in planned:
        files = hub.repos[entry["repo"]].files
        assert entry["files"] == {name: len(data) for name, data in files.items() if name != ".gitattributes"}
        assert f"Would publish {entry['repo']}: private, {len(entry['files'])} files" in printed
        assert all(name in printed for name in entry["files"])


def test_card_describes_the_build(hub, widths, publish):
    evaluate(widths / "4bit")
    evaluate(widths / "2bit", manifest_crc32="of another build")
    publish(widths)
    card = card_of(hub.repos["me/tiny-4bit"])
    summary = manifest_of(widths / "4bit")["summary"]
    assert card.data.to_dict() == {
        "base_model": "acme/tiny",
        "base_model_relation": "quantized",
        "library_name": "mlx",
        "license": "other",
        "license_name": "acme",
        "license_link": "LICENSE",
        "pipeline_tag": "text-generation",
        "tags": ["mlx", "orcasaq", "4-bit"],
    }
    for expected in (
        "| 2-bit | [me/tiny-2bit](https://huggingface.co/me/tiny-2bit) |",
        f"| {summary['bits_per_weight']:.2f} | 8 GB, with {summary['context']:,} tokens |",
        "| routed.down | 5 | 64 |",
        "| 4-bit | built-in, 4,096 tokens | 8.000 | 8.200 | +2.50% (-1.00% to +6.00%) | 0.0312 (0.03 to 0.033) "
        "| 0.45 (0.4 to 0.52) | 91.2% (90.0% to 92.5%) |\n\nNot measured: 2-bit.",
        "`orcasaq eval`, with 95% intervals in brackets.",
        "](orcasaq-eval.png)",
    ):
        assert expected in card.text
    assert code_blocks(card, "sh") == [
        f"pip install 'mlx-lm>={version('mlx-lm')}'\nmlx_lm.generate --model me/tiny-4bit --prompt Hello\n",
        f"orcasaq convert acme/tiny --revision {SHA} --out 4bit --bits 4 --policy orcasaq --rounding search\n",
    ]
    assert without_plots(uploaded(hub.repos["me/tiny-4bit"])) == without_plots(contents(widths / "4bit"))
    assert "orcasaq-eval.json" not in hub.repos["me/tiny-2bit"].files


def test_local_source_has_no_base_model_unless_given(local, publish):
    result = publish(local, "me/tiny-4bit", dry_run=True)
    card = ModelCard(result["repos"][0]["card"])
    assert result["repos"][0]["repo"] == "me/tiny-4bit"
    assert "--base-model" in result["notes"][0]
    assert (card.data.base_model, card.data.license) == (None, None)
    assert "## Quality\n\nNot measured: 4-bit.\n\n##" in card.text
    result = publish(local, dry_run=True, base_model="acme/big")
    assert (ModelCard(result["repos"][0]["card"]).data.base_model, result["notes"]) == ("acme/big", [])


def test_rebuild_command_gives_the_same_bytes_and_names_stay_text(release, out, tmp_path, publish, monkeypatch):
    name = "-<img src=x> [a](b) *{{ 7*7 }}* $(id) it's \\| ``` &lt;"
    policy = write_policy(tmp_path, {"role": "shared", "bits": 8}, name=name, description="a\n```\n<script>")
    (tmp_path / "mine.yaml").write_text("split_latent: true\ndrop: never_there")
    convert(release.rename(tmp_path / name), out, 3, policy, "nearest", family=tmp_path / "mine.yaml")
    evaluate(out, text={"name": f"{name}\n# heading", "tokens": 1})
    card = ModelCard(publish(out, dry_run=True)["repos"][0]["card"])
    inline = [child for token in MARKDOWN.parse(card.text) for child in token.children or ()]
    shown = [child.content for child in inline if child.type == "text"]
    assert f"An MLX conversion of {name}, quantized with OrcaSAQ." in shown
    assert f"{name} # heading, 1 tokens" in shown
    assert any(line.startswith(f"Policy {name}, nearest rounding") for line in shown)
    assert "<script>" not in MARKDOWN.render(card.text)

    monkeypatch.chdir(tmp_path)
    for file, document in zip(("policy.yaml", "family.yaml"), code_blocks(card, "yaml"), strict=True):
        (tmp_path / file).write_text(document)
    result = CliRunner().invoke(app, [*shlex.split(code_blocks(card, "sh")[-1])[1:], "--no-runtime-check"])
    assert result.exit_code == 0, result.exception
    assert contents(tmp_path / "3bit") == {name: data for name, data in contents(out).items() if "eval" not in name}


def test_edited_policy_under_a_built_in_name_is_embedded(local):
    card = card_with(local, policy={"format": 1, "name": "orcasaq"})
    assert code_blocks(card, "yaml") == ["format: 1\nname: orcasaq\n"]
    assert "--policy policy.yaml" in card.text


@pytest.mark.parametrize(("name", "flag"), [("built-in", ""), ("my text.txt", " --calib 'my text.txt'")])
def test_card_names_calibration_and_runtime(local, name, flag):
    calibration = {"name": name, "sha256": "ab12", "tokens": 2048}
    card = card_with(local, rounding="calibrated", calibration=calibration, runtime="mlx-vlm")
    run, rebuild = code_blocks(card, "sh")
    assert run.startswith("pip install mlx-vlm\nmlx_vlm.generate ")
    assert rebuild.endswith(f"--rounding calibrated{flag}\n")
    assert f"{name}, 2,048 tokens, SHA-256 ab12" in card.text


def test_replacing_is_one_commit_that_leaves_nothing_stale(hub, widths, local, publish):
    evaluate(widths / "4bit")
    publish(widths / "4bit")
    repo = hub.repos["me/tiny-4bit"]
    repo.files |= {"models/adapter.safetensors": b"mine", "model-stray.safetensors": b""}
    deleted = publish(local)["repos"][0]["deleted"]
    assert {"LICENSE", "orcasaq-eval.png", "model-stray.safetensors"} < set(deleted)
    assert uploaded(repo) == contents(local) | {"models/adapter.safetensors": b"mine"}
    assert repo.commits == 2
    hub.received.clear()
    assert publish(local)["repos"][0]["commit"] == repo.sha
    assert (repo.commits, hub.received) == (2, [])


def test_folders_keep_the_widths_that_are_not_replaced(hub, widths, publish):
    evaluate(widths / "4bit")
    evaluate(widths / "2bit")
    publish(widths, layout="folders")
    assert list(hub.repos) == ["me/tiny"]
    assert without_plots(uploaded(hub.repos["me/tiny"])) == without_plots(contents(widths))
    for path in widths.glob("2bit/orcasaq-eval.*"):
        path.unlink()
    publish(widths / "2bit", layout="folders")
    assert without_plots(uploaded(hub.repos["me/tiny"])) == without_plots(contents(widths))
    card = card_of(hub.repos["me/tiny"])
    assert card.data.tags == ["mlx", "orcasaq", "4-bit", "2-bit"]
    for expected in ("| 4-bit | `4bit/` |", "| 4-bit | built-in", "Not measured: 2-bit.", "](orcasaq-eval.png)"):
        assert expected in card.text
    assert "--include '4bit/*' --local-dir tiny\nmlx_lm.generate --model tiny/4bit " in card.text


def test_interrupted_upload_resumes_and_shows_nothing_until_whole(hub, built, local, publish):
    publish(local)
    repo = hub.repos["me/tiny-4bit"]
    hub.received.clear()
    hub.before["store"] = lambda _: len(hub.received) >= 2 and (400, {"error": "storage is away"})
    with pytest.raises(OrcaError, match=r"can't publish me/tiny-4bit: .*storage is away.*rerun"):
        publish(built / "4bit")
    assert hub.received
    assert uploaded(repo) == contents(local)
    hub.before.clear()
    publish(built / "4bit")
    assert uploaded(repo) == contents(built / "4bit")
    assert len(hub.received) == len(list(built.glob("4bit/*.safetensors")))


def test_first_upload_resumes_into_its_empty_repo(hub, built, publish):
    hub.before["commit"] = lambda name, _: name.endswith("2bit") and (500, {})
    with pytest.raises(OrcaError, match=r"me/tiny-2bit: .*500"):
        publish(built, public=True)
    hub.before.clear()
    hub.received.clear()
    publish(built, public=True)
    assert [(repo.private, repo.commits) for repo in hub.repos.values()] == [(False, 1)] * 2
    assert not hub.received


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    """Two builds of 181 shards, which differ in every matrix."""
    root = tmp_path_factory.mktemp("many")
    for seed in range(2):
        source = root / f"source{seed}"
        source.mkdir()
        matrices = np.random.default_rng(seed).normal(size=(181, 32, 64)).astype(np.float16)
        tensors = {f"model.layers.{layer}.mlp.up_proj.weight": matrix for layer, matrix in enumerate(matrices)}
        save_file(tensors, source / "model.safetensors")
        (source / "config.json").write_text('{"model_type": "new"}')
        tiny.save_tokenizer(source)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("orcasaq.planning.plan.SHARD_BYTES", 1)
            convert(source, root / f"build{seed}")
        edit_manifest(root / f"build{seed}", runtime="mlx-lm")
    return root / "build0", root / "build1"


def test_181_shards_go_in_small_commits_and_main_never_holds_half_a_build(hub, many_shards, local, publish):
    assert len(list(many_shards[0].glob("*.safetensors"))) == 181
    builds = [*many_shards, local]
    for build in builds:
        assert publish(build)["repos"][0]["commit"] == hub.repos["me/tiny-4bit"].sha
    repo = hub.repos["me/tiny-4bit"]
    assert [uploaded(Repo(files)) for files in repo.history] == list(map(contents, builds))
    assert [each.status for each in repo.pull_requests] == ["merged"] * 3


def test_republishing_181_shards_opens_nothing(hub, many_shards, publish):
    publish(many_shards[0])
    repo = hub.repos["me/tiny-4bit"]
    assert publish(many_shards[0])["repos"][0]["commit"] == repo.sha
    assert (repo.commits, len(repo.pull_requests)) == (1, 1)


@pytest.mark.parametrize("trouble", ["a refusal", "another commit"])
def test_a_pull_request_that_cant_be_finished_is_closed(hub, many_shards, publish, trouble):
    def interfere(name, revision):
        if revision != "main" and trouble == "a refusal":
            return 400, {"error": "refused"}
        hub.repos[name].commits += revision != "main"

    hub.before["commit"] = interfere
    with pytest.raises(OrcaError, match=r"refused|someone has committed"):
        publish(many_shards[0])
    repo = hub.repos["me/tiny-4bit"]
    assert (uploaded(repo), repo.pull_requests[0].status) == ({}, "closed")
    hub.before.clear()
    hub.received.clear()
    publish(many_shards[0])
    assert (uploaded(repo), hub.received) == (contents(many_shards[0]), [])


@pytest.mark.parametrize("is_large", [False, True])
def test_a_commit_or_merge_that_was_made_but_timed_out_is_not_made_again(hub, local, many_shards, publish, is_large):
    build = many_shards[0] if is_large else local
    hub.after = {"commit": iter([None] * is_large + [(504, {})]), "merge": iter([(504, {})])}
    publish(build)
    repo = hub.repos["me/tiny-4bit"]
    assert (uploaded(repo), repo.commits) == (contents(build), 1)


def test_lost_answers_leave_no_pull_request_open_but_a_persons(hub, many_shards, publish):
    hub.after = {"create": iter([(504, {})]), "commit": iter([(504, {})])}
    publish(many_shards[0])
    repo = hub.repos["me/tiny-4bit"]
    repo.pull_requests.append(Repo(titles={1: "Publish 4-bit"}))
    publish(many_shards[0])
    assert [each.status for each in repo.pull_requests] == ["closed", "merged", "open"]
    assert uploaded(repo) == contents(many_shards[0])


def test_an_account_that_cant_be_looked_up_doesnt_stop_a_publication(hub, local, publish):
    hub.before["whoami"] = lambda: (200, b"<html>")
    assert publish(local)["repos"][0]["commit"]


def test_every_request_of_a_publication_is_tried_again(hub, local, publish):
    routes = ("info", "search", "validate", "whoami", "create", "commit")
    refusals = {route: iter([(503, {})]) for route in routes}
    hub.before = {route: lambda *_, route=route: next(refusals[route], None) for route in routes}
    hub.repos["me/tiny-4bit"] = Repo()
    publish(local)
    publish(local, "me/other")
    assert not any(map(list, refusals.values()))
    assert uploaded(hub.repos["me/tiny-4bit"]) == uploaded(hub.repos["me/other-4bit"]) == contents(local)


def test_a_request_that_meets_silence_is_tried_again(hub, local):
    released = threading.Event()
    silences = [released.wait]
    hub.before["create"] = lambda: silences and silences.pop()() and (400, {})
    code = (
        "import orcasaq, orcasaq.publishing.failures as failures; failures.SILENT_SECONDS = 2;"
        f"orcasaq.publish({str(local)!r}, 'me/tiny')"
    )
    try:
        subprocess.run([sys.executable, "-c", code], env=os.environ | hub.env, check=True, timeout=120)
    finally:
        released.set()
    assert uploaded(hub.repos["me/tiny-4bit"]) == contents(local)


def test_an_account_that_a_mirror_describes_oddly_doesnt_stop_a_publication(hub, local, publish):
    hub.stored_elsewhere = [("private", None)]
    assert publish(local)["repos"][0]["commit"]


def test_the_free_quota_is_pointed_out_before_anything_is_uploaded(hub, local, cli):
    hub.stored_elsewhere = [("private", 100 * 10**9 - 1000), ("public", 10**12)]
    hub.before["create"] = lambda: (400, {"error": "stop here"})
    warning, error = cli("publish", local, "--repo", "me/tiny", env=hub.env, code=1).stderr.splitlines()
    assert "beside the 100.00 GB that me has" in warning and "--public" in warning
    assert "stop here" in error


@pytest.mark.parametrize(
    ("public", "is_pro", "stored"), [(True, False, 10**11), (False, True, 10**11), (False, False, 10**10)]
)
def test_the_quota_isnt_mentioned_where_it_doesnt_bite(hub, local, publish, public, is_pro, stored):
    hub.account["isPro"] = is_pro
    hub.stored_elsewhere = [("private", stored), ("public", 10**12)]
    assert "storage" not in str(publish(local, public=public)["notes"])


def test_a_dry_run_judges_the_quota_by_the_upload_alone(built, monkeypatch):
    size = sum(map(len, contents(built).values()))
    monkeypatch.setattr("orcasaq.publishing.quota.FREE_PRIVATE_BYTES", size * 0.9)  # More than either width.
    assert "private storage" in orcasaq.publish(built, "me/tiny", dry_run=True)["notes"][1]


def test_one_ctrl_c_stops_a_stalled_upload(hub, built):
    stalled, released = threading.Event(), threading.Event()
    hub.before["store"] = lambda _: stalled.set() or (released.wait() and (400, {}))
    interrupt(["publish", built, "--repo", "me/tiny"], stalled, released, hub.env)
    assert not any(map(uploaded, hub.repos.values()))


def test_repo_that_changes_during_the_upload_is_left_alone(hub, local, publish):
    hub.before["create"] = lambda: hub.repos.update({"me/tiny-4bit": Repo()})
    with pytest.raises(OrcaError, match="already created"):
        publish(local)
    hub.before["commit"] = lambda name, _: setattr(hub.repos[name], "commits", 1)
    with pytest.raises(OrcaError, match="A commit has happened since"):
        publish(local)
    assert not hub.repos["me/tiny-4bit"].files


@pytest.mark.parametrize(
    ("name", "files", "private", "options", "message"),
    [
        ("me/tiny-2bit", [], False, {}, "is public. Add --public"),
        ("me/tiny-2bit", [], True, {"public": True}, "is private, and publishing never changes that"),
        ("me/tiny-2bit", ["config.json"], False, {}, "config.json, not from an OrcaSAQ build"),
        ("me/tiny-2bit", ["orcasaq.json", ".gitignore"], True, {}, "has a .gitignore"),
        ("me/tiny-2bit", ["2bit/orcasaq.json"], True, {}, "other --layout"),
        ("me/tiny", ["orcasaq.json"], True, {"layout": "folders"}, "other --layout"),
        ("me/tiny", ["README.md"], True, {"layout": "folders"}, "README.md, not from an OrcaSAQ build"),
        ("me/tiny", ["4bit/orcasaq.json", "2bit/theirs"], True, {"layout": "folders"}, "2bit/theirs, not from"),
        ("me/tiny", ["6bit/orcasaq.json"], True, {"layout": "folders"}, "6bit/ from a different source"),
    ],
)
def test_one_unfit_repo_stops_every_upload(hub, built, local, publish, name, files, private, options, message):
    hub.repos[name] = Repo(dict.fromkeys(files, (local / "orcasaq.json").read_bytes()), private)
    before = deepcopy(hub.repos)
    with pytest.raises(OrcaError, match=message):
        publish(built, **options)
    assert (hub.repos, hub.received) == (before, [])


def test_a_file_named_like_the_manifest_is_not_enough(hub, local, publish):
    hub.repos["me/tiny-4bit"] = Repo({"orcasaq.json": b"{}"})
    with pytest.raises(OrcaError, match=r"^me/tiny-4bit/orcasaq.json is damaged"):
        publish(local)


def test_card_that_the_hub_rejects_stops_every_upload(hub, built, publish):
    hub.before["validate"] = lambda: (400, b'"license" is not known')
    with pytest.raises(OrcaError, match='"license" is not known'):
        publish(built)
    assert not hub.repos


def flip_last_byte(out, _):
    shard = next(out.glob("2bit/*.safetensors"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_last_byte, "fails its checksum"),
        (lambda out, _: (out / ".orcasaq-journal").touch(), "unfinished"),
        (lambda out, _: (out / "2bit/orcasaq.json").unlink(), "not a finished OrcaSAQ build"),
        (lambda out, _: evaluate(out / "2bit", top1=None), "orcasaq-eval.json: top1"),
        (lambda out, _: shutil.copytree(out / "2bit", out / "3bit"), "both 2-bit"),
        (lambda out, local: shutil.copytree(local, out / "3bit"), "different sources"),
    ],
)
def test_unfit_builds_are_refused_before_any_request(hub, widths, local, publish, spoil, message):
    spoil(widths, local)
    with pytest.raises(OrcaError, match=message):
        publish(widths)
    assert not hub.requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repo": "tiny"}, "owner/name"),
        ({"repo": "me/ti ny"}, "alphanumeric"),
        ({"repo": "me/" + "x" * 95}, "maximum length"),
        ({"base_model": "/home/me/model"}, "owner/name"),
        ({"layout": "flat"}, "repos or folders"),
    ],
)
def test_bad_arguments(local, publish, options, message):
    with pytest.raises(OrcaError, match=message):
        publish(local, dry_run=True, **options)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HF_TOKEN": ""}, "needs a Hub token"),
        ({"HF_TOKEN": "hf_wrong"}, "hf auth login"),
        ({"HF_HUB_OFFLINE": "1"}, "offline mode"),
    ],
)
def test_hub_failures_are_one_line(hub, local, cli, env, message):
    (line,) = cli("publish", local, "--repo", "me/tiny", env=hub.env | env, code=1).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("dry_run", [True, False])
def test_one_width_without_a_tokenizer_stops_every_upload(hub, widths, publish, dry_run):
    files = read_manifest(widths / "2bit").files
    del files["tokenizer.json"]  # The file stays in the folder, but wouldn't be uploaded.
    edit_manifest(widths / "2bit", files=files)
    with pytest.raises(OrcaError, match="2bit was made without a tokenizer"):
        publish(widths, dry_run=dry_run)
    assert not hub.requests


def test_a_width_without_a_checksum_does_not_vouch_for_two_sources(hub, widths, local, publish):
    """Format 1 has none, so it matches both a release and its fine-tune."""
    source = read_manifest(widths / "2bit").source
    shutil.copytree(widths / "2bit", widths / "3bit")
    edit_manifest(widths / "3bit", bits=3, source=source.model_copy(update={"checksum": None}))
    shutil.rmtree(widths / "4bit")
    publish(local, layout="folders")
    with pytest.raises(OrcaError, match="4bit/ from a different source"):
        publish(widths, layout="folders")
    shutil.copytree(local, widths / "4bit")
    with pytest.raises(OrcaError, match=r"4bit and .*2bit have different sources"):
        publish(widths, dry_run=True)


def test_a_stored_build_of_format_1_is_published(hub, publish):
    build = STORED / "measured/build"
    (result,) = publish(build)["repos"]
    repo = hub.repos["me/tiny-4bit"]
    plot = frontier_plot({"built-in, 2,048 tokens\nsource perplexity 18.721": [point(build, 0.006497442730463376)]})
    assert uploaded(repo) == contents(build) | {PLOT: plot}
    assert result == {
        "repo": "me/tiny-4bit",
        "url": f"{hub.url}/me/tiny-4bit",
        "public": False,
        "files": {name: len(data) for name, data in repo.files.items() if name != ".gitattributes"},
        "deleted": [],
        "commit": repo.sha,
        "card": repo.files["README.md"].decode(),
    }


def test_an_unchecked_build_is_tried_with_its_own_familys_runtimes(widths, publish):
    edit_manifest(widths / "4bit", runtime=None, family={"runtimes": ["mlx-vlm"]})
    result = publish(widths / "4bit", dry_run=True)
    card = ModelCard(result["repos"][0]["card"])
    assert (
        code_blocks(card, "sh")[0]
        == f"pip install 'mlx-vlm>={version('mlx-vlm')}'\nmlx_vlm.generate --model me/tiny-4bit --prompt Hello\n"
    )
    assert "No runtime" not in card.text
    assert result["notes"] == []


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "unheard_of"}, "Loading is unchecked: mlx-lm can't set up this model"),
        ({"num_hidden_layers": 1}, "mlx-lm would not load this build"),
    ],
)
def test_a_build_that_no_runtime_loads_gets_no_command(widths, publish, config, reason):
    edit_config(widths / "4bit", **config)
    edit_manifest(widths / "4bit", format=1, runtime="mlx-lm", family={"runtimes": ["mlx-lm"]})  # Named, never tried.
    result = publish(widths, dry_run=True)
    unloaded, loaded = (repo["card"] for repo in result["repos"])
    assert "## Run it\n\nNo runtime was seen to load these weights: 4-bit.\n\n##" in unloaded
    assert "generate" not in unloaded
    assert reason not in unloaded
    assert "mlx_lm.generate --model me/tiny-2bit" in loaded
    assert "No runtime" not in loaded
    _likely_poor, note = result["notes"]
    assert note.startswith(f"The card gives no command to run the 4-bit build. {reason}")


def test_a_kept_width_stays_unchecked(hub, widths, publish):
    publish(widths, layout="folders")
    repo = hub.repos["me/tiny"]
    edit_manifest(widths / "4bit", runtime=None)
    repo.files["4bit/orcasaq.json"] = (widths / "4bit/orcasaq.json").read_bytes()
    _likely_poor, note = publish(widths / "2bit", layout="folders")["notes"]
    assert "no command to run the 4-bit build that stays in me/tiny" in note
    assert "--model tiny/2bit " in card_of(repo).text
    assert "No runtime was seen to load these weights: 4-bit." in card_of(repo).text


# Each describes a vocabulary of 320, for which chance starts at a perplexity of 160.
VOCABULARIES = {
    "declared": {},
    "in text_config": {"vocab_size": 100_000, "text_config": {"vocab_size": 320}},
    "only in the embedding": {"vocab_size": None},
}


@pytest.mark.parametrize("config", VOCABULARIES.values(), ids=VOCABULARIES)
def test_figures_against_a_guessing_source_are_withheld(hub, widths, publish, config):
    for name, source_perplexity in (("4bit", 160.0), ("2bit", 159.0)):
        edit_config(widths / name, **config)
        evaluate(widths / name, source_perplexity=source_perplexity, format=1)
    reason = "the source predicts no better than chance (perplexity 160, with a vocabulary of 320)."
    notes = publish(widths, layout="folders")["notes"]
    assert notes == [f"The 4-bit build's evaluation is left off the card and isn't uploaded: {reason}"]
    repo = hub.repos["me/tiny"]
    assert sorted(name for name in repo.files if "eval" in name) == ["2bit/orcasaq-eval.json", PLOT]
    assert "| 2-bit | built-in, 4,096 tokens | 159.000 |" in card_of(repo).text
    assert "Not measured: 4-bit." in card_of(repo).text
    series = "built-in, 4,096 tokens\nsource perplexity 159.000"
    assert repo.files[PLOT] == frontier_plot({series: [point(widths / "2bit", 0.0312)]})

    repo.files["4bit/orcasaq-eval.json"] = (widths / "4bit/orcasaq-eval.json").read_bytes()  # As 0.1 uploaded it.
    notes = publish(widths / "2bit", layout="folders")["notes"]
    assert notes == [f"The evaluation of the 4-bit build that stays in me/tiny is left off the card: {reason}"]
    assert repo.commits == 1
    assert publish(widths / "4bit", layout="folders")["repos"][0]["deleted"] == ["4bit/orcasaq-eval.json"]


def test_only_the_table_of_tokens_gives_the_vocabulary(tmp_path):
    rows = {"model.embed_tokens.weight": 320, "model.position_embeddings.weight": 8, "model.up_proj.weight": 999}
    save_file({name: np.ones((count, 2), "f4") for name, count in rows.items()}, tmp_path / "model.safetensors")
    index = {"weight_map": dict.fromkeys(rows, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    evaluation = Evaluation(**RESULTS | {"source_perplexity": 600})
    assert "with a vocabulary of 320" in reason_to_withhold(evaluation, Folder(tmp_path))


def test_figures_are_withheld_if_the_vocabulary_is_unknown(hub, widths, publish):
    evaluate(widths / "4bit")
    publish(widths, layout="folders")
    repo = hub.repos["me/tiny"]
    del repo.files["4bit/config.json"], repo.files["4bit/model.safetensors.index.json"]
    _likely_poor, note = publish(widths / "2bit", layout="folders")["notes"]
    assert "the size of its vocabulary is unknown" in note
    assert "Not measured: 4-bit, 2-bit." in card_of(repo).text
    assert PLOT not in repo.files


@pytest.mark.parametrize("results", [NO_INTERVALS, {"format": 1}], ids=["none", "false ones in format 1"])
def test_a_short_text_gives_no_intervals(widths, publish, results):
    evaluate(widths / "4bit", text={"name": "short.txt", "tokens": 256}, **results)
    card = publish(widths, dry_run=True)["repos"][0]["card"]
    assert "| 4-bit | short.txt, 256 tokens | 8.000 | 8.200 | +2.50% | 0.0312 | 0.45 | 91.2% |" in card
    assert "interval" not in card
    evaluate(widths / "2bit")
    card = publish(widths, dry_run=True)["repos"][0]["card"]
    assert "with 95% intervals" in card
    assert "too little text to say how precise the figures are: 4-bit." in card


def test_the_plot_shows_the_builds_that_the_card_lists(hub, widths, publish):
    evaluate(widths / "4bit")
    evaluate(widths / "2bit", kl_mean=0.9)
    points = [point(widths / "4bit", 0.0312), point(widths / "2bit", 0.9)]
    alone = frontier_plot({SERIES: points[:1]})
    together = frontier_plot({SERIES: points})
    assert alone != together
    before = contents(widths)

    publish(widths / "4bit")
    assert hub.repos["me/tiny-4bit"].files[PLOT] == alone
    publish(widths)
    assert [repo.files[PLOT] for repo in hub.repos.values()] == [together] * 2
    publish(widths / "4bit", layout="folders")
    assert hub.repos["me/tiny"].files[PLOT] == alone
    publish(widths / "2bit", layout="folders")
    assert hub.repos["me/tiny"].files[PLOT] == together
    assert contents(widths) == before


@pytest.mark.parametrize(
    ("results", "series"),
    [
        ({"text": {"name": "code.txt", "tokens": 4096}}, "code.txt, 4,096 tokens\nsource perplexity 8.000"),
        ({"text": {"name": "built-in", "tokens": 2048}}, "built-in, 2,048 tokens\nsource perplexity 8.000"),
        ({"source_perplexity": 9.0}, "built-in, 4,096 tokens\nsource perplexity 9.000"),
    ],
)
def test_points_from_different_texts_are_not_joined(hub, widths, publish, results, series):
    evaluate(widths / "4bit")
    evaluate(widths / "2bit", kl_mean=0.9, **results)
    publish(widths, layout="folders")
    expected = {SERIES: [point(widths / "4bit", 0.0312)], series: [point(widths / "2bit", 0.9)]}
    assert hub.repos["me/tiny"].files[PLOT] == frontier_plot(expected)


def test_old_plots_are_deleted_and_republishing_makes_no_commit(hub, widths, publish, cli):
    evaluate(widths / "4bit")
    evaluate(widths / "2bit", kl_mean=0.9)
    publish(widths, layout="folders")
    repo = hub.repos["me/tiny"]
    old_plots = [f"2bit/{PLOT}", f"4bit/{PLOT}"]
    repo.files |= dict.fromkeys(old_plots, EVALS_OWN_PLOT)
    assert publish(widths / "2bit", layout="folders")["repos"][0]["deleted"] == old_plots
    assert [name for name in repo.files if name.endswith(".png")] == [PLOT]
    hub.received.clear()
    publish(widths / "4bit", layout="folders")
    cli("publish", widths, "--repo", "me/tiny", "--layout", "folders", env=hub.env)  # Draws in another process.
    assert (repo.commits, hub.received) == (2, [])


def test_without_the_audit_extra_there_are_figures_but_no_plot(hub, widths, publish):
    evaluate(widths / "4bit")
    publish(widths)
    missing = ["matplotlib", "torch", "transformers", "scipy"]
    code = f"import sys; sys.modules.update(dict.fromkeys({missing})); from orcasaq.cli.app import main; main()"
    command = [sys.executable, "-c", code, "publish", widths, "--repo", "me/tiny"]
    printed = subprocess.run(command, env=os.environ | hub.env, capture_output=True, text=True, check=True).stdout
    assert printed.count("The card has no plot, which needs matplotlib") == 1
    assert printed.count("; deleted 1 of the earlier files") == 2
    for repo in hub.repos.values():
        assert PLOT not in repo.files
        assert PLOT not in card_of(repo).text
        assert "| 4-bit | built-in, 4,096 tokens |" in card_of(repo).text


def test_a_refused_upload_keeps_its_signed_url_secret(hub, client, local):
    hub.before["store"] = lambda _: (403, {})
    printed = client.submit(printed_failure, orcasaq.publish, local, "me/tiny").result()
    assert "OrcaError: can't publish me/tiny-4bit: 403 Forbidden" in printed
    assert f"{hub.url}/storage/" in printed
    assert SIGNATURE not in printed
    assert "hf auth login" not in printed  # The Hub took the token; it was storage that refused.


def test_a_retried_upload_keeps_its_signed_url_secret(hub, local, cli):
    replies = iter([(500, {})])
    hub.before["store"] = lambda _: next(replies, None)
    printed = cli("publish", local, "--repo", "me/tiny", env=hub.env).stderr
    assert f"HTTP Error 500 thrown while requesting PUT {hub.url}/storage/" in printed
    assert SIGNATURE not in printed
    assert uploaded(hub.repos["me/tiny-4bit"]) == contents(local)


@pytest.mark.parametrize(("flags", "code"), [((), 1), (("--dry-run", "--json"), 0)])
def test_an_endpoints_password_is_not_shown(hub, local, cli, flags, code):
    env = hub.env | {"HF_ENDPOINT": hub.url.replace("//", "//me:passw0rd@")}
    result = cli("publish", local, "--repo", "me/tiny", *flags, env=env, code=code)
    assert "passw0rd" not in result.stdout + result.stderr


def test_help_imports_nothing_heavy():
    check = "import sys, orcasaq.cli.app; sys.exit(bool({'huggingface_hub', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_the_card_names_the_runtimes_that_were_checked_and_what_a_custom_tokenizer_needs(
    releases, tmp_path, out, publish
):
    source = shutil.copytree(releases("qwen3_5_moe"), tmp_path / "source")
    tiny.edit_config(source, auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]})
    (source / "tokenization_kimi.py").write_text("import tiktoken")
    (source / "tiktoken.model").write_text("IQ== 0")
    orcasaq.convert(source, out, progress=False)
    versions = {name: version(name) for name in ("mlx-lm", "mlx-vlm")}
    assert manifest_of(out)["checked"] == [{"name": k, "version": v, "loads": True} for k, v in versions.items()]
    card = ModelCard(publish(out, dry_run=True)["repos"][0]["card"])
    assert all(f"{name} {number} loads the 4-bit build." in card.text for name, number in versions.items())
    install, generate = code_blocks(card, "sh")[0].splitlines()
    assert install.endswith(" tiktoken") and "--trust-remote-code" in generate


def test_a_collapsed_build_is_refused_unless_told_otherwise(hub, widths, publish):
    evaluate(widths / "2bit", kl_mean=5.1, perplexity_change=139.9)
    with pytest.raises(OrcaError, match=r"collapsed: .*2bit has a KL of 5\.10.*--allow-collapsed"):
        publish(widths)
    assert not hub.requests
    publish(widths, allow_collapsed=True)
    assert "| 5.1 (" in card_of(hub.repos["me/tiny-2bit"]).text


def test_an_unmeasured_build_that_is_likely_poor_is_pointed_out_first_and_on_its_card(hub, widths, publish, cli):
    warning = "The 2-bit build is likely to be poor, and unmeasured. Run `orcasaq eval` on it."
    planned = publish(widths, dry_run=True)
    assert planned["notes"] == [warning]
    assert "Likely to be poor, with so few bits and no calibration: 2-bit." in planned["repos"][1]["card"]
    hub.before["create"] = lambda: (400, {})
    assert warning in cli("publish", widths, "--repo", "me/tiny", env=hub.env, code=1).stderr


def test_a_familys_note_reaches_the_card(release, out, tmp_path):
    (tmp_path / "family.yaml").write_text("model_types: [deepseek_v3]\nnote: The runtime routes otherwise")
    convert(release, out, family=tmp_path / "family.yaml", runtime_check=True)
    assert "\nThe runtime routes otherwise\n" in card_with(out).text


@pytest.mark.parametrize(
    ("given", "width", "expected"),
    [
        ("me/Tiny-4bit-MLX", "4bit", ["me/Tiny-4bit-MLX"]),
        ("me/Tiny_4-Bit", "4bit", ["me/Tiny_4-Bit"]),
        ("me/Tiny-4Bit-MLX", "", ["me/Tiny-4Bit-MLX", "me/Tiny-2bit-MLX"]),
        ("me/Tiny-4bit", "2bit", ["me/Tiny-2bit"]),
        ("me/Tiny-4.5bit", "", ["me/Tiny-4.5bit", "me/Tiny-2bit"]),
        ("me/Tiny-mxfp4", "4bit", ["me/Tiny-mxfp4"]),
        ("me/Tiny-128GB", "4bit", ["me/Tiny-128GB-4bit"]),
        ("4bit/Tiny-70B-orbit", "4bit", ["4bit/Tiny-70B-orbit-4bit"]),
    ],
)
def test_a_name_holds_its_width_once(built, publish, given, width, expected):
    assert [repo["repo"] for repo in publish(built / width, given, dry_run=True)["repos"]] == expected


def test_builds_for_macs_are_published_under_their_names(hub, releases, out, publish):
    convert(releases(), out, mac=16, target_size="600kB", runtime_check=True)
    publish(out)
    assert sorted(hub.repos) == ["me/tiny-600KB", "me/tiny-mac16"]
    convert(releases(), out, target_size="16GB")
    repos = [repo["repo"] for repo in publish(out, "me/N-16GB", dry_run=True)["repos"]]
    assert sorted(repos) == ["me/N-16GB", "me/N-600KB", "me/N-mac16"]
    publish(out, "me/all", layout="folders")
    publish(out / "mac16", "me/all", layout="folders")
    assert "| 600KB | `600KB/` |" in card_of(hub.repos["me/all"]).text


def test_a_card_links_the_widths_that_were_published_earlier(hub, widths, local, publish):
    evaluate(widths / "2bit")
    publish(widths / "2bit")
    publish(local, "me/other")
    hub.repos["me/tiny-8bit"] = hub.repos.pop("me/other-4bit")  # Of another source.
    hub.repos["me/tiny-3bit"] = Repo({"orcasaq.json": b"damaged"})
    publish(widths / "4bit")
    text = card_of(hub.repos["me/tiny-4bit"]).text
    assert "| 2-bit | [me/tiny-2bit](" in text and "| 2-bit | built-in" in text
    assert "tiny-8bit" not in text and "tiny-3bit" not in text
    assert hub.repos["me/tiny-2bit"].commits == 1

    hub.repos["me/tiny-4bit"].private = False
    publish(widths / "4bit", public=True)
    assert "tiny-2bit" not in card_of(hub.repos["me/tiny-4bit"]).text


def test_republishing_keeps_what_a_person_added_where_they_put_it(hub, widths, publish):
    publish(widths / "4bit")
    repo = hub.repos["me/tiny-4bit"]
    additions = {
        "quantized with OrcaSAQ.\n": "Thanks to **everyone**.\n",
        "Not measured: 4-bit.\n": "\n## Our tests\n\n```python\nprint(1)\n\n# Run it\n```\n\n| a |\n|---|\n| 1 |\n",
        "tags:\n": "- chat\n",
        "library_name: mlx\n": "language: [fr, no]\n",
    }
    card = repo.files["README.md"].decode().replace("text-generation", "translation") + "\nSigned, Zoë\n"
    copies = f"## Serving\n\nTo rebuild it:\n\n```sh\n{code_blocks(card_of(repo), 'sh')[0]}```\n"
    card += copies
    for place, addition in additions.items():
        card = card.replace(place, place + addition)
    repo.files["README.md"] = card.replace("\n", "\r\n").encode()

    evaluate(widths / "4bit")
    publish(widths / "4bit")
    card = card_of(repo)
    assert (card.data.language, card.data.pipeline_tag) == (["fr", "no"], "translation")
    assert card.data.tags == ["mlx", "orcasaq", "4-bit", "chat"]
    assert "Not measured" not in card.text
    in_order = ["with OrcaSAQ.", "Thanks to", "## Widths", "Mean KL", additions["Not measured: 4-bit.\n"], "## Run it"]
    places = [card.text.index(part) for part in [*in_order, "Signed, Zoë", copies]]
    assert places == sorted(places)
    commits = repo.commits
    publish(widths / "4bit")
    assert repo.commits == commits


def test_a_card_of_the_first_version_is_replaced_but_for_its_notes(hub, publish):
    build = STORED / "measured" / "build"
    first_card = (STORED / "measured" / "card.md").read_text()
    new_card = publish(build, dry_run=True)["repos"][0]["card"]
    notes = "Mind the licence.\n\n# Benchmarks\n\n```sh\norcasaq convert foo --out 2bit --bits 2\n```\n\n## Widths"
    hub.repos["me/tiny-4bit"] = Repo(contents(build) | {"README.md": first_card.replace("## Widths", notes).encode()})
    assert publish(build)["repos"][0]["card"] == new_card.replace("## Widths", notes)


def test_a_recipe_is_copied_from_a_build_on_the_hub(hub, widths, releases, publish, client):
    publish(widths / "2bit")
    expected = manifest_of(widths / "2bit")["summary"]["roles"]
    for _ in ("from its manifest", "as another tool's build"):
        planned = client.submit(orcasaq.plan, releases(), policy="me/tiny-2bit", runtime_check=False).result()
        assert planned["builds"][0]["roles"] == expected
        hub.repos["me/tiny-2bit"].files.pop("orcasaq.json", None)


def test_a_published_build_is_evaluated_by_its_id_on_text_from_a_dataset(hub, built, releases, publish, cli, tmp_path):
    publish(built / "4bit")
    text = json.dumps({"prompt": "Say something.", "completion": "Something, at some length."}).encode()
    hub.repos["me/chats"] = Repo({"data/test.jsonl": text})
    address = "hf://datasets/me/chats/data/test.jsonl"
    behind_a_mirror = hub.env | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    run = cli("eval", "me/tiny-4bit", "--source", releases(), "--text", address, "--json", env=behind_a_mirror)
    (found,) = json.loads(run.stdout)["builds"]
    (tmp_path / "test.jsonl").write_bytes(text)
    local = shutil.copytree(built / "4bit", tmp_path / "local")
    (expected,) = firefly_bridge.evaluate(local, releases(), tmp_path / "test.jsonl", progress=False)
    assert (found["build"], found["text"]["name"]) == ("me/tiny-4bit", address)
    assert found["kl_mean"] == pytest.approx(expected["kl_mean"], rel=1e-4)
