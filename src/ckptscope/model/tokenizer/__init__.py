"""What a model is fed: its tokenizer and chat template, from a folder or a GGUF."""
