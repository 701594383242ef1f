"""The one runner: a transformers model whose weights are loaded, swapped and dropped a layer at a time."""
