# Mistral Small 4 and Ministral 3 both ship inside the mistral3 wrapper.
model_types: [mistral4, mistral3]
split_latent: true
# mlx-vlm needs kv_b_proj whole, and mlx-lm would round a packed one again as it splits it.
keep_float: 'language_model\..*kv_b_proj'
# mlx-vlm's logits are far from transformers' even in float, so a build must not shut mlx-lm out.
copy_nvfp4: false
