"""What docs/architecture.md promises about the code itself."""

import ast
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import firefly_bridge
import orcasaq

ROOT = Path(orcasaq.__file__).parent.parent
SOURCES = sorted([*ROOT.glob("orcasaq/**/*.py"), *ROOT.glob("firefly_bridge/**/*.py")])


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports(path):
    """Every module that the file may import, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module_name(path).split(".")[: -node.level] if node.level else []
            module = ".".join([*base, *filter(None, [node.module])])
            found.update([module, *(f"{module}.{alias.name}" for alias in node.names)])
    return found


def run(code, cwd=ROOT):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_only_the_converter_touches_jobs_journals_and_writers():
    users = {module_name(path) for path in SOURCES if any("orcasaq.converting" in name for name in imports(path))}
    assert {name for name in users if not name.startswith("orcasaq.converting")} == {"orcasaq.api"}


def test_no_modules_of_the_converter_import_each_other_in_a_circle():
    from graphlib import TopologicalSorter

    graph = {module_name(path): imports(path) for path in SOURCES if path.is_relative_to(ROOT / "orcasaq")}
    graph["orcasaq.planning.families.trial"].clear()  # It names Family only for type checkers.
    assert len(list(TopologicalSorter(graph).static_order())) > len(graph)


@pytest.mark.parametrize("path", [path for path in SOURCES if path.name == "__init__.py"], ids=module_name)
def test_init_files_hold_no_logic(path):
    for node in ast.parse(path.read_text()).body:
        assert isinstance(node, ast.ImportFrom | ast.Expr) or ast.unparse(node).startswith("__all__ = ")


def test_importing_starts_no_thread_and_sets_no_variable(releases, monkeypatch):
    limits = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}
    for name in limits:
        monkeypatch.delenv(name, raising=False)
    modules = [module_name(path) for path in SOURCES if path.name not in ("__main__.py", "__init__.py")]
    run(f"""
import distributed, importlib, os, threading, torch, transformers.modeling_utils
before = dict(os.environ), threading.active_count()
for module in {modules}:
    importlib.import_module(module)
changed = {{key for key in os.environ if os.environ[key] != before[0].get(key)}}
assert not changed and threading.active_count() == before[1], changed
import orcasaq
assert all(callable(getattr(orcasaq, name)) for name in orcasaq.__all__)
from firefly_bridge.running.runner import Runner
Runner.open({str(releases("llama"))!r}, "cpu")
assert {limits}.issubset(os.environ), "making a runner is what limits oneDNN"
""")


@pytest.mark.parametrize("function", [orcasaq.plan, orcasaq.convert, orcasaq.verify, firefly_bridge.audit])
def test_a_public_function_shows_its_signature(function):
    assert "source" in inspect.signature(function).parameters


def test_the_kernel_cache_follows_every_kernel_file(tmp_path):
    shutil.copytree(ROOT / "orcasaq", tmp_path / "orcasaq")
    code = """
import numpy as np
from orcasaq.formats.quant import Quant
from orcasaq.rounding.kernels.matrices import Packed, dequantize
print(int(dequantize(Packed(np.full((1, 8), 1), np.ones((1, 1)), np.zeros((1, 1))), Quant(8, 32))[0, 0]))
"""
    assert int(run(code, tmp_path)) == 1
    tiles = tmp_path / "orcasaq/rounding/kernels/tiles.py"
    tiles.write_text(tiles.read_text().replace("cast(code & code_mask)", "cast(code & code_mask) + 1.0"))
    assert int(run(code, tmp_path)) == 2
