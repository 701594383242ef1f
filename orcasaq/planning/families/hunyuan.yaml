model_types: [hunyuan_v1_moe, hunyuan]
runtime_model_type: hunyuan
linear_router: true
note: >-
  mlx-lm 0.32 doesn't renormalise Hunyuan's top-k router weights as transformers does, so its outputs differ
  from the release's with any build.
