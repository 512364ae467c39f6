"""Bytes by position: a file, a slice of one, an archive member, a URL."""
