import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import mlx.core as mx
import numpy as np
import torch

import orcasaq

# The runtime check has tests of its own, and costs a process each time.
convert = partial(orcasaq.convert, runtime_check=False, progress=False)
plan = partial(orcasaq.plan, runtime_check=False)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def mlx_tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in mx.load(str(path)).items()}


def to_mlx(tensor, dtype=mx.bfloat16):
    return mx.array(tensor.float().contiguous().numpy()).astype(dtype)


def assert_rounded_as_mlx(tensors, module, expected, bits, group_size, dtype=mx.bfloat16):
    wanted = mx.quantize(to_mlx(expected, dtype), group_size, bits, stream=mx.cpu)
    for field, value in zip(("weight", "scales", "biases"), wanted):
        found = tensors[f"{module}.{field}"]
        assert found.dtype == value.dtype
        assert mx.array_equal(found, value), f"{module}.{field}"


IDS = (np.arange(1, 25) * 37 % 251 + 1)[None]


def mlx_logits(folder, ids=IDS, runtime=None):
    """In float32, so that only the weights differ from an oracle's."""
    if (runtime or config_of(folder)["model_type"]) in ("glm5_next", "mlx-vlm"):
        from mlx_vlm.utils import load_model

        model = load_model(folder)
        model.set_dtype(mx.float32)
        return np.array(model.language_model(mx.array(ids)).logits)
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(ids)))


def torch_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.from_numpy(ids)).logits.float().numpy()


def typical_error(found, expected):
    """The median over tokens, because a near-tie in routing makes single tokens jump."""
    return float(np.median(np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def write_policy(folder, *rules, **settings):
    path = folder / "policy.yaml"
    path.write_text(json.dumps({"rules": rules, **settings}))
    return path


def count_writes(monkeypatch, fail_after=None, error=None):
    """Returns a list that grows with each write to a shard."""
    calls, pwrite = [], os.pwrite

    def write(*arguments):
        calls.append(1)
        if fail_after is not None and len(calls) > fail_after:
            raise error
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", write)
    return calls


def peak_megabytes(*steps):
    """Of a fresh process, after each piece of code. A small one starts it, as a child inherits its parent's peak."""
    report = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    launch = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', sys.argv[1]]))"
    code = "".join(f"{step}\n{report}\n" for step in steps)
    result = subprocess.run([sys.executable, "-c", launch, code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [int(peak) / (1e6 if sys.platform == "darwin" else 1e3) for peak in result.stdout.split()]


# The worst case, which otherwise needs bad luck: Python notes the Ctrl-C, but the main thread isn't woken by it.
_WITH_UNLUCKY_CTRL_C = """
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
import orcasaq.__main__
"""


def interrupt(arguments, stalled, released, env):
    """Presses Ctrl-C once a server has stalled the command, which must then end before the server lets it go."""
    command = [sys.executable, "-c", _WITH_UNLUCKY_CTRL_C, *arguments]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env)
    try:
        assert stalled.wait(120)
        time.sleep(0.5)  # Until the main thread waits too.
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == 130
    finally:
        released.set()
        process.kill()
