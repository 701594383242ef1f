"""Releases: their bytes, local or on the Hub, their headers and their FP8 encodings."""
