"""What llama.cpp needs of a GGUF, and the verdict on a header by those tables."""
