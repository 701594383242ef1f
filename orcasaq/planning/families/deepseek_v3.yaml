model_types: [deepseek_v3, deepseek_v32, kimi_k2, glm_moe_dsa, glm4_moe_lite]
split_latent: true
