model_types: [qwen3_vl_moe]
linear_router: true
setting_aliases: {num_experts: num_local_experts}
module_paths:
  '^model\.language_model\.': 'language_model.model.'
  '^lm_head': 'language_model.lm_head'
