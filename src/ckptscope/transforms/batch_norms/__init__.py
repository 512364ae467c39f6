"""Finds batch norms and the layers before them, and fuses the two."""
