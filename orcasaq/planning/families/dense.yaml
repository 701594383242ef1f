model_types: [llama, mistral, ministral3, qwen2, qwen3]
