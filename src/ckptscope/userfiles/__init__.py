"""Reads the files that users write: name maps, presets, checksum lists and hash records."""
