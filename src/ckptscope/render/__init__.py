"""Lays results out for a terminal, as JSON or as CSV. Nothing here computes one."""
