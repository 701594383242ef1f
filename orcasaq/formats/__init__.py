"""Number formats: element types, MLX's quantized format, and safetensors files."""
