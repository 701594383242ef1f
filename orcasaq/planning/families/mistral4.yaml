# Mistral Small 4 and Ministral 3 both ship inside the mistral3 wrapper.
model_types: [mistral4, mistral3]
split_latent: true
