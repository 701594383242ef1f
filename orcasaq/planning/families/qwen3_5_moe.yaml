# The convolutions keep their layout, so the runtime adds 1 to the norms itself.
model_types: [qwen3_5_moe, qwen3_5]
linear_router: true
zero_centered_norms: true
module_paths:
  '^model\.(language_model\.|(?!visual))': 'language_model.model.'
  '^lm_head': 'language_model.lm_head'
