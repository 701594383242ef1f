"""GLM-5.3-Flash at full size: true headers over sparse files."""

import json

from orcasaq.formats.safetensors import Shard, TensorSpec
from tools.encode_fp8 import fp8_settings

H = 4096


def mlp(prefix, inner):
    return {
        f"{prefix}.gate_proj": (inner, H),
        f"{prefix}.up_proj": (inner, H),
        f"{prefix}.down_proj": (H, inner),
    }


def layer(number):
    """FP8 modules, BF16 tensors and F32 tensors."""
    fp8, f32 = {}, {}
    bf16 = {"input_layernorm.weight": (H,), "post_attention_layernorm.weight": (H,)}
    if number < 3:
        fp8 |= mlp("mlp", 12288)
    else:
        for expert in ("shared_experts", *(f"experts.{n}" for n in range(288))):
            fp8 |= mlp(f"mlp.{expert}", 2048)
        bf16["mlp.gate.weight"], f32["mlp.gate.e_score_correction_bias"] = (288, H), (288,)
    if number % 4 == 3 or number == 45:
        sparse = {
            "q_a_proj": (1536, H),
            "q_b_proj": (16384, 1536),
            "kv_a_proj_with_mqa": (512, H),
            "o_proj": (H, 16384),
        }
        fp8 |= {f"self_attn.{name}": shape for name, shape in sparse.items()}
        attention = {"kv_b_proj": (32768, 512), "q_a_layernorm": (1536,), "kv_a_layernorm": (512,)}
        indexer = {
            "wq_b.weight": (H, 1536),
            "wk.weight": (128, H),
            "weights_proj.weight": (32, H),
            "k_norm.weight": (128,),
            "k_norm.bias": (128,),
            "index_kpool_compress_ape": (4, 128),
            "index_kpool_compress_gate": (128, H),
        }
        bf16 |= {f"self_attn.indexer.{name}": shape for name, shape in indexer.items()}
    else:
        attention = {"b_proj": (64, H), "o_proj": (H, 8192), "o_norm": (128,)}
        for x in "qkv":
            attention |= {f"{x}_proj": (8192, H), f"{x}_conv1d": (8192, 1, 4)}
        for x in "fg":
            attention |= {f"{x}_a_proj": (128, H), f"{x}_b_proj": (8192, 128)}
        f32 |= {"self_attn.A_log": (64,), "self_attn.dt_bias": (8192,)}
    bf16 |= {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    if number == 45:
        bf16 |= {
            "eh_proj.weight": (H, 2 * H),
            "enorm.weight": (H,),
            "hnorm.weight": (H,),
            "shared_head.norm.weight": (H,),
        }
    else:
        for site in ("attn", "ffn"):
            bf16[f"hc_{site}_fn"], f32[f"hc_{site}_base"], f32[f"hc_{site}_scale"] = (24, 4 * H), (24,), (3,)
    f32 |= {f"{name}.weight_scale_inv": (rows // 128, columns // 128) for name, (rows, columns) in fp8.items()}
    kinds = {"F8_E4M3": {f"{name}.weight": shape for name, shape in fp8.items()}, "BF16": bf16, "F32": f32}
    return [
        (f"model.language_model.layers.{number}.{name}", dtype, shape)
        for dtype, held in kinds.items()
        for name, shape in held.items()
    ]


def vision():
    block = {"norm1": (1024,), "norm2": (1024,), "attn.q_norm": (64,), "attn.k_norm": (64,)}
    biased = {
        "attn.qkv": (3072, 1024),
        "attn.proj": (1024, 1024),
        "mlp.gate_proj": (H, 1024),
        "mlp.up_proj": (H, 1024),
        "mlp.down_proj": (1024, H),
    }
    plain = {f"blocks.{n}.{name}": shape for n in range(24) for name, shape in block.items()}
    plain |= {"post_layernorm": (1024,), "merger.proj": (H, H)} | mlp("merger", 10240)
    biased = {f"blocks.{n}.{name}": shape for n in range(24) for name, shape in biased.items()}
    biased |= {
        "patch_embed.proj": (1024, 3, 2, 14, 14),
        "downsample": (H, 1024, 2, 2),
        "merger.post_projection_norm": (H,),
    }
    shapes = {f"{name}.weight": shape for name, shape in (plain | biased).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    return [(f"model.visual.{name}", "BF16", shape) for name, shape in shapes.items()]


def write(folder):
    outer = {
        "model.language_model.embed_tokens": (154880, H),
        "lm_head": (154880, H),
        "model.language_model.norm": (H,),
    }
    tensors = [(f"{name}.weight", "BF16", shape) for name, shape in outer.items()] + vision()
    tensors += [tensor for number in range(46) for tensor in layer(number)]
    for n in range(62):
        file = f"model-{n + 1:05}-of-00062.safetensors"
        Shard.lay_out(file, [TensorSpec(*tensor) for tensor in tensors[n::62]]).create(folder)
    text = {
        "num_hidden_layers": 45,
        "n_routed_experts": 288,
        "num_experts_per_tok": 8,
        "num_attention_heads": 64,
        "qk_nope_head_dim": 256,
        "v_head_dim": 256,
    }
    config = {"model_type": "glm5_next", "text_config": text, "quantization_config": fp8_settings((128, 128))}
    (folder / "config.json").write_text(json.dumps(config))
