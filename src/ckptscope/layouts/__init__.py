"""Recognises the files that together make one checkpoint, and reads them as one."""
