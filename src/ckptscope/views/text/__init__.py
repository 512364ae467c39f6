"""The views for a terminal or a pipe, one for each command."""
