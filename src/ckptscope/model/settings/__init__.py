"""What a model says of itself. Configs, tokenizers and GGUF metadata share one vocabulary."""
