"""How much of a device's memory each part of a run may take, and where hidden states go when they pass their share."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..texts import BATCH_TOKENS

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_GPU_BYTES_PER_TOKEN = 6_000_000  # Four times what a layer of GLM-5.3-Flash needs while it runs.


class Budget(NamedTuple):
    memory: int
    stack_bytes: int  # For the experts that are decoded at one time.
    ahead_bytes: int  # For encoded weights that wait for their turn.
    state_bytes: int  # For hidden states.
    head_bytes: int  # For decoded heads beside the source's. One is held whatever its size.
    run_tokens: int  # That go through a layer at once.
    logit_values: int  # That are computed at once.

    @classmethod
    def of(cls, device: torch.device) -> Budget:
        memory = _memory_of(device)
        has_own_memory = device.type == "cuda"  # Otherwise the system and the page cache need their part.
        return cls(
            memory=memory,
            stack_bytes=memory // 32,
            ahead_bytes=memory // (6 if has_own_memory else 24),
            state_bytes=memory // (3 if has_own_memory else 8),
            head_bytes=memory // 12,
            run_tokens=max(BATCH_TOKENS, memory // _GPU_BYTES_PER_TOKEN) if has_own_memory else BATCH_TOKENS,
            logit_values=memory // (256 if has_own_memory else 512),
        )


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # What an earlier run left there counts as used.
        free, _ = torch.cuda.mem_get_info(device)
        return free
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(installed, int(allowed)) if allowed.isdecimal() else installed


class Workspace:
    """Keeps tensors on the device while they fit, and the rest in temporary files."""

    def __init__(self, device: torch.device, room: int) -> None:
        self.held_bytes = 0
        self.device = device
        self._room = room

    def park(self, values: Any) -> Any:
        """The same tensors, in any structure, to keep for later."""
        return tree_map_only(Tensor, self._park, values)

    def fetch(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), values)

    def _park(self, tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().filename:  # It is in a file already.
            return tensor
        if tensor.nbytes and self.held_bytes + tensor.nbytes > self._room:
            return _in_a_file(tensor)
        held = tensor.detach()  # An object of its own, whose end we hear of.
        self.held_bytes += held.nbytes
        weakref.finalize(held, self._forget, held.nbytes)
        return held

    def _forget(self, nbytes: int) -> None:
        self.held_bytes -= nbytes


def _in_a_file(tensor: Tensor) -> Tensor:
    """The file has no name, and lasts as long as the tensor. It is written first, so that a full disk is an error."""
    with tempfile.NamedTemporaryFile(prefix="orcasaq-") as file:
        file.write(tensor.contiguous().cpu().flatten().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
