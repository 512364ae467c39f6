"""Rules that compare a config, or a GGUF's own metadata, with the tensors."""
