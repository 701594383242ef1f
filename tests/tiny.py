"""Tiny random models of every family, saved by transformers."""

import json
import os
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tools.encode_fp8 import decode_fp8

EXPERTS = 12  # More than ten, so that ordering experts as text shows.
BASE = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MOE = {"moe_intermediate_size": 64, "num_experts_per_tok": 3}
QWEN = MOE | {"num_experts": EXPERTS, "head_dim": 64}
DEEPSEEK = MOE | {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
MLA = {
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}
INDEXER = {"index_head_dim": 64, "index_n_heads": 2, "index_topk": 512}
DELTA_NET = {
    "shared_expert_intermediate_size": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_interleaved": True}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
PIXTRAL = {
    "model_type": "pixtral",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
V3 = DEEPSEEK | MLA | {"first_k_dense_replace": 1}

SETTINGS = {
    "deepseek_v3": V3 | {"rope_parameters": YARN},
    "deepseek_v32": V3 | INDEXER,
    "glm_moe_dsa": V3 | INDEXER,
    "glm4_moe": DEEPSEEK | {"first_k_dense_replace": 1, "head_dim": 64, "use_qk_norm": True, "attention_bias": True},
    "granitemoe": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "tie_word_embeddings": True,
        "logits_scaling": 2.0,
    },
    "qwen3_moe": QWEN,
    "qwen3_next": QWEN | DELTA_NET,
    "minimax_m2": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "head_dim": 64,
    },
    # Every expert fires, because mlx-lm doesn't renormalise the top-k weights as transformers does.
    "hunyuan_v1_moe": {
        "tie_word_embeddings": True,
        "num_experts": EXPERTS,
        "moe_topk": EXPERTS,
        "intermediate_size": 64,
        "head_dim": 64,
    },
    "longcat_flash": MLA
    | {
        "num_layers": 1,
        "n_routed_experts": EXPERTS,
        "zero_expert_num": 2,
        "moe_topk": 3,
        "expert_ffn_hidden_size": 64,
        "ffn_hidden_size": 192,
        "head_dim": 32,
    },
    "mimo_v2_flash": MOE | {"n_routed_experts": EXPERTS, "head_dim": 192, "v_head_dim": 128, "num_attention_heads": 4},
    "llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    "dots1": DEEPSEEK | {"first_k_dense_replace": 1},
    "qwen3": {"head_dim": 64, "tie_word_embeddings": True},
    "ministral3": {"head_dim": 64},
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 3, "intermediate_size": 64},
    "olmoe": {"num_experts": EXPERTS, "num_experts_per_tok": 3, "intermediate_size": 64},
    "qwen2_moe": MOE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 64},
    "glm5_next": DEEPSEEK
    | MLA
    | INDEXER
    | {
        "qk_rope_head_dim": 0,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "num_heads": 2,
            "head_dim": 64,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        },
    },
    "qwen3_5_moe": QWEN
    | DELTA_NET
    | {"rope_parameters": MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}},
    "qwen3_vl_moe": QWEN | {"moe_intermediate_size": 96, "rope_parameters": MROPE | {"mrope_section": [12, 10, 10]}},
    "mistral3": DEEPSEEK | MLA | {"model_type": "mistral4"},
}
VISION = {
    "glm5_next": QWEN_VISION | {"projection_intermediate_size": 32},
    "qwen3_5_moe": QWEN_VISION,
    "qwen3_vl_moe": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    "mistral3": PIXTRAL,
}
# Keys that real releases have and mlx-lm reads, but transformers doesn't save.
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
RELEASE_KEYS = {
    "granitemoe": {"rope_theta": 10000.0},  # For mlx_lm.convert to read it.
    "glm_moe_dsa": ROUTING | {"moe_layer_freq": 1},
    "qwen3_next": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 64},
    "hunyuan_v1_moe": {
        "num_shared_expert": [1, 1],
        "use_mixed_mlp_moe": True,
        "use_qk_norm": True,
        "use_cla": False,
        "cla_share_factor": 2,
        "moe_topk": [EXPERTS, EXPERTS],
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1.0},
    },
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mimo_v2_flash": ROUTING
    | {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": 128,
        "n_shared_experts": None,
        "layernorm_epsilon": 1e-5,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "partial_rotary_factor": 0.334,
    },
}


