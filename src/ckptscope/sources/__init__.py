"""Reads bytes by position, from a file, an archive member or a URL, and writes files safely."""
