"""Applying a recipe's encodings to a release's tensors."""

import re
from dataclasses import dataclass, field

import torch

from ..encode_packed import ENCODINGS, TensorFp8
from .folders import Tensors
from .recipes import Recipe, Settings, merged

_FLOAT32_IN_RELEASES = ("e_score_correction_bias", "A_log", "dt_bias", "_base", "_scale")
_TENSOR_PARALLEL_RANKS = 2


@dataclass
class Encoded:
    stored: Tensors = field(default_factory=dict)
    decoded: Tensors = field(default_factory=dict)  # Only what was encoded, under its float name.
    exact_bits: dict[str, int] = field(default_factory=dict)


def encode_tensors(recipe: Recipe, tensors: Tensors) -> Encoded:
    encoded = Encoded()
    for rule in recipe.encode:
        names = [name for name in tensors if re.search(rule.tensors, name) and name not in encoded.decoded]
        chosen = {name: tensors[name] for name in names}
        if rule.encoding in _JOINT_ENCODINGS:
            _JOINT_ENCODINGS[rule.encoding](chosen, encoded)
        else:
            _encode_each(rule.encoding, chosen, encoded)
        if not chosen and not rule.is_optional:
            raise ValueError(f"no tensor matches {rule.tensors}")
    for name, value in tensors.items():
        if name not in encoded.decoded:
            keeps_dtype = name.endswith(_FLOAT32_IN_RELEASES) or not value.is_floating_point()
            encoded.stored[name] = value if keeps_dtype else value.bfloat16()
    return encoded


def encoded_files(recipe: Recipe, config: Settings) -> Settings:
    """The release's JSON files, by name."""
    encoding = ENCODINGS[recipe.encode[0].encoding]
    config = config | dict(encoding.config)
    if recipe.quantization:
        config = merged(config, {"quantization_config": recipe.quantization})
    if recipe.quantization_in_text:
        config["text_config"] = config["text_config"] | {"quantization_config": config.pop("quantization_config")}
    return merged({"config.json": config, **encoding.side_files}, recipe.files)


def _encode_each(encoding_name: str, weights: Tensors, encoded: Encoded) -> None:
    encoding = ENCODINGS[encoding_name]
    for name, weight in weights.items():
        encoded.stored |= encoding.encode(name, weight)
        encoded.decoded[name] = encoding.decode(name, encoded.stored)
        if encoding.exact_bits:
            encoded.exact_bits[name] = encoding.exact_bits


def _encode_sharded_qkv(weights: Tensors, encoded: Encoded) -> None:
    """MiMo lays tensor-parallel shards end to end. Each has its own q, k and v, and its own padded scale grid."""
    codec = ENCODINGS["fp8"].codec
    for parent in [name.removesuffix("q_proj.weight") for name in weights if name.endswith("q_proj.weight")]:
        names = [f"{parent}{letter}_proj.weight" for letter in "qkv"]
        by_rank = [weights[name].unflatten(0, (_TENSOR_PARALLEL_RANKS, -1)) for name in names]
        codes, scales = codec.encode(torch.cat(by_rank, 1))
        encoded.stored[f"{parent}qkv_proj.weight"] = codes.flatten(0, 1)
        encoded.stored[f"{parent}qkv_proj.weight_scale_inv"] = scales.flatten(0, 1)
        decoded = codec.decode((codes, scales)).split([part.shape[1] for part in by_rank], 1)
        encoded.decoded |= {name: part.flatten(0, 1) for name, part in zip(names, decoded)}


def _encode_with_shared_scale(shards: Tensors, encoded: Encoded) -> None:
    """The shards of each of Qwen's n-gram tables have one scale between them."""
    codec = TensorFp8(torch.bfloat16)
    for table in sorted({name.partition("shard_")[0] for name in shards}):
        names = [name for name in shards if name.startswith(table)]
        codes, scale = codec.encode(torch.cat([shards[name] for name in names]))
        encoded.stored[f"{table}weight_scale"] = scale.reshape(1)
        for name, part in zip(names, codes.split([len(shards[name]) for name in names])):
            encoded.stored[name] = part
            encoded.decoded[name] = codec.decode((part, scale))


def _encode_unfused(stacks: Tensors, encoded: Encoded) -> None:
    """llm-compressor takes fused stacks apart, and encodes each expert's projections."""
    encoding = ENCODINGS["nvfp4-compressed-tensors"]
    for name, stack in stacks.items():
        parent, _, leaf = name.rpartition(".")
        projections = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        decoded = []
        for number, expert in enumerate(stack):
            for projection, weight in zip(projections, expert.chunk(len(projections))):
                own_name = f"{parent}.{number}.{projection}.weight"
                encoded.stored |= encoding.encode(own_name, weight)
                decoded.append(encoding.decode(own_name, encoded.stored))
        encoded.decoded[name] = torch.cat(decoded).reshape(stack.shape)


# These store other matrices than the float model has.
_JOINT_ENCODINGS = {
    "fp8-sharded-qkv": _encode_sharded_qkv,
    "fp8-shared-scale": _encode_with_shared_scale,
    "nvfp4-unfused": _encode_unfused,
}
