"""Choosing the codes, scales and biases that stand for a matrix."""
