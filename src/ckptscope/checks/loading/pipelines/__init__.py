"""What a diffusers pipeline needs of its parts: their classes, and sizes that fit."""