def make_model(family, seed=0, **changes):
    settings = BASE | SETTINGS[family] | changes
    if family in VISION:
        settings = {
            "text_config": settings,
            "vision_config": dict(VISION[family]),
            "tie_word_embeddings": False,
        }
    auto = transformers.AutoModelForImageTextToText if family in VISION else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    with torch.no_grad():
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            if "norm" in name:
                value += 0.25 * torch.randn_like(value)
            elif name.endswith("bias") and "dt_" not in name:
                value.normal_(0, 0.05)
            elif value.ndim >= 2 and value.is_floating_point():
                value.normal_(0, 0.7 * value.shape[-1] ** -0.5)
    return model


def save(model, folder, dtype=torch.bfloat16):
    model.save_pretrained(folder)
    exact = ("e_score_correction_bias", "A_log", "dt_bias", "_base", "_scale")
    edit_tensors(folder, lambda found: {k: v if k.endswith(exact) else v.to(dtype) for k, v in found.items()})
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if config["model_type"] == "qwen3_vl_moe":
        config["vision_config"]["model_type"] = "qwen3_vl_moe"
    text.update(RELEASE_KEYS.get(config["model_type"], {}))
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


def edit_tensors(folder, change):
    """Rewrite a one-shard checkpoint with what `change` makes of its tensors."""
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    tensors = change(tensors) or tensors
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, path, {"format": "pt"})


def fine_tune(folder, name="model.layers.1.mlp.experts.5.up_proj.weight"):
    """Negate the last row of one matrix, where no sample of the file would look. Sizes and times stay as they were."""
    path = folder / "model.safetensors"
    before = path.stat()

    def change(tensors):
        tensors[name][-1] = (-tensors[name][-1].float()).to(tensors[name].dtype)

    edit_tensors(folder, change)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reshard(folder, count=3):
    """Deal the tensors out in turn, which parts scales from their weights."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{n % count + 1:05}-of-{count:05}.safetensors" for n, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name].clone() for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    return files


def decoded_twin(release, family):
    """transformers' own model, holding the release's weights as torch decodes them."""
    twin = shutil.copytree(release, release.parent / f"{release.name}-twin")
    edit_tensors(twin, decode_fp8)
    original = make_model(family)
    return type(original).from_pretrained(twin, config=original.config, dtype=torch.float32)


def twin_of_build(build, release, family):
    """transformers' own model, holding the weights of a build."""
    from orcasaq.artifact.reader import BuildReader

    reader = BuildReader(build)
    layout = reader.arrange(reader.open_source(release, None))
    twin = shutil.copytree(release, release.parent / f"{build.name}-twin")

    def fill(tensors):
        tensors = {name: value.float() for name, value in decode_fp8(tensors).items()}
        for tensor in layout.tensors:
            for form in filter(reader.quant, reader.counterparts(layout, tensor)):
                for piece in (piece for rows in reader.rows(form) for piece in rows.pieces()):
                    slab, values = piece.part, piece.values(reader.checkpoint.store.read)
                    rows = tensors[slab.weight.stored.name].flatten(0, -2)
                    rows[torch.tensor(slab.rows)[:, None], torch.tensor(slab.columns)] = torch.from_numpy(
                        values.T if slab.transposed else values
                    )
        return tensors

    edit_tensors(twin, fill)
    original = make_model(family)
    return type(original).from_pretrained(twin, config=original.config, dtype=torch.float32)


def add_mtp_layer(tensors):
    return tensors | {name.replace("layers.1.", "layers.2."): tensors[name] for name in tensors if "layers.1." in name}
