"""Checking that builds and sources are sound, and that they belong together."""
