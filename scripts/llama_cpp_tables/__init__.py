"""Makes the tables of what llama.cpp needs of a GGUF, by asking its library."""
