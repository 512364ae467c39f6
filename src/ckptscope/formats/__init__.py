"""One reader for each format, which declares all that is particular to it."""
