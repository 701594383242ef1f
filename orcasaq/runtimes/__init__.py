"""Asking the installed MLX runtimes what they make of a release, and whether they would run a build."""
