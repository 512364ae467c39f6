"""Prints results in a terminal or a pipe, with a module for each command."""
