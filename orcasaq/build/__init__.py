"""Writing builds, and reading them back."""
