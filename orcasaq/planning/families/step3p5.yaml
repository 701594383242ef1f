# Tensors keep their names, so the runtime adds 1 to the norms itself.
model_types: [step3p5]
linear_router: true
zero_centered_norms: true
module_paths:
  '\.moe\.(gate|up|down)_proj': '.mlp.switch_mlp.\1_proj'
  '\.moe\.gate\b': '.mlp.gate.gate'
  '\.moe\.router_bias': '.mlp.gate.router_bias'
  '(\d)\.share_expert\.': '\1.mlp.share_expert.'
