"""Reads what Keras saves: `.keras`, `.weights.h5` with its shards, and the legacy `.h5`."""
