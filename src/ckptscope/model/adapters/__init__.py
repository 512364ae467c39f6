"""LoRA and its kin: what an adapter is, where it fits in a base, and what merging it gives."""
