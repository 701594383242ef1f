"""A finished build: its name, manifest and checksums, and reading its tensors back."""
