"""Reads what `flax.serialization` writes: a tree of arrays, as MessagePack."""
