"""Benchmarks, and the FP8 encoder for test releases."""
