"""GGUF, the format of llama.cpp."""

MAGIC = b"GGUF"
