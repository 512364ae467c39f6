"""Weights that are stored as several tensors: packed integers, scales and zero points."""
