"""PyTorch in all its containers. Nothing from a file is executed or imported."""
