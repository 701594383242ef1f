model_types: [mimo_v2_flash]
per_head_kv_scales: true
