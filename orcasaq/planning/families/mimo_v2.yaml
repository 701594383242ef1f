model_types: [mimo_v2]
trace: always
sharded_qkv: true
