"""Publishing through the real huggingface_hub client, to a loopback server."""

import json
import multiprocessing
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import replace

import pytest
import tiny
from helpers import contents, convert, write_policy
from hub_server import TOKEN, Hub, Repo, use_environment
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import orcasaq
from orcasaq import OrcaError
from orcasaq.artifact.manifest import Manifest
from orcasaq.cli.app import app
from orcasaq.publishing.builds import read_finished
from orcasaq.publishing.card import write_card
from orcasaq.publishing.targets import Target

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
        convert(source, root / "out", "4,2")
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
    convert(source, out)
    return out


def manifest_of(folder):
    return json.loads((folder / "orcasaq.json").read_text())


def evaluate(folder, **changes):
    results = RESULTS | {"manifest_crc32": manifest_of(folder)["crc32"]} | changes
    (folder / "orcasaq-eval.json").write_text(json.dumps(results))
    (folder / "orcasaq-eval.png").write_bytes(b"\x89PNG")


def uploaded(repo):
    return {name: data for name, data in repo.files.items() if name not in (".gitattributes", "README.md")}


def card_of(repo):
    return ModelCard(repo.files["README.md"].decode())


def code_blocks(card, language):
    return [token.content for token in MARKDOWN.parse(card.text) if token.type == "fence" and token.info == language]


def card_with(folder, **changes):
    build = read_finished(folder)
    target = Target(
        "me/tiny-4bit", (replace(build, manifest=Manifest(**dict(build.manifest) | changes)),), in_folders=False
    )
    return write_card(target, [target], [], None)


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


def test_dry_run_lists_what_is_uploaded_without_a_request(hub, built, publish, cli):
    printed = cli("publish", built, "--repo", "me/tiny", "--dry-run", env=hub.env | {"HF_TOKEN": ""}).stdout
    planned = publish(built, dry_run=True)["repos"]
    assert not hub.requests
    publish(built)
    for entry in planned:
        files = hub.repos[entry["repo"]].files
        assert entry["files"] == {name: len(data) for name, data in files.items() if name != ".gitattributes"}
        assert f"Would publish {entry['repo']}: private, {len(entry['files'])} files" in printed
        assert all(name in printed for name in entry["files"])


def test_card_describes_the_build(hub, widths, publish):
    evaluate(widths / "4bit")
    evaluate(widths / "2bit", manifest_crc32="of another build")
    publish(widths)
    card, summary = card_of(hub.repos["me/tiny-4bit"]), manifest_of(widths / "4bit")["summary"]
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
        f"| {summary['bits_per_weight']:.2f} | 8 GB |",
        "| routed.down | 5 | 64 |",
        "| 4-bit | built-in, 4,096 tokens | 8.000 | 8.200 | +2.50% (-1.00% to +6.00%) | 0.0312 (0.03 to 0.033) "
        "| 0.45 (0.4 to 0.52) | 91.2% (90.0% to 92.5%) |\n\nNot measured: 2-bit.",
        "](orcasaq-eval.png)",
    ):
        assert expected in card.text
    assert code_blocks(card, "sh") == [
        "pip install mlx-lm\nmlx_lm.generate --model me/tiny-4bit --prompt Hello\n",
        f"orcasaq convert acme/tiny --revision {SHA} --out 4bit --bits 4 --policy orcasaq --rounding search\n",
    ]
    assert uploaded(hub.repos["me/tiny-4bit"]) == contents(widths / "4bit")
    assert not any("eval" in name for name in hub.repos["me/tiny-2bit"].files)
    assert ".png" not in card_of(hub.repos["me/tiny-2bit"]).text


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
    assert uploaded(hub.repos["me/tiny"]) == contents(widths)
    for path in widths.glob("2bit/orcasaq-eval.*"):
        path.unlink()
    publish(widths / "2bit", layout="folders")
    assert uploaded(hub.repos["me/tiny"]) == contents(widths)
    card = card_of(hub.repos["me/tiny"])
    assert card.data.tags == ["mlx", "orcasaq", "4-bit", "2-bit"]
    for expected in ("| 4-bit | `4bit/` |", "| 4-bit | built-in", "Not measured: 2-bit.", "](4bit/orcasaq-eval.png)"):
        assert expected in card.text
    assert "--include '2bit/*' --local-dir tiny\nmlx_lm.generate --model tiny/2bit " in card.text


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
    hub.before["commit"] = lambda name: name.endswith("2bit") and (500, {})
    with pytest.raises(OrcaError, match=r"me/tiny-2bit: .*500"):
        publish(built, public=True)
    hub.before.clear()
    hub.received.clear()
    publish(built, public=True)
    assert [(repo.private, repo.commits) for repo in hub.repos.values()] == [(False, 1)] * 2
    assert not hub.received


def test_repo_that_changes_during_the_upload_is_left_alone(hub, local, publish):
    hub.before["create"] = lambda: hub.repos.update({"me/tiny-4bit": Repo()})
    with pytest.raises(OrcaError, match="already created"):
        publish(local)
    hub.before["commit"] = lambda name: setattr(hub.repos[name], "commits", 1)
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


def test_help_imports_nothing_heavy():
    check = "import sys, orcasaq.cli.app; sys.exit(bool({'huggingface_hub', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
