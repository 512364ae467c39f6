"""The data that every format is read into. Frozen, and free of I/O."""
