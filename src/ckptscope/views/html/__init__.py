"""Writes HTML: the report's page, and results in a notebook."""
