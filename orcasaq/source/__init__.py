"""Releases: their bytes, local or on the Hub, their headers and their encodings."""
