# mlx-vlm's loader takes these weights only as MXFP8, so it can't be traced on floats.
model_types: [hy_v4]
trace: never
runtimes: [mlx-vlm]
split_latent: true
fuses:
  'switch_mlp\.(gate|up)_proj$': 'switch_mlp.gate_up_proj'
