model_types: [longcat_flash]
split_latent: true
