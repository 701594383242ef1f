model_types: [hunyuan_v1_moe, hunyuan]
runtime_model_type: hunyuan
linear_router: true
