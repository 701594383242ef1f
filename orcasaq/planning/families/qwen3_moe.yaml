model_types: [qwen3_moe]
linear_router: true
setting_aliases: {num_experts: num_local_experts}
