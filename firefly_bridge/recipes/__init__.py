"""Firefly's recipe and diagnosis tools, as thin layers over the runner and its measurement."""
