"""Hashes of files, and folders held against them."""
