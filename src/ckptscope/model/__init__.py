"""What tensors mean: their layers and roles, their quantization, and how they are counted."""
