model_types: [bailing_moe, bailing_moe_linear]
linear_router: true
module_paths:
  '\.mlp\.gate(?=$|\.weight|\.bias)': '.mlp.gate.gate_proj'
