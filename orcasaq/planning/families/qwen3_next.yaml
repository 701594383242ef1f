model_types: [qwen3_next]
linear_router: true
zero_centered_norms: true
# mlx-lm does these two only when it finds unstacked experts.
add_one: '(input_layernorm|post_attention_layernorm|model\.norm|[qk]_norm)\.weight$'
channels_last: 'conv1d\.weight$'
