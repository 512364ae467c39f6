"""A config, or a GGUF's own metadata, held against the tensors."""
