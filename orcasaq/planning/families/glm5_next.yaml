# A trace would drop the MTP layer and rename the tensors. The published builds have both as the release does.
model_types: [glm5_next]
trace: never
runtimes: [mlx-vlm]
keep_mtp: true
prompt_tokens: 8192  # The runtime's own limit of 32,768 would leave no build for 128 GB.
memory_note: >-
  mlx-vlm 0.8.6 keeps 0.7 GB for every 1,000 tokens of a GLM-5.3-Flash prompt, up to 24 GB. The Mac memory given here
  allows for prompts of up to 8,192 tokens, with the rest of the context for replies. Longer ones need that much more.
split_latent: true
module_paths:
  '^model\.language_model\.': 'model.'
  '^model\.visual\.': 'vision_tower.'
fuses:
  '(?<!switch_mlp)\.(gate|up)_proj$': '.gate_up_proj'
  '\.(q_a_proj|kv_a_proj_with_mqa)$': '.qkv_a_proj'
  'self_attn\.[qkv]_proj$': 'self_attn.qkv_proj'
  '\.(f_a|b|g_a)_proj$': '.fbg_a_proj'
