"""Resolves what a user names to checkpoints, and opens them."""
