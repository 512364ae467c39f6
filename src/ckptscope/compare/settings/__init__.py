"""Compares all that two models say of themselves: configs, files, tokenizers and templates."""
