"""Changes of layout that a rename can't make. Recipes name them under `unsanitize` and `sanitize`.

Each edits the tensors in place. A mistake here shows as a control that disagrees with its oracle.
"""

from collections.abc import Callable

import torch

from .folders import Tensors
from .recipes import Settings
from .runtimes import EXPERTS

_A_LOG_PADDING = 2


def unstack_experts(tensors: Tensors, text_config: Settings) -> None:
    for projection, short_name in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
        for parent, stack in _take(tensors, f"switch_mlp.{projection}.weight"):
            for number, expert in enumerate(stack):
                tensors[f"{parent}experts.{number}.{short_name}.weight"] = expert


def flatten_output_groups(tensors: Tensors, text_config: Settings) -> None:
    for parent, groups in _take(tensors, "wo_a.weight"):
        tensors[f"{parent}wo_a.weight"] = groups.flatten(0, 1)


def unfuse_delta_attention(tensors: Tensors, text_config: Settings) -> None:
    for parent, fused in _take(tensors, "self_attn.qkv_proj.weight"):
        for letter, part in zip("qkv", fused.chunk(3)):
            tensors[f"{parent}self_attn.{letter}_proj.weight"] = part
    for parent, fused in _take(tensors, "qkv_conv.conv.weight"):
        for letter, part in zip("qkv", fused.chunk(3)):
            tensors[f"{parent}{letter}_conv1d.weight"] = part.mT
    for parent, rates in _take(tensors, "A_log"):
        tensors[f"{parent}A_log"] = torch.cat([rates, torch.zeros(_A_LOG_PADDING)])


def put_channels_first(tensors: Tensors, text_config: Settings) -> None:
    for parent, kernel in _take(tensors, "patch_embed.proj.weight"):
        tensors[f"{parent}patch_embed.proj.weight"] = kernel.movedim(-1, 1)


def join_latent(tensors: Tensors, text_config: Settings) -> None:
    for parent, keys in _take(tensors, "embed_q.weight"):
        values = tensors.pop(f"{parent}unembed_out.weight")
        tensors[f"{parent}kv_b_proj.weight"] = torch.cat([keys.mT, values], 1).flatten(0, 1)


def split_latent(tensors: Tensors, text_config: Settings) -> None:
    key_rows = text_config["qk_nope_head_dim"]
    for parent, joined in _take(tensors, "kv_b_proj.weight"):
        heads = joined.unflatten(0, (text_config["num_attention_heads"], -1))
        tensors[f"{parent}embed_q.weight"] = heads[:, :key_rows].mT
        tensors[f"{parent}unembed_out.weight"] = heads[:, key_rows:]


def fuse_experts(tensors: Tensors, text_config: Settings) -> None:
    first = "experts.0.down_proj.weight"
    for parent in [name.removesuffix(first) for name in tensors if name.endswith(first)]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{parent}experts.{number}.{kind}_proj.weight") for number in range(EXPERTS)])
            for kind in ("gate", "up", "down")
        )
        tensors[f"{parent}experts.gate_up_proj"] = torch.cat([gate, up], 1)
        tensors[f"{parent}experts.down_proj"] = down


def move_fused_experts(tensors: Tensors, text_config: Settings) -> None:
    for projection in ("gate_up_proj", "down_proj"):
        for parent, stack in _take(tensors, f"experts.{projection}"):
            tensors[f"{parent}switch_mlp.{projection}.weight"] = stack


def split_alternate_experts(tensors: Tensors, text_config: Settings) -> None:
    for start, projection in enumerate(("gate_proj", "up_proj")):
        for name in [name for name in tensors if name.endswith("gate_up_proj")]:
            parent = name.removesuffix("gate_up_proj")
            tensors[f"{parent}{projection}.weight"] = tensors[name].mT[:, start::2]
            tensors[f"{parent}{projection}.bias"] = tensors[f"{name}_bias"][:, start::2]
    for parent, stack in _take(tensors, "down_proj"):
        tensors[f"{parent}down_proj.weight"] = stack.mT
        tensors[f"{parent}down_proj.bias"] = tensors.pop(f"{parent}down_proj_bias")
        del tensors[f"{parent}gate_up_proj"], tensors[f"{parent}gate_up_proj_bias"]


def _take(tensors: Tensors, ending: str) -> list[tuple[str, torch.Tensor]]:
    """Remove the tensors whose names end so, and give each with the rest of its name."""
    names = [name for name in tensors if name.endswith(ending)]
    return [(name.removesuffix(ending), tensors.pop(name)) for name in names]


STEPS: dict[str, Callable[[Tensors, Settings], None]] = {
    step.__name__: step
    for step in (
        unstack_experts,
        flatten_output_groups,
        unfuse_delta_attention,
        put_channels_first,
        join_latent,
        split_latent,
        fuse_experts,
        move_fused_experts,
        split_alternate_experts,
    )
}
