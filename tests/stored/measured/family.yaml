model_types: [llama]
runtimes: [mlx-lm]
drop: '^draft_head\.'
rename: {'\.ffn\.': .mlp.}
note: A stored note.
