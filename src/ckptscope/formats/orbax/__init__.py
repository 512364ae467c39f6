"""Reads Orbax checkpoints: a JAX tree, with each leaf as a Zarr array."""
