"""The files that users write: name maps, presets and checksum lists."""
