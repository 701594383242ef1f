"""Large releases of random weights in DeepSeek-V3's layout, for benchmarks."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from .encode_fp8 import encode, fp8_settings, is_encoded
from .encode_packed import ENCODINGS

BLOCK = (128, 128)


def write_release(
    folder: Path,
    layers: int,
    experts: int,
    hidden: int = 4096,
    inner: int = 2048,
    vocab: int = 2048,
    fp8: bool = True,
    expert_encoding: str | None = None,
) -> None:
    """One shard a layer. Tensors of one shape share their values, which neither converter can tell.

    `expert_encoding` is one of `ENCODINGS`, for the routed experts of a release that isn't FP8.
    """
    folder.mkdir(parents=True)
    heads, mlp = 8, {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_a_proj": (512, hidden),
        "self_attn.q_a_layernorm": (512,),
        "self_attn.q_b_proj": (heads * 192, 512),
        "self_attn.kv_a_proj_with_mqa": (576, hidden),
        "self_attn.kv_a_layernorm": (512,),
        "self_attn.kv_b_proj": (heads * 256, 512),
        "self_attn.o_proj": (hidden, heads * 128),
        "mlp.gate": (experts, hidden),
    }
    for expert in ("shared_experts", *(f"experts.{n}" for n in range(experts))):
        layer |= {f"mlp.{expert}.{name}": shape for name, shape in mlp.items()}
    for number in range(layers):
        shapes = {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
        shapes[f"model.layers.{number}.mlp.gate.e_score_correction_bias"] = (experts,)
        if number == 0:
            shapes |= {
                "model.embed_tokens.weight": (vocab, hidden),
                "lm_head.weight": (vocab, hidden),
                "model.norm.weight": (hidden,),
            }
        tensors = {}
        for name, shape in shapes.items():
            if expert_encoding and ".experts." in name:
                for ending, part in _packed(shape, expert_encoding).items():
                    tensors[name.removesuffix(".weight") + ending] = part.clone()
            elif fp8 and is_encoded(name, _values(shape)):
                tensors[name], tensors[f"{name}_scale_inv"] = (part.clone() for part in _encoded(shape))
            else:
                tensors[name] = _values(shape).clone()
        save_file(tensors, folder / f"model-{number + 1:05}-of-{layers:05}.safetensors", {"format": "pt"})
    Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "?"}')
    config = {
        "model_type": "deepseek_v3",
        "torch_dtype": "bfloat16",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "n_routed_experts": experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 512,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    if fp8:
        config["quantization_config"] = fp8_settings(BLOCK)
    if expert_encoding:
        config |= ENCODINGS[expert_encoding].config
    (folder / "config.json").write_text(json.dumps(config))


@cache
def _values(shape: tuple[int, ...]) -> torch.Tensor:
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02 + (len(shape) == 1)).bfloat16()


@cache
def _encoded(shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    return encode(_values(shape), BLOCK)


@cache
def _packed(shape: tuple[int, ...], encoding: str) -> dict[str, torch.Tensor]:
    """By what follows the module's name."""
    return ENCODINGS[encoding].encode(".weight", _values(shape))
