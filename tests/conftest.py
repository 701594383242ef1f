import gc
import json
import os
import shutil
import subprocess
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run one process a core.
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Or transformers, as the oracle, would download kernels on a GPU.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # The oracles crash on the decades that users of mirrors set.
gc.set_threshold(200_000)  # As the command does. torch and transformers make full collections slow.


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Makes a family's tiny release once. Tests that change it use the `release` fixture's copy."""
    import tiny

    from tools.encode_fp8 import encode_release

    root = tmp_path_factory.mktemp("releases")

    def get(family="deepseek_v3", fp8=True):
        floats, encoded = root / f"{family}-bf16", root / f"{family}-fp8"
        if not floats.exists():
            tiny.save(tiny.make_model(family), floats)
        if fp8 and not encoded.exists():
            encode_release(str(floats), encoded)
        return encoded if fp8 else floats

    return get


@pytest.fixture(scope="session")
def replicas(tmp_path_factory):
    """A folder in which the sweep makes each of its tiny releases once."""
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture
def release(releases, tmp_path):
    """A tiny FP8 DeepSeek-V3 that the test may change."""
    return shutil.copytree(releases(), tmp_path / "release")


@pytest.fixture
def source(tmp_path):
    """Writes a release of just these tensors, of a type that no runtime has."""
    from safetensors.torch import save_file

    def write(tensors, settings=None, **config):
        folder = tmp_path / "source"
        folder.mkdir(exist_ok=True)
        save_file({name: value.contiguous().clone() for name, value in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"model_type": "new", "quantization_config": settings} | config))
        return folder

    return write


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a tiny model has many chunks and several shards, and each chunk is journalled at once."""
    monkeypatch.setattr("orcasaq.verifying.survey.CHUNK_BYTES", 20_000)
    monkeypatch.setattr("orcasaq.planning.plan.SHARD_BYTES", 150_000)
    monkeypatch.setattr("orcasaq.converting.committing.COMMIT_SECONDS", 0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def checked(result, code):
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, code=0, env=None):
        command = [sys.executable, "-m", "orcasaq", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
        return checked(result, code)

    return run


@pytest.fixture
def cli_here(monkeypatch, capsys):
    """As `cli`, in this process. A new one takes longer to import torch than a tiny model takes to run."""
    from orcasaq.cli.app import main

    monkeypatch.setattr(gc, "freeze", lambda: None)

    def run(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["orcasaq", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        result = subprocess.CompletedProcess(sys.argv, leaving.value.code, *capsys.readouterr())
        return checked(result, code)

    return run
