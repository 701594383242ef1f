# The generic rules would give these a build that no runtime loads, or leave their largest tensors float.
model_types: [deepseek_v41, inkling_mm_model, inkling2, inkling2_loop, mistral_large4, qwen4_exp, step3p7]
trace: always
