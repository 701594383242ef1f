# A trace would drop the MTP layer and rename the tensors. The published builds have both as the release does.
model_types: [glm5_next]
trace: never
runtimes: [mlx-vlm]
keep_mtp: true
split_latent: true
module_paths:
  '^model\.language_model\.': 'model.'
  '^model\.visual\.': 'vision_tower.'
fuses:
  '(?<!switch_mlp)\.(gate|up)_proj$': '.gate_up_proj'
  '\.(q_a_proj|kv_a_proj_with_mqa)$': '.qkv_a_proj'
  'self_attn\.[qkv]_proj$': 'self_attn.qkv_proj'
  '\.(f_a|b|g_a)_proj$': '.fbg_a_proj'
